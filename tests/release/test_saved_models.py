"""What a saved model holds, and that stored and damaged files are told apart.

`models_format1/` has files as format 1 saved them.
"""

import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone

from fedmeta import release
from fedmeta.core.errors import ConfigError
from fedmeta.privacy import PrivacyError

STORED = Path(__file__).parent / "models_format1"
X = np.random.default_rng(0).uniform(0, 1, (200, 1))
COMMON = {"epsilon": 1, "bounds_X": (0, 1)}
MODELS = [
    release.PrivateElasticNet(**COMMON, bounds_y=(0, 1)),
    release.PrivateRidge(**COMMON, bounds_y=(0, 1), method="objective"),
    release.PrivateHistogram(**COMMON),
    release.PrivateKernelDensity(**COMMON, delta=1e-5, bandwidth=0.1),
    release.PrivateGaussianProcess(**COMMON, delta=1e-5, bounds_y=(0, 1), alpha=30),
    release.PrivateSVM(**COMMON, delta=1e-5, C=0.1, frequencies=4),
]


@pytest.mark.parametrize("estimator", MODELS, ids=lambda each: type(each).__name__)
def test_only_the_noisy_weights_depend_on_the_rows_and_no_seed_is_kept(estimator, tmp_path):
    files = []
    for name, rows in {"first": X, "again": X, "other": X**2, "fewer": X[:20]}.items():
        fitted = clone(estimator).fit(rows, rows[:, 0] > 0.5)
        fitted.save(tmp_path / name)
        assert (release.load(tmp_path / name).predict(X) == fitted.predict(X)).all()
        assert set(vars(fitted)) == {*estimator.get_params(), "model_", "n_features_in_"}
        files.append(json.loads((tmp_path / name).read_text()))
    first, again, other, fewer = (each.pop("weights") for each in files)
    if isinstance(estimator, release.PrivateHistogram | release.PrivateKernelDensity):
        assert len({each.pop("margin") for each in files}) == 4  # it follows from the noisy counts
    # A seed, a row or a statistic of the rows would differ between these.
    assert files[0] == files[1] == files[2]
    assert first != again
    assert len(first) == len(other) == len(fewer)
    assert not set(first) & set(X.ravel())
    with pytest.raises(PrivacyError, match="never overwritten"):
        fitted.save(tmp_path / "first")


