"""A round under secure aggregation: four exchanges, in any of which a client may drop out."""

from collections.abc import Callable, Sequence

import numpy as np
from flwr.app import Message, RecordDict

from fedmeta.core.errors import RunError, printable
from fedmeta.federation.defenses.vectors import Doubles
from fedmeta.federation.flower_internals.secagg import SecureMean
from fedmeta.federation.server.planned import OpenRound
from fedmeta.federation.server.roster import Roster
from fedmeta.federation.server.rounds import capped, example_cap
from fedmeta.federation.server.settings import AggregationConfig


def secure_mean(
    roster: Roster, current: OpenRound, settings: AggregationConfig, request: RecordDict
) -> Doubles | None:
    """Average the round's updates without seeing any of them. None: too few clients stayed."""
    counts = {client: roster.examples(client) for client in current.nodes}
    cap = example_cap(counts.values(), settings)
    protocol = SecureMean(
        nodes=list(current.nodes.values()),
        shares=min(settings.shares, len(counts)),
        value_range=settings.range,
        max_weight=min(max(counts.values()), cap),  # any more would only cost precision
        min_replies=current.needed,
        parameters=len(current.weights),
    )
    result = current.result
    result.capped = capped(counts, cap)

    def exchange(
        requests: Sequence[Message], check: Callable[[Message], None], unmasking: bool
    ) -> list[Message]:
        def checked(reply: Message) -> Message:
            check(reply)
            return reply

        # Stragglers are given up on only once no neighbourhood can lack its majority.
        needed = max(current.needed, len(counts) - protocol.shares + protocol.threshold)
        replies = roster.exchange(requests, checked, needed, current.patience)
        # A client that leaves only now is in the sum already, and the others can unmask it.
        if not unmasking or len(replies.sound) < protocol.threshold:
            result.accepted = sorted(replies.sound)
            result.failed |= replies.failed
        return list(replies.sound.values())

    try:
        with np.errstate(all="ignore"):
            return protocol.run(request, exchange)
    except RunError:
        raise
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise RunError(
            f"Secure aggregation could not unmask the sum ({printable(error)}). A client sent "
            "false key shares or a false update."
        ) from error
