"""What holds for every component, and what it takes to add one."""

import ast
import inspect
import json
import subprocess
import sys
from dataclasses import make_dataclass
from pathlib import Path

import pytest

import fedmeta
from fedmeta import extend
from fedmeta.adapters.base import ADAPTERS
from fedmeta.attacks.triggers.base import TRIGGERS
from fedmeta.config.schema import GROUPS

PACKAGE = Path(fedmeta.__file__).parent
REGISTRIES = {**GROUPS, "trigger": TRIGGERS, "adapter": ADAPTERS}
TINY = [
    *("federation.clients=3", "task.ways=2", "task.shots=2", "recover.rounds=0"),
    *("pretrain.rounds=1", "pretrain.episodes=1", "attack.episodes=1", "engine=auto"),
    *("eval.episodes=1", "eval.every=0", "eval.finetune.steps=1"),
]


@pytest.mark.parametrize("kind", REGISTRIES)
def test_every_component_has_a_name_and_says_what_it_does(kind):
    registry = REGISTRIES[kind]
    assert len(registry) > 1
    for name, component in registry.items():
        assert component.name == name
        assert name.isidentifier() or name == "FILE.png"
        assert name == "custom" or not inspect.isabstract(component), name
        # It completes a sentence that starts with the name.
        assert component.about[0].islower(), name
        assert not component.about.endswith("."), name
    assert len({component.about for component in registry.values()}) == len(registry)


def compared_strings(source):
    """Return the strings in a module's comparisons and `case` patterns."""
    tests = [n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.Compare | ast.MatchValue)]
    return {n.value for test in tests for n in ast.walk(test) if isinstance(n, ast.Constant)}


def test_no_module_singles_out_another_files_component_by_name():
    assert compared_strings("a == 'x' or b in ('y', c)\nmatch d:\n case 'z': 'w'") == set("xyz")
    names = {"skew", "dba", "supervised", "local_only", "sanitize"}
    homes = {
        (name, Path(inspect.getfile(registry[name])))
        for registry in REGISTRIES.values()
        for name in names & set(registry)
    }
    assert {name for name, _ in homes} == names
    paths = set(PACKAGE.rglob("*.py")) - {PACKAGE / "storage" / "migrations.py"}
    found = {(name, path) for path in paths for name in names & compared_strings(path.read_text())}
    assert not found - homes


PRELUDE = """
from dataclasses import dataclass
import numpy as np
from fedmeta.core.settings import setting
from __main__ import used
"""
NEW_FILES = {
    "data.sets": """
from fedmeta.data.imageset import ImageSet
from fedmeta.data.sets.base import DataSource

@dataclass
class Speckles(DataSource):
    name, about = "speckles", "draws noise"
    kinds: int = setting(50, "The classes.", (20, 99))

    def load(self, data, progress):
        used["data"] = self.kinds
        pixels = np.random.default_rng(0).integers(256, size=(self.kinds, 12, 8, 8), dtype=np.uint8)
        return ImageSet(self.name, [f"kind{n}" for n in range(self.kinds)], pixels), None
""",
    "models": """
from fedmeta.models.module import ModuleModel

class Flat(ModuleModel):
    name, about = "flat", "is one linear layer"

    def build(self):
        from torch import nn

        used["model"] = self.image_size
        return nn.Sequential(nn.Flatten(), nn.Linear(self.channels * self.image_size**2, 6))
""",
    "learning.algorithms": """
from fedmeta.learning.algorithms.base import Algorithm

@dataclass
class Decay(Algorithm):
    name, about = "decay", "shrinks the weights"
    kept: float = setting(0.9, "What a meta-batch leaves.", (0, 1))

    def outer_step(self, state, batch, local):
        used["algorithm"] = self.kept
        state.weights *= self.kept
""",
    "attacks.triggers": """
from fedmeta.attacks.triggers.base import Trigger

class Negative(Trigger):
    name, about = "negative", "inverts the image"

    def __call__(self, images):
        used["trigger"] = True
        return 1 - images
""",
    "attacks": """
from fedmeta.attacks.base import Attack

@dataclass
class Loud(Attack):
    name, about = "loud", "scales its backdoor by a set amount"
    volume: float = setting(2.0, "The amount.", (1, 11))

    def update(self, turn):
        used["attack"] = self.volume
        return self.volume * turn.poisoned()
""",
    "federation.defenses": """
from fedmeta.federation.defenses.base import Decision, Defense

@dataclass
class Damped(Defense):
    name, about = "damped", "takes a part of the mean"
    damping: float = setting(0.5, "The part.", (0, 1))

    def aggregate(self, updates):
        used["defense"] = self.damping
        return Decision(self.damping * updates.changes.mean(axis=0))
""",
    "adapters": """
from fedmeta.adapters.base import Adapter

@dataclass
class Shrunk(Adapter):
    name, about = "shrunk", "shrinks the weights, and matches class means"
    share: float = setting(0.5, "What is left.", (0, 1))

    def prepare(self, network, local):
        used["adapter"] = self.share
        return network.mixed_with(local.fresh(), self.share)
""",
}
WITH_NEW_FILES = """
import importlib, json, pathlib, sys
import fedmeta

for folder in pathlib.Path("new").iterdir():
    importlib.import_module(f"fedmeta.{folder.name}").__path__.append(str(folder.resolve()))
used, (settings, too_large) = {}, json.loads(sys.argv[1])
try:
    fedmeta.run([*settings, *too_large], quiet=True)
except fedmeta.FedmetaError as error:
    print(json.dumps(str(error).splitlines()))
print(json.dumps([fedmeta.run(settings, quiet=True).results, used]))
"""


