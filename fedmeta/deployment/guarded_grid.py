"""Flower's Grid, kept from stalling or failing on one client's reply, and made quicker."""

import secrets
import threading
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

import httpx
from flwr.app import Error, Message
from flwr.serverapp import Grid

from fedmeta.federation.flower_internals.grids import APP_RAISED, retry_pulls_sooner
from fedmeta.federation.server.roster import POLL_SECONDS

# Only `timeout.*` may give up on a client. Flower would drop its message after 12 hours.
_LIFE_SECONDS = 10.0**9


class GuardedGrid:
    """Pulls each reply on a thread of its own.

    Flower's pull waits for minutes on a client that dies while uploading, and raises for all
    replies if one cannot be decoded.
    """

    def __init__(self, grid: Grid) -> None:
        retry_pulls_sooner()
        self._grid = grid
        self._requests: dict[str, Message] = {}
        self._pulls: dict[str, Future[list[Message]]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        requests = list(messages)
        for request in requests:
            request.metadata.ttl = _LIFE_SECONDS
            # A message's id is its hash, and any client that guesses an id can delete the message.
            request.metadata.group_id = secrets.token_hex(16)
        ids = list(self._grid.push_messages(requests))
        self._requests |= zip(ids, requests, strict=False)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        self._requests = {key: self._requests[key] for key in message_ids}
        self._pulls = {key: self._pulls.get(key) or self._start(key) for key in self._requests}
        wait(self._pulls.values(), POLL_SECONDS, FIRST_COMPLETED)
        done = [key for key, pull in self._pulls.items() if pull.done()]
        return [reply for key in done for reply in self._pulls.pop(key).result()]

    def _start(self, key: str) -> Future[list[Message]]:
        request, pulled = self._requests[key], Future[list[Message]]()

        def pull() -> None:
            try:
                replies = list(self._grid.pull_messages([key]))
                for reply in replies:
                    # The SuperLink has checked the reply's envelope, and this is from its content.
                    if reply.metadata.reply_to_message_id != key:
                        raise ValueError("it answers another message")
                pulled.set_result(replies)
            except BaseException as error:
                if isinstance(error, httpx.HTTPError) or not isinstance(error, Exception):
                    pulled.set_exception(error)  # the SuperLink's fault, not the client's
                else:
                    failure = Error(APP_RAISED, f"its reply cannot be decoded ({error!r})")
                    pulled.set_result([Message(failure, reply_to=request)])

        threading.Thread(target=pull, daemon=True).start()
        return pulled
