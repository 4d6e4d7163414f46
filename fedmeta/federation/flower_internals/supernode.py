"""Flower's SuperNode, held to one app bundle. A stock one runs whatever its server names."""

import hashlib
import logging
import os
import ssl
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import httpx
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from flwr.app import Error, Message
from flwr.cli.config_utils import get_fab_metadata
from flwr.common.constant import HEARTBEAT_DEFAULT_INTERVAL, ErrorCode
from flwr.proto.fleet_pb2 import ActivateNodeRequest, DeactivateNodeRequest
from flwr.proto.runtime_pb2 import AcquireTaskRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.error import ApiErrorCode, FlowerError
from flwr.supercore.fab import Fab
from flwr.supercore.inflatable.inflatable_object import get_object_tree
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.run import Run, RunNotRunningException
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supernode import main, start_client_internal
from flwr.supernode.cli import flower_supernode
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor
from flwr.supernode.runtime.run_clientapp import run_clientapp

from fedmeta.federation.flower_internals.gate import guard
from fedmeta.federation.flower_internals.grids import retry_pulls_sooner, set_message_id

__all__ = ["acquire_task", "knock", "run_clientapp", "run_supernode"]

# A node asks for work often while it is in demand. Flower's own 3 s would be most of a short round.
_LEAST_POLL_SECONDS, _MOST_POLL_SECONDS = 0.1, 0.5
_POLL_SHARE = 0.1  # of the time that it has waited
_WATCH_SECONDS = 3


def knock(
    address: str, trust: ssl.SSLContext, key: EllipticCurvePrivateKey, former: int | None
) -> int | None:
    """Return the key's node id, or None if the key is unknown or in use.

    A killed node counts as online for a minute, so its `former` id is signed off first.
    Raises `httpx.HTTPError` for any other failure.
    """
    signer = NodeAuthHttpInterceptor(key, key.public_key())
    with FleetHttpClient(f"https://{address}", interceptors=[signer], verify=trust) as fleet:
        if former is not None:
            with suppress(httpx.HTTPStatusError):
                fleet.DeactivateNode(DeactivateNodeRequest(node_id=former))
        request = ActivateNodeRequest(
            public_key=public_key_to_bytes(key.public_key()),
            heartbeat_interval=HEARTBEAT_DEFAULT_INTERVAL,
        )
        try:
            node = fleet.ActivateNode(request).node_id
        except httpx.HTTPStatusError as error:
            refusal = FlowerError.from_json(error.response.text)
            if refusal and refusal.code == ApiErrorCode.FLEET_NODE_ACTIVATION_FAILED:
                return None
            raise
        fleet.DeactivateNode(DeactivateNodeRequest(node_id=node))
        return node


def acquire_task(address: str) -> str:
    """Do the SuperExec's part: claim a node's waiting task, and return its token, if any."""
    with RuntimeHttpClient.from_server_address(address, True, None, []) as node:
        return node.AcquireTask(
            AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP])
        ).token


def run_supernode(
    arguments: Sequence[str],
    secret: str,
    bundle_sha256: str,
    arrived: Callable[[], None],
    warn: Callable[[str], None],
) -> None:
    """Be `flower-supernode ARGUMENTS`, refusing every message of any other bundle.

    Its port on loopback answers only to `secret`.

    `arrived` is called when a message is whole, and returns when its task has been run. Flower then
    finds the reply at once, where it would look for it twice a second.
    """
    logging.getLogger("uvicorn.error").addFilter(lambda record: record.levelno > logging.INFO)
    logging.getLogger("flwr").addFilter(_is_news)
    threading.excepthook = _ignore_lost_connections
    retry_pulls_sooner()
    guard(main, secret)
    connect = start_client_internal._init_connection

    @contextmanager
    def guarded(**options: Any) -> Iterator[tuple[Any, ...]]:
        with connect(**options) as connection:
            pinned = PinnedConnection(connection, bundle_sha256, arrived, warn)
            threading.Thread(target=pinned.leave_stopped_runs, daemon=True).start()
            yield pinned.as_tuple()

    start_client_internal._init_connection = guarded  # type: ignore[assignment]
    sys.argv = ["flower-supernode", *arguments]
    flower_supernode()


def _ignore_lost_connections(failure: threading.ExceptHookArgs) -> None:
    if not isinstance(failure.exc_value, httpx.HTTPError):
        threading.__excepthook__(failure)


