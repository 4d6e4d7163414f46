"""A Flower Grid whose nodes live in this process."""

import copy
import itertools
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from fedmeta.messages import PARTITION_ID
from fedmeta.runtime.flower_internals import APP_RAISED, SERVER_NODE, Run, begin_run, set_message_id

_FIRST_NODE = 100


class LocalGrid(Grid):
    """Calls the ClientApp directly, for up to `concurrency` messages at a time."""

    def __init__(self, client_app: ClientApp, clients: int, concurrency: int) -> None:
        self._app = client_app
        self._run = begin_run()
        self._contexts = {
            node: Context(self._run.run_id, node, {PARTITION_ID: client}, RecordDict(), {})
            for client, node in enumerate(range(_FIRST_NODE, _FIRST_NODE + clients))
        }
        self._threads = ThreadPoolExecutor(concurrency, "fedmeta-client")
        self._replies: dict[str, Future[Message]] = {}
        self._ids = map(str, itertools.count())

    def serve(self, server_app: ServerApp) -> None:
        """Run `server_app` against this grid's nodes, to its end."""
        server_app(self, Context(self._run.run_id, SERVER_NODE, {}, RecordDict(), {}))

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> Iterable[int]:
        return list(self._contexts)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        ids = []
        for message in messages:
            ids.append(next(self._ids))
            set_message_id(message, ids[-1])
            # A copy, as over a network: messages share their content, and a client may edit it.
            self._replies[ids[-1]] = self._threads.submit(self._deliver, copy.deepcopy(message))
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        ready = [key for key in message_ids if key in self._replies and self._replies[key].done()]
        return [self._replies.pop(key).result() for key in ready]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        ids = list(self.push_messages(messages))
        wait([self._replies[key] for key in ids], timeout)
        return self.pull_messages(ids)

    def _deliver(self, message: Message) -> Message:
        try:
            return self._app(message, self._contexts[message.metadata.dst_node_id])
        except Exception as error:
            return Message(Error(APP_RAISED, f"{type(error).__name__}: {error}"), reply_to=message)
