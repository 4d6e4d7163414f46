import numpy as np
import pytest

from fedmeta.api.cost import Check, Cost, hold_out, tell
from fedmeta.core.progress import Progress
from tests.drawings import keys


@pytest.mark.parametrize("counts", [[3] * 10, [20] * 4, [1, 20, 2, 12, 1]])
def test_no_query_of_the_check_is_learnt_from_and_each_has_its_class(split, counts):
    classes = [each[:count] for each, count in zip(split.meta_test, counts, strict=False)]
    kept, check = hold_out(classes, drawings=True)
    assert not keys([check.asked]) & keys([*kept, check.known.images])
    assert keys([*kept, check.asked]) == keys(classes)
    assert all(3 * len(some) >= 2 * len(each) for some, each in zip(kept, classes, strict=True))
    for label in set(check.labels):
        together = keys([check.asked[check.labels == label]])
        together |= keys([check.known.images[check.known.labels == label]])
        assert any(together <= keys([each]) for each in classes)


@pytest.mark.parametrize("rows", [[0], [0, 1], [0] * 9], ids=["one", "two", "copies"])
def test_too_few_different_images_are_all_learnt_from(split, rows):
    classes = [each[rows] for each in split.meta_test[:20]]
    kept, check = hold_out(classes, drawings=True)
    assert (list(map(len, kept)), check) == ([len(rows)] * 20, None)


@pytest.mark.parametrize(
    ("count", "before", "after", "warning"),
    [
        (100, 90, 88, ""),
        (100, 60, 90, ""),
        (100, 90, 75, "cost the model much accuracy"),
        (100, 85, 40, "ruined"),
        (10, 9, 3, "ruined"),
        (10, 9, 7, "too few to rule out"),
    ],
)
def test_a_loss_is_as_loud_as_it_is_clear(caplog, count, before, after, warning):
    check = Check(None, None, np.ones(count))
    cost = Cost.of(check, np.arange(count) < before, np.arange(count) < after)
    tell(cost, Progress())
    assert (cost.before, cost.after) == (before / count, after / count)
    assert warning in caplog.text
    assert bool(caplog.text) == bool(warning)
