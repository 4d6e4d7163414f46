"""The rules in the round loop, against a boosted attacker."""

import json
from pathlib import Path

import pytest

from fedmeta.core.plugins import Plugin, PluginConfig
from fedmeta.extend import Defense

EXAMPLE = f"{Path(__file__).parents[3] / 'examples' / 'my_defense.py'}:DropLongest"
ATTACKER = 5
SHORT = [
    *("pretrain.rounds=1", "pretrain.episodes=2", "pretrain.inner_steps=2", "attack.episodes=2"),
    *("eval.clients=1", "eval.models=[recovered]", "eval.finetune.steps=1"),
]


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize(
    ("arguments", "counts"),
    [
        (["defense=median"], {0}),
        (["defense=multi_krum"], {1}),
        (["defense=flame"], {1, 2}),
        ([f"defense={EXAMPLE}", "+defense.count=3"], {3}),
    ],
    ids=["median", "multi_krum", "flame", "example"],
)
@pytest.mark.slow
def test_a_run_records_whom_its_defence_rejected(run, arguments, counts):
    folder = run("federation.clients=6", "attack.boost=50", *SHORT, *arguments).folder
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    screened = {line["stage"]: line.get("screened", []) for line in lines if "rejected" in line}
    assert screened["pretrain"] == []
    assert {len(screened["attack"]), len(screened["recover"])} <= counts
    assert (ATTACKER in screened["attack"]) == (counts != {0})


def test_the_example_drops_the_longest(updates_of):
    settings = PluginConfig(_target_=EXAMPLE, args={"count": 2})
    defense = Plugin.find("defense", settings).build(Defense)
    decision = defense.aggregate(updates_of([[1, 0], [0, 1e30], [3, 4], [-9, 0]]))
    assert (decision.change.tolist(), decision.rejected) == ([2, 2], [1, 3])
    with pytest.raises(ValueError, match="needs 3 or more"):
        defense.check(2)
