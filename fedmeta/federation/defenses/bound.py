"""A deployment's default rule: the weighted average, in which no one update can take over."""

from dataclasses import replace

import numpy as np

from fedmeta.federation.defenses.base import Decision, Defense, Updates
from fedmeta.federation.defenses.vectors import Doubles, norms, ratio

_MOST_MEDIANS = 2
_SLACK = 1.25  # of two honest clients, one is always a little ahead


class Bound(Defense):
    """Updates within the bounds are untouched, so an ordinary round gives the plain average."""

    name = "bound"
    about = "averages, after scaling down any update that is very long or outweighs all the others"

    def aggregate(self, updates: Updates) -> Decision:
        if len(updates.changes) == 1:  # there is nothing to compare it with
            return super().aggregate(updates)
        examples = _at_most_the_rest(np.array(updates.examples, float))
        lengths = norms(updates.changes)
        # The lower median, since of two updates the longer may be the hostile one.
        longest = _MOST_MEDIANS * np.quantile(lengths, 0.5, method="lower")
        pulls = _at_most_the_rest(examples * np.minimum(lengths, longest))
        scales = ratio(pulls, examples * lengths)
        changes = (updates.changes * scales[:, None]).astype(np.float32)
        return super().aggregate(replace(updates, changes=changes, examples=examples.tolist()))


def _at_most_the_rest(values: Doubles) -> Doubles:
    """Lower the greatest value to the sum of the others, if it clearly exceeds that."""
    rest = np.sort(values)[:-1].sum()
    return np.where(values > _SLACK * rest, rest, values)
