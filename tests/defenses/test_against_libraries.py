"""The rules beside Flower's strategies and scikit-learn, and where Flower's cannot serve."""

import numpy as np
import pytest
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.server.strategy.aggregate import aggregate_bulyan, aggregate_krum
from flwr.serverapp import strategy
from flwr.supercore.differential_privacy import add_gaussian_noise_inplace, clip_inputs_inplace
from scipy.spatial.distance import pdist, squareform

from fedmeta.flower_internals.grids import begin_run
from fedmeta.server.aggregators.flame import majority_cluster


def by_flower(flowers, rows, examples=None):
    begin_run()
    replies = []
    for node, row in enumerate(np.float32(rows)):
        metrics = MetricRecord({"num-examples": examples[node] if examples else 1})
        content = RecordDict({"arrays": ArrayRecord([row]), "metrics": metrics})
        replies.append(Message(content, reply_to=Message(RecordDict(), node + 2, "train")))
    arrays, _ = flowers.aggregate_train(1, replies)
    return arrays.to_numpy_ndarrays()[0]


def random_rows(clients, seed=0):
    rng = np.random.default_rng(seed)
    return np.float32(rng.normal(size=(clients, 50)) * rng.uniform(0.5, 2, (clients, 1)))


@pytest.mark.parametrize("clients", [11, 12])
def test_the_rules_agree_with_flowers_strategies(decide, clients):
    rows = random_rows(clients)
    for name, flowers in {
        "median": strategy.FedMedian(),
        "trimmed_mean": strategy.FedTrimmedAvg(beta=0.2),
        "krum": strategy.Krum(num_malicious_nodes=2),
        "multi_krum": strategy.MultiKrum(num_malicious_nodes=2, num_nodes_to_select=clients - 2),
    }.items():
        expected = by_flower(flowers, rows)
        assert decide(name, rows, attackers=2).change == pytest.approx(expected, abs=1e-6), name


@pytest.mark.parametrize(("clients", "f"), [(3, 0), (7, 1), (12, 1), (11, 2), (12, 2), (19, 4)])
def test_bulyan_agrees_with_the_function_in_flowers_legacy_api(decide, clients, f):
    for seed in range(3):
        rows = random_rows(clients, seed)
        results = [([np.float64(row)], 1) for row in rows]
        (expected,) = aggregate_bulyan(results, f, aggregate_krum, to_keep=0)
        assert decide("bulyan", rows, attackers=f).change == pytest.approx(expected)


def test_flowers_bulyan_strategy_is_not_the_papers(decide):
    # Scored once, 0 and 8 are left out. Krum run five times takes 17, 14, 19, 8 and 11.
    rows = [[0], [8], [11], [14], [17], [19], [21]]
    flowers = by_flower(strategy.Bulyan(num_malicious_nodes=1), rows)
    assert flowers == pytest.approx([(14 + 17 + 19) / 3])
    assert decide("bulyan", rows).change == pytest.approx([(11 + 14 + 17) / 3])


def test_flowers_krum_needs_float64(decide):
    rows = 100_000 + np.float32([[20], [7], [3], [1], [0]])
    assert decide("krum", rows).change == [100_001]
    assert by_flower(strategy.Krum(num_malicious_nodes=1), rows) != [100_001]


def test_one_claimed_count_takes_over_flowers_multi_krum(decide):
    rows, examples = [[0], [1], [3], [7], [20]], [1, 1, 1, 10**9, 1]
    flowers = strategy.MultiKrum(num_malicious_nodes=1, num_nodes_to_select=4)
    assert by_flower(flowers, rows, examples) == pytest.approx([7])
    assert decide("multi_krum", rows, examples=examples).change == [2.75]


def test_clipping_agrees_with_flowers(decide):
    rows = random_rows(12)
    clipped = rows.copy()
    for row in clipped:
        clip_inputs_inplace([row], 8)
    assert decide("clip", rows, norm=8).change == pytest.approx(clipped.mean(axis=0), abs=1e-6)


def test_flowers_clipping_fails_on_zeros_and_its_noise_is_global(decide):
    with pytest.raises(ZeroDivisionError):
        clip_inputs_inplace([np.zeros(2, np.float32)], 1.0)
    assert decide("clip", [[0, 0], [0, 4]], norm=1).change.tolist() == [0, 0.5]
    before = np.random.get_state()[1]
    add_gaussian_noise_inplace([np.zeros(1000)], 1.0)
    assert not np.array_equal(before, np.random.get_state()[1])


@pytest.mark.parametrize("clients", [2, 3, 4, 5, 8, 12, 13, 40])
def test_flames_cluster_is_hdbscans(clients):
    cluster = pytest.importorskip("sklearn.cluster")
    options = {"min_samples": 1, "allow_single_cluster": True, "metric": "precomputed"}
    hdbscan = cluster.HDBSCAN(min_cluster_size=clients // 2 + 1, copy=True, **options)
    rng = np.random.default_rng(clients)
    for trial in range(40):
        points = rng.normal(size=(clients, 3)) + 4 * rng.integers(trial % 4 + 1, size=(clients, 1))
        # Whole numbers make ties and duplicates.
        apart = pdist(points, "cosine") if trial % 3 else pdist(np.round(points / 2))
        distances = squareform(apart)
        assert np.array_equal(majority_cluster(distances), hdbscan.fit_predict(distances) == 0)
