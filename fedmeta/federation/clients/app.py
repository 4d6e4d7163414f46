"""The Flower ClientApp."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp

from fedmeta.core.arrays import Floats
from fedmeta.core.errors import Refusal
from fedmeta.core.plugins import Plugin
from fedmeta.federation import messages
from fedmeta.federation.flower_internals.grids import APP_RAISED
from fedmeta.federation.limits import Limits
from fedmeta.federation.messages import Greeting, TrainRequest, Update
from fedmeta.models.base import Model


class Site(Protocol):
    """A client as its own node sets it up: its data, its role, and what it will accept."""

    @property
    def index(self) -> int: ...

    @property
    def examples(self) -> int: ...

    @property
    def limits(self) -> Limits: ...

    @property
    def secure_only(self) -> bool: ...

    def plugin(self, kind: str) -> Plugin | None:
        """Return the code of this kind that the client's operator has named, if any."""

    def meet(self, greeting: Greeting) -> None:
        """Learn that a server is starting a run. This may raise a `Refusal`."""

    def train(self, request: TrainRequest) -> Floats:
        """Return this round's change to the weights."""

    def receive(self, model: Model, weights: Floats, round_number: int) -> Mapping[str, float]:
        """Keep the final model, and return what the server may know of it."""


def create_client_app(site_of: Callable[[Context], Site], mods: Sequence[Any] = ()) -> ClientApp:
    """Serve the site that a node's own context names. No message can change its role."""
    app = ClientApp(mods=[*mods, _answering_refusals])

    @app.query(messages.IDENTIFY)
    def identify(message: Message, context: Context) -> Message:
        site = site_of(context)
        site.meet(messages.read_identify_request(message.content))
        return Message(messages.identify_reply(site.index, site.examples), reply_to=message)

    @app.train()
    def train(message: Message, context: Context) -> Message:
        site, content = site_of(context), message.content
        read = partial(messages.read_train_request, content, site.limits, site.plugin)

        def update(request: TrainRequest) -> Update:
            return Update(site.train(request), site.examples)

        if set(content.config_records) - {"config"}:
            from fedmeta.federation.flower_internals import secagg  # loads Flower's legacy half

            if not secagg.is_secure(message):
                raise Refusal("the message has settings that a server may not send")
            return secagg.answer(message, context, lambda: update(read()))
        if site.secure_only:
            raise Refusal("it trains only under aggregation=secure")
        request = read()
        return Message(messages.train_reply(request.task.model, update(request)), reply_to=message)

    @app.evaluate()
    def evaluate(message: Message, context: Context) -> Message:
        site = site_of(context)
        request = messages.read_evaluate_request(message.content, site.limits, site.plugin)
        shared = site.receive(*request)
        return Message(messages.evaluate_reply(shared), reply_to=message)

    return app


def _answering_refusals(
    message: Message, context: Context, handle: Callable[[Message, Context], Message]
) -> Message:
    try:
        return handle(message, context)
    except Refusal as refusal:
        return Message(Error(APP_RAISED, f"it refused: {refusal}"), reply_to=message)