def test_format_1_opens_and_means_what_the_docs_say():
    def stored(name):
        path = STORED / f"{name}.json"
        return release.load(path), json.loads(path.read_text())

    def waves(document, u):
        phases = [
            sum(w * x for w, x in zip(each, u, strict=True)) for each in document["frequencies"]
        ]
        terms = [*map(math.cos, phases), *map(math.sin, phases)]
        return sum(w * term for w, term in zip(document["weights"], terms, strict=True))

    # Columns are bounded by 0 and 10, and targets by 0 and 100.
    model, document = stored("ridge")
    first, second, constant = document["weights"]
    assert model.predict([[2.5, 6]]) == pytest.approx(
        50 + 50 * (-first / 2 + second / 5 + constant)
    )
    model, document = stored("gaussian-process")
    assert model.predict([[2.5, 6]]) == pytest.approx(50 + 50 * waves(document, [-0.5, 0.2]))
    model, document = stored("svm")
    assert model.values([[2.5, 6]]) == pytest.approx(waves(document, [-0.5, 0.2]))
    assert list(model.predict([[1, 5], [9, 5]])) == ["low", "high"]
    model, document = stored("density")
    assert model.predict([2.5]) == pytest.approx(waves(document, [-0.5]))
    model, document = stored("histogram")
    assert model.predict([2.5]) == pytest.approx(document["weights"][1] / 2.5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "Upgrade fedmeta"),
        ({"document": "x"}, "not a released model"),
        ({"weights": [1]}, "damaged"),
        ({"weights": [math.nan] * 16}, "damaged"),
        ({"frequencies": [[1]] * 8}, "damaged"),
        ({"bounds_X": [[1, 1], [0, 0]]}, "damaged"),
        ({"bounds_X": 3}, "damaged"),
        ({"classes": None}, "damaged"),
        ({"classes": [{}, {}]}, "damaged"),
        ({"columns": [1, 2]}, "damaged"),
        ({"kind": "ridge"}, "damaged"),
        ({"surprise": 1}, "damaged"),
        ({"frequencies": [[1, 1]] * 2049, "weights": [1] * 4098}, "'frequencies' is not"),
        ({"frequencies": [[1.7e308, 10**30]] * 8}, "'frequencies' is not"),
        ({"weights": [1.7e308] * 16}, "'weights' is not"),
        ({"weights": ["text", *[1] * 15]}, "'weights' is not"),
        ({"settings": {"C": [[[]]]}}, "'settings' is not"),
        ({"classes": [math.nan, 1]}, "'classes' is not"),
        ({"columns": "ab"}, "'columns' is not"),
        ({"rows": "many"}, "'rows' is not"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(tmp_path, change, message):
    document = json.loads((STORED / "svm.json").read_text())
    (tmp_path / "model").write_text(json.dumps(document | change))
    with pytest.raises(PrivacyError, match=message):
        release.load(tmp_path / "model")


def test_huge_integers_and_long_labels_are_harmless():
    document = json.loads((STORED / "svm.json").read_text())
    document |= {"frequencies": [[0, 0]], "weights": [10**30, 0], "classes": ["no", "y" * 10**4]}
    predicted = release.ReleasedModel.from_document(document).predict(np.ones((100, 2)))
    assert set(predicted) == {"y" * 10**4}
    assert predicted.nbytes < 10**4


@pytest.mark.parametrize(
    "estimator",
    [
        release.PrivateHistogram(**COMMON, bins=1000),
        release.PrivateKernelDensity(epsilon=1e-9, delta=0, bounds_X=(0, 1e-123), bandwidth=1e-128),
        release.PrivateSVM(**COMMON, delta=1e-300, C=1e9, bandwidth=1e-6, frequencies=8),
    ],
    ids=lambda each: type(each).__name__,
)
def test_models_at_the_limits_of_their_settings_open(estimator):
    model = clone(estimator).fit([0, 1], [0, 1]).model_
    assert release.ReleasedModel.from_document(json.loads(model.text())) == model


@pytest.mark.parametrize("content", [b"", b"\x80\x04K\x01.", b"[" * 10**5, b'{"format": 1'])
def test_a_pickle_or_a_cut_file_is_not_opened(tmp_path, content):
    (tmp_path / "model").write_bytes(content)
    with pytest.raises(PrivacyError, match="not a released model"):
        release.load(tmp_path / "model")


def test_a_data_frames_columns_must_keep_their_order():
    class Frame(list):
        columns = ("a", "b")

    fitted = clone(MODELS[0]).fit(Frame([[0, 1], [1, 0]]), [0, 1])
    Frame.columns = ("b", "a")
    with pytest.raises(PrivacyError, match="in that order"):
        fitted.predict(Frame([[0, 1]]))
    with pytest.raises(PrivacyError, match="takes 2 columns"):
        fitted.predict([[0, 1, 2]])


def test_a_missing_scikit_learn_is_explained(monkeypatch):
    monkeypatch.setattr("fedmeta.core.extras.find_spec", lambda module: None)
    with pytest.raises(ConfigError, match=r"PrivateRidge needs sklearn.*\[release\]"):
        _ = release.PrivateRidge


@pytest.mark.slow
def test_loading_and_the_servers_models_need_no_scikit_learn():
    code = f"""
import sys
sys.modules["sklearn"] = None
import fedmeta
fedmeta.release.load({str(STORED / "ridge.json")!r}).predict([[1, 2]])
assert not [name for name in sys.modules if "synthetic" in name or name == "torch"]
from fedmeta.federation.server import reporting
from fedmeta.reports.public import models as public_models
rows = [reporting.ClientRow(1, 1, 1, 0.5, 10)]
print(*public_models.described(reporting.draw_models(rows, 20, epsilon=1, delta=0)))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.split() == ["accuracy_density", "accuracy_by_size"], done.stderr