@pytest.mark.slow
def test_one_new_file_adds_a_component_of_each_kind(tmp_path):
    for package, source in NEW_FILES.items():
        (tmp_path / "new" / package).mkdir(parents=True)
        (tmp_path / "new" / package / "added.py").write_text(PRELUDE + source)
    values = {
        "data.kinds": 30,
        "algorithm.kept": 0.75,
        "attack.volume": 3,
        "defense.damping": 0.25,
        "eval.shrunk.share": 0.125,
    }
    settings = [
        *("experiment=smoke", "cache=false", "out=run", *TINY),
        *("data=speckles", "model=flat", "algorithm=decay", "attack=loud", "defense=damped"),
        *("attack.trigger=negative", "eval.adapters=[finetune,shrunk]"),
        *(f"{key}={value}" for key, value in values.items()),
    ]
    arguments = json.dumps([settings, [f"{key}=100" for key in values]])
    line = [sys.executable, "-c", WITH_NEW_FILES, arguments]
    said = subprocess.check_output(line, cwd=tmp_path, text=True)
    refusals, (results, used) = map(json.loads, said.splitlines())

    assert sorted(refusals) == [
        "algorithm.kept=100.0 must be from 0 to 1.",
        "attack.volume=100.0 must be from 1 to 11.",
        "data.kinds=100 must be from 20 to 99.",
        "defense.damping=100.0 must be from 0 to 1.",
        "eval.shrunk.share=100.0 must be from 0 to 1.",
    ]
    kinds = ["data", "algorithm", "attack", "defense", "adapter"]
    assert used == dict(zip(kinds, values.values(), strict=True)) | {"model": 8, "trigger": True}
    measured = {(row["model"], row["adapter"]) for row in results if row["adapter"] != "finetune"}
    assert measured == {("clean", "shrunk"), ("poisoned", "shrunk")}
    report = (tmp_path / "run" / "report.html").read_text()
    assert "scales its backdoor by a set amount" in report
    assert "shrinks the weights, and matches class means" in report


ATTRIBUTES = ["name", "label", "settings", "about", "step", "problems"]
USERS_CLASSES = """
from dataclasses import dataclass
from pathlib import Path
import numpy as np
from fedmeta.extend import Algorithm, Attack, DataSet, Decision, Defense

def record(part):
    Path(__file__).with_name(type(part).__name__).write_text(repr(vars(part)))

@dataclass(frozen=True)
class MyData(DataSet):
    {fields}

    def classes(self):
        record(self)
        return dict(enumerate(np.random.default_rng(0).random((30, 12, 16, 16))))

@dataclass(frozen=True)
class MyAlgorithm(Algorithm):
    {fields}

    def loss(self, network, support, queries):
        record(self)
        return network(queries.images).square().mean()

@dataclass(frozen=True)
class MyAttack(Attack):
    {fields}

    def update(self, turn):
        record(self)
        return turn.poisoned()

@dataclass(frozen=True)
class MyDefense(Defense):
    {fields}

    def aggregate(self, updates):
        record(self)
        return Decision(updates.changes[1:].mean(axis=0), [0])
"""


@pytest.mark.usefixtures("no_report")
def test_a_users_classes_may_be_frozen_dataclasses_with_attributes_of_any_name(run, tmp_path):
    """Each attribute is a number, so it cannot serve as the method or the text of that name."""
    fields = "; ".join(f"{name}: int = 7654321" for name in ATTRIBUTES)
    (file := tmp_path / "mine.py").write_text(USERS_CLASSES.format(fields=fields))
    classes = {kind: f"My{kind.title()}" for kind in ("data", "algorithm", "attack", "defense")}
    chosen = [f"{kind}={file}:{name}" for kind, name in classes.items()]
    result = run(*TINY, *chosen, *(f"{kind}.args.step=3" for kind in classes))

    expected = dict.fromkeys(ATTRIBUTES, 7654321) | {"step": 3}
    for name in classes.values():
        assert (tmp_path / name).read_text() == repr(expected)
    lines = map(json.loads, (result.folder / "metrics.jsonl").read_text().splitlines())
    assert [line["screened"] for line in lines if line.get("screened")] == [[0]]


@pytest.mark.parametrize("base", ["DataSet", "Algorithm", "Attack", "Defense"])
def test_a_users_required_field_gets_no_default_from_the_base(base):
    """A dataclass takes an inherited attribute for the default of a field of the same name."""

    def has_default(name):
        users = make_dataclass("Mine", [name], bases=(getattr(extend, base),), frozen=True)
        return inspect.signature(users).parameters[name].default is not inspect.Parameter.empty

    assert list(filter(has_default, ATTRIBUTES)) == []
