"""The rules beside Flower's strategies and scikit-learn."""

import numpy as np
import pytest
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.server.strategy.aggregate import aggregate_bulyan, aggregate_krum
from flwr.serverapp import strategy
from flwr.supercore.differential_privacy import clip_inputs_inplace
from scipy.spatial.distance import pdist, squareform

from fedmeta.federation.defenses.flame import majority_cluster
from fedmeta.federation.flower_internals.grids import begin_run


def by_flower(flowers, rows):
    begin_run()
    replies = []
    for node, row in enumerate(np.float32(rows)):
        metrics = MetricRecord({"num-examples": 1})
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


def test_clipping_agrees_with_flowers(decide):
    rows = random_rows(12)
    clipped = rows.copy()
    for row in clipped:
        clip_inputs_inplace([row], 8)
    assert decide("clip", rows, norm=8).change == pytest.approx(clipped.mean(axis=0), abs=1e-6)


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
