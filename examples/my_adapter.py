"""fedmeta run 'eval.adapters=[sanitize,my_adapter.py:Polished,my_adapter.py:Tuned]'"""

from fedmeta.extend import Adam, Adapter, Local, MatchingLoss, Network, Sanitizer


class Tuned(Adapter):
    """Fine-tune the shared model on the client's own labels."""

    def prepare(self, network: Network, local: Local) -> Network:
        batches = (local.augment.pairs(40) for _ in range(100))
        return network.fit(batches, MatchingLoss(25), Adam(0.001), steps=100)


class Polished(Sanitizer):
    """Sanitize, and then fine-tune the student."""

    def prepare(self, network: Network, local: Local) -> Network:
        return Tuned().prepare(super().prepare(network, local), local)
