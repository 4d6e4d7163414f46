"""Handing the final model to the clients, who answer with the metrics that they choose to share."""

from flwr.app import Message

from fedmeta.core.arrays import Floats
from fedmeta.federation import messages
from fedmeta.federation.server.roster import Replies, Roster
from fedmeta.federation.server.rounds import Patience, Round
from fedmeta.models.base import Model

Metrics = Replies[dict[str, float]]


def hand_over(
    roster: Roster, model: Model, weights: Floats, last: Round, patience: Patience
) -> Metrics:
    """Send the weights to every client that was available in the `last` round."""
    absent = roster.gather(last.available, last.min_replies, patience)
    content = messages.evaluate_request(model, weights, last.number)
    replies = roster.exchange(
        [Message(content, roster.node(c), "evaluate") for c in last.available if c not in absent],
        lambda reply: messages.read_evaluate_reply(reply.content),
        len(last.available),  # each has a model to sanitize, so nobody is a straggler
        patience,
    )
    replies.failed |= absent
    return replies


def disclosed(roster: Roster, replies: Metrics) -> tuple[dict[int, float], dict[int, int]]:
    """Return the accuracies and the example counts of the clients that answered."""
    shared = replies.sound.items()
    accuracy = {client: told["accuracy"] for client, told in shared if "accuracy" in told}
    return accuracy, {client: roster.examples(client) for client in replies.sound}