class _RunEndedError(Exception):
    pass


@contextmanager
def _as_ordinary_failure() -> Iterator[None]:
    """Make Flower drop a message whose run ends while it arrives.

    Flower's own exception passes by that code. The task would stay, be run in the place of the next
    run's first, and leave the node waiting for ever.
    """
    try:
        yield
    except RunNotRunningException as error:
        raise _RunEndedError from error


def _is_news(record: logging.LogRecord) -> bool:
    """A server that has gone, or a run that has ended, is no fault. The client tells of those."""
    if isinstance(record.msg, httpx.HTTPError):
        return False
    return not any(isinstance(each, _RunEndedError) for each in record.args or ())


class PinnedConnection:
    """Gives the node only runs and bundles that it has vetted, never the server's next answer."""

    def __init__(
        self,
        connection: Sequence[Any],
        sha256: str,
        arrived: Callable[[], None],
        warn: Callable[[str], None],
    ) -> None:
        self._node, self._receive, self._send, self._get_run, self._get_fab = connection[:5]
        self._pull, self._push, self._confirm = connection[5:]
        self._sha256, self._arrived, self._warn = sha256, arrived, warn
        self._vetted: dict[int, tuple[Run, Fab]] = {}
        self._training: int | None = None  # the run whose round is being trained

    def as_tuple(self) -> tuple[Any, ...]:
        vetted = self.get_run, self.get_fab
        return self._node, self.receive, self._send, *vetted, self.pull, self._push, self.confirm

    def pull(self, run_id: int, object_id: str) -> Any:
        with _as_ordinary_failure():
            return self._pull(run_id, object_id)

    def confirm(self, run_id: int, message_id: str) -> None:
        with _as_ordinary_failure():
            self._confirm(run_id, message_id)
        self._arrived()

    def get_run(self, run_id: int) -> Run:
        return self._vetted[run_id][0]

    def get_fab(self, sha256: str, run_id: int) -> Fab:
        return self._vetted[run_id][1]

    def leave_stopped_runs(self) -> None:
        """End the process, since Flower would train a stopped run's round to its end."""
        while True:
            time.sleep(_WATCH_SECONDS)
            if (run_id := self._training) is not None:
                try:
                    with suppress(httpx.HTTPError):
                        self._get_run(run_id)
                except RunNotRunningException:
                    if self._training == run_id:
                        self._warn("The run has ended, so its round is given up.")
                        os._exit(0)

    def receive(self) -> tuple[Message, Any]:
        self._training, since = None, time.monotonic()
        while True:
            if (received := self._receive()) is None:
                pause = _LEAST_POLL_SECONDS + _POLL_SHARE * (time.monotonic() - since)
                time.sleep(min(pause, _MOST_POLL_SECONDS))
            elif foreign := self._foreign_hash(received[0].metadata.run_id):
                self._refuse(received[0], foreign)
            else:
                about = received[0].metadata
                self._training = about.run_id if about.message_type == "train" else None
                return received[0], received[1]

    def _foreign_hash(self, run_id: int) -> str | None:
        if run_id not in self._vetted:
            run = self._get_run(run_id)
            content = self._get_fab(run.fab_hash, run_id).content
            if (found := hashlib.sha256(content).hexdigest()) != self._sha256:
                return found
            # The server's own description of the run would choose a folder to load code from,
            # the kind of program to start, and settings.
            name, version = get_fab_metadata(content)
            run = replace(
                run,
                run_id=run_id,
                fab_id=name,
                fab_version=version,
                fab_hash=found,
                override_config={},
                primary_task_type=TaskType.SERVER_APP,
            )
            self._vetted[run_id] = run, Fab(found, content, {})
        return None

    def _refuse(self, message: Message, found: str) -> None:
        why = f"the app bundle {found[:16]} is not the one that its kit pins, {self._sha256[:16]}"
        self._warn(f"Refused a message, and ran nothing: {why}.")
        reply = Message(Error(ErrorCode.INVALID_FAB, f"it refused: {why}"), reply_to=message)
        set_message_id(reply, reply.object_id)
        wanted, session = self._send(reply, get_object_tree(reply), 0.0)
        if wanted:
            self._push(message.metadata.run_id, session, reply.object_id, reply.deflate())
