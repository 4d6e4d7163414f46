from collections import Counter
from datetime import datetime, timedelta, timezone

import numpy as np
import pytest

from fedmeta.release.trips import lda, synthesis, synthesize
from fedmeta.release.trips.records import Records
from fedmeta.release.trips.synthesis import Graph


def commuters():
    """Forty ids in two towns. The hours differ by another split, odd against even."""
    rng, ids = np.random.default_rng(0), np.repeat(np.arange(40), 12)
    places = rng.integers(6, size=(2, 480)) + 10 * (ids >= 24)
    hours = rng.integers(3, size=480) + np.where(ids % 2, 7, 5 * 24 + 17)
    starts = np.datetime64("2024-01-01T00") + hours
    return {"ids": ids, "origins": places[0], "destinations": places[1], "starts": starts}


def made_from(**options):
    usual = {"communities": 2, "model": "spatial", "walkers": 100, "restarts": 3, "seed": 0}
    return synthesize(**(commuters() | usual | options))


@pytest.mark.parametrize(
    ("model", "communities", "planted"),
    [
        ("spatial", 2, lambda n: n >= 24),
        ("temporal", 2, lambda n: n % 2),
        ("spatio-temporal", 4, lambda n: (n >= 24, n % 2)),
    ],
)
def test_each_model_finds_the_communities_that_it_can_see(model, communities, planted):
    made = made_from(model=model, communities=communities, restarts=8)
    assert len({(planted(n), home) for n, home in made.membership.items()}) == communities
    # Walkers are judged on their stations alone, and those cannot show the hours.
    assert communities == 4 or [each.accuracy for each in made.communities] == [1, 1]


def test_walkers_follow_their_communitys_edges_lengths_and_hours():
    real, made = commuters(), made_from(min_ids=1)
    trips, same = made.trips, np.diff(made.trips["walker"]) == 0
    assert [each.members for each in made.communities] == [24, 16]
    assert Counter(trips["walker"]) == dict.fromkeys(range(1, 201), 12)
    edges = zip(1 + (real["ids"] >= 24), real["origins"], real["destinations"], strict=True)
    walked = zip(trips["community"], trips["origin"], trips["destination"], strict=True)
    assert set(walked) <= set(edges)
    assert (trips["origin"][1:] == trips["destination"][:-1])[same].all()
    slots = trips["hour"] + 24 * (trips["day"] == "weekend")
    assert set(slots) == {7, 8, 9, 41, 42, 43}
    assert (np.diff(slots)[same] >= 0).all()
    assert all("not differentially private" in repr(x) for x in (made, trips, made.communities))


def test_the_verdict_fails_only_if_a_route_of_few_ids_can_be_walked():
    assert made_from().verdict.publishable
    assert "Give --min-ids 5" in made_from(min_ids=1).verdict.disclosures[0]
    one_route = {"origins": np.zeros(480), "destinations": np.ones(480), "communities": 1}
    assert made_from(min_ids=1, **one_route).verdict.publishable


def test_no_walker_makes_as_many_trips_as_the_one_busiest_id():
    ids = np.append(np.zeros(280), np.repeat(np.arange(1, 21), 10))
    assert set(Counter(made_from(ids=ids, communities=1).trips["walker"]).values()) == {10}


def test_a_sweep_is_the_update_rule_with_the_event_left_out():
    rng = np.random.default_rng(0)
    documents, stations, slots = rng.integers(3, size=(3, 40))
    events = lda._Events(documents, [(stations, 5), (slots, 48)])
    soft = rng.dirichlet([1, 1], len(events.counts))
    distinct = list(zip(*events.indices, strict=True))
    place = [distinct.index(each) for each in zip(documents, stations, slots, strict=True)]
    swept = lda._sweep(events, soft)
    for event in range(40):
        others = soft[place] * (np.arange(40) != event)[:, None]
        d, w, t = (others[each == each[event]].sum(axis=0) for each in (documents, stations, slots))
        n = others.sum(axis=0)
        p = (d + 0.1) * (w + 0.01) / (n + 5 * 0.01) * (t + 0.01) / (n + 48 * 0.01)
        assert swept[place[event]] == pytest.approx(p / p.sum())


def test_steps_follow_the_weights_and_restart_at_a_dead_end():
    places = np.array([(0, 1)] * 3 + [(0, 2), (1, 0)]).T
    graph = Graph(np.arange(5), places, 3, 1)
    walked = graph.walk(np.full(20_000, 2), np.random.default_rng(0))
    first, second = walked[:, ::2], walked[:, 1::2]
    assert (first[0] == 0).mean() == pytest.approx(0.8, abs=0.01)
    assert (second[1, first[1] == 0] == 1).mean() == pytest.approx(0.75, abs=0.02)
    assert (second[0, first[1] == 2] == 0).mean() == pytest.approx(0.8, abs=0.02)


def test_an_edge_is_dropped_by_its_ids_and_not_its_trips():
    places = np.array([(0, 1)] * 9 + [(1, 2)] * 2).T
    graph = Graph(np.array([0] * 10 + [1]), places, 3, 2)
    assert set(map(tuple, graph.walk(np.array([30]), np.random.default_rng(0)).T)) == {(1, 2)}


def test_jaccard_equals_the_definition(monkeypatch):
    monkeypatch.setattr(synthesis, "_PAIRS_AT_ONCE", 60)
    who = np.repeat(np.arange(20), 3)
    places = np.random.default_rng(0).integers(9, size=(2, 60))
    sets = [set(places[:, who == n].ravel()) for n in range(20)]
    expected = [max(len(a & b) / len(a | b) for b in sets if b is not a) for a in sets]
    matrix, own = synthesis.station_sets(who, places, 9), np.arange(20)[::-1]
    assert synthesis.highest_jaccard(matrix[own], matrix, own) == pytest.approx(expected[::-1])
    assert (synthesis.highest_jaccard(matrix, matrix) == 1).all()


def test_the_checks_take_a_bounded_sample(monkeypatch):
    monkeypatch.setattr(synthesis, "CHECKED", 10)
    for each in made_from().communities:
        assert len(each.similarities) == len(each.real_similarities) == 10


def test_slots_are_local_and_incomplete_trips_and_rare_ids_are_counted():
    zone = timezone(timedelta(hours=-8))
    times = [datetime(2024, 1, 5, 23, 30, tzinfo=zone) + timedelta(days=n) for n in range(5)]
    starts = [*times, *(each.isoformat() for each in times), None, times[0], times[0]]
    real = Records([*"aaaaabbbbbbb", "c"], ["x"] * 11 + [None, "z"], ["y"] * 13, starts, starts)
    assert real.slots[0].tolist() == [23, 47, 47, 23, 23] * 2
    assert (real.ids, real.stations, real.incomplete, real.rare_ids) == (
        ["a", "b"],
        ["x", "y"],
        2,
        1,
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "stlda"}, "Choose 'spatial'"),
        ({"communities": 0}, "from 1 to 50"),
        ({"communities": 41, "restarts": 1}, "have members"),
        ({"walkers": 1_000_000}, "fewer walkers"),
        ({"min_ids": 30}, "no edge"),
        ({"ids": np.arange(480)}, "not a trip"),
        ({"ids": [1, 2]}, "differ in length"),
        ({"starts": np.zeros(480)}, "must be datetimes"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        made_from(**options)


def test_an_hour_at_which_one_id_alone_starts_is_not_published():
    starts = commuters()["starts"].copy()
    starts[:12] = np.datetime64("2024-01-01T03")
    assert 3 not in made_from(starts=starts).trips["hour"]
    assert 3 in made_from(starts=starts, min_ids=1).trips["hour"]
