"""FLTrust (Cao et al., 2021): updates are measured against one that the server makes itself."""

import numpy as np

from fedmeta.server.aggregators.base import Decision, Defense, Updates
from fedmeta.server.aggregators.vectors import combine, dots, norms, ratio, zeros_of


class FLTrust(Defense):
    """Give each update the server's length, and weight it by its cosine with the server's."""

    def aggregate(self, updates: Updates) -> Decision:
        own = updates.server_update()
        lengths, (length,) = norms(updates.changes), norms(own[None])
        trust = np.maximum(0, ratio(dots(updates.changes, own), lengths * length))
        shares = ratio(trust * length, trust.sum() * lengths)
        return Decision(combine(shares, updates.changes), zeros_of(trust))
