import numpy as np
import pytest

from fedmeta.storage.checkpoints import Checkpoint, load_untrusted, save_checkpoint
from tests.drawings import LABELS, save


@pytest.fixture
def files(finished, split, tmp_path):
    for n, (label, drawings) in enumerate(zip(LABELS, split.meta_test, strict=False)):
        for shot in range(3 + n % 3):
            save(drawings[shot], tmp_path / "examples" / label / f"{shot}.png")
        for shot in range(10, 15):
            save(drawings[shot], tmp_path / "new" / f"{n}-{shot}.png")
    checkpoint = finished.folder / "checkpoints" / "poisoned.safetensors"
    return checkpoint, tmp_path / "examples", tmp_path / "new"


@pytest.fixture
def cohorts(files, tmp_path):
    """Save a checkpoint of five cohorts: the usual model five times, with some of them changed."""
    model, shared = load_untrusted(files[0])

    def cohorts(*changed):
        weights = np.tile(shared.weights, (5, 1))
        for cohort, values in enumerate(changed):
            weights[cohort] = values
        save_checkpoint(file := tmp_path / "cohorts.safetensors", model, Checkpoint(weights, 1))
        return file, *files[1:]

    cohorts.others = [model.initialize(np.random.default_rng(seed)) for seed in range(3)]
    return cohorts


@pytest.fixture
def many(split, tmp_path):
    """A folder with enough examples to hold some out."""
    for label, drawings in zip(LABELS, split.meta_test, strict=False):
        for shot in range(10):
            save(drawings[shot], tmp_path / "many" / label / f"{shot}.png")
    return tmp_path / "many"
