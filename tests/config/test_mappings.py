from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedmeta.config.compose import compose_run
from fedmeta.config.mappings import as_arguments
from fedmeta.config.sweeps import compose_sweep
from fedmeta.core.errors import ConfigError


def test_a_dict_gives_the_config_of_the_same_arguments():
    settings = {
        "experiment": "smoke",
        "attack": {"name": "dba", "attackers": np.int64(2), "boost": 1e-5, "target": "A_(b)/c"},
        "defence": "my dir/mine.py:Mine",
        "defense.args": {"sizes": (1, 2), "name": "007"},
        "eval.adapters": ["finetune", "a b.py:Mine"],
        "eval": {"shots": 5, "clients": None},
        "cache": False,
        "out": Path("a, b"),
    }
    typed = ["experiment=smoke", "attack=dba", "attack.attackers=2", "attack.boost=1e-5"]
    typed += ["attack.target=A_(b)/c", "defense=my dir/mine.py:Mine", "defense.args.sizes=[1,2]"]
    typed += ["defense.args.name='007'", "eval.adapters=[finetune,a b.py:Mine]", "eval.shots=5"]
    typed += ["eval.clients=null", "cache=false", "out=a, b"]
    assert compose_run(as_arguments(settings)).config == compose_run(typed).config


@given(st.text(st.sampled_from("ab1 ,'\"[]{}()$=:.é"), min_size=1))
@pytest.mark.slow
def test_text_stays_text(text):
    config = compose_run(as_arguments({"model": "m.py:M", "model.args.x": text})).config
    assert config.model.args == {"x": text}


def test_lists_are_swept_only_in_a_sweep():
    settings = {"seed": range(2), "eval.shots": [1, 5], "eval.adapters": [["sgd"], ["m.py:M"]]}
    settings |= {"eval.args.M.steps": [3]}
    jobs = [job.config for job in compose_sweep(as_arguments(settings, sweep=True))]
    assert [(c.seed, c.eval.adapters, c.eval.args, c.eval.shots) for c in jobs] == [
        (seed, *adapters, [1, 5])
        for seed in (0, 1)
        for adapters in ((["sgd"], {}), (["m.py:M"], {"M": {"steps": 3}}))
    ]
    with pytest.raises(ConfigError, match="multirun=True"):
        as_arguments(settings)
    with pytest.raises(ConfigError, match=r"FILE\.py:Name"):
        as_arguments({"model": dict})
