"""Which clients are connected, and exchanging messages with them while they come and go."""

import math
import re
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from flwr.app import Error, Message
from flwr.serverapp import Grid

from fedmeta.core.errors import RunError, printable
from fedmeta.core.files import Json
from fedmeta.core.progress import Progress
from fedmeta.core.workers import raise_if_stopped
from fedmeta.federation import messages
from fedmeta.federation.flower_internals.grids import APP_RAISED
from fedmeta.federation.server.rounds import CONNECT_SECONDS, Patience, describe

Value = TypeVar("Value")
# A client's node and example count, where nodes never come or go. It spares asking them all.
Directory = Callable[[int], tuple[int, int]]

POLL_SECONDS = 0.25
_TELL_BUSY_SECONDS = 20
_ASK_AGAIN_SECONDS = 30
DISCONNECTED = "it lost its connection"
REVOKED = "it is revoked"
_BUSY = "it is still busy with an earlier message"
_ENROLLED = re.compile(r"client-([0-9]+)")  # the name under which a deployment enrols a key


@dataclass
class Replies(Generic[Value]):
    sound: dict[int, Value] = field(default_factory=dict)  # by client
    failed: dict[int, str] = field(default_factory=dict)  # with the reason

    def add(self, client: int, reply: Message, read: Callable[[Message], Value]) -> None:
        """Keep what `read` makes of a reply. If that raises, the client has failed."""
        try:
            self.sound[client] = read(_without_error(reply))
        except Exception as error:
            self.failed[client] = _reason(error)


@dataclass
class Door:
    """How a run meets real clients."""

    greeting: messages.Greeting = field(default_factory=messages.Greeting)
    revoked: Callable[[], Collection[int]] = set  # nobody waits for these
    # It is told a client's number, and its software, its examples and any fault.
    met: Callable[[int, Json], None] = lambda client, about: None


@dataclass
class _Link:
    """One connection of a node. A node that restarts gets a new one, and is asked again."""

    node: int
    session: str
    client: int | None  # as enrolled, or else as the node says
    examples: int = 0  # above 0 once the node has said who it is
    fault: str | None = None
    awaited: str | None = None  # the id of the message that it has not answered
    since: float = field(default_factory=time.monotonic)


class Roster:
    """A client has at most one message at a time, so a slow one builds up no queue."""

    def __init__(
        self,
        grid: Grid,
        connect_seconds: float = CONNECT_SECONDS,
        progress: Progress | None = None,
        directory: Directory | None = None,
        door: Door | None = None,
        is_member: Callable[[int], bool] = lambda client: True,
        waits_again: bool = True,
    ) -> None:
        """It leaves alone a node that is enrolled as a client who is no member.

        Unless it `waits_again`, a client that has once run out of time is not waited for until it
        is back.
        """
        self._is_member, self._waits_again = is_member, waits_again
        self._overdue: set[int | None] = set()
        self.grid, self.directory, self._door = grid, directory, door or Door()
        self._connect_seconds, self._progress = connect_seconds, progress or Progress()
        self._links: dict[int, _Link] = {}  # by node
        self._clients: dict[int, _Link] = {}
        self._awaited: dict[str, _Link] = {}
        self._gathered: dict[int, _Link] = {}  # a client that restarts later has lost its place
        self._warned: set[str] = set()
        self._looked = -math.inf

    def node(self, client: int) -> int:
        return self._gathered[client].node

    def examples(self, client: int) -> int:
        return self._gathered[client].examples

    def gather(self, clients: Collection[int], needed: int, patience: Patience) -> dict[int, str]:
        """Wait for `clients` to be connected and idle. Return those that are not, and why."""
        clock, told = _Clock(), False
        if self.directory:
            for client in (each for each in clients if each not in self._clients):
                node, examples = self.directory(client)
                self._links[node] = self._clients[client] = _Link(node, "", client, examples)
        else:
            self._ask_faulty_again()
        while True:
            self._poll(wait=False)
            absent = {client: why for client in clients if (why := self._absence(client))}
            coming = [c for c in absent if c not in self._clients or not self._clients[c].fault]
            self._overdue -= set(clients) - set(absent)
            coming = [each for each in coming if self._waits_again or each not in self._overdue]
            if absent and (revoked := set(self._door.revoked()) & set(absent)):
                absent |= dict.fromkeys(revoked, REVOKED)
                coming = [client for client in coming if client not in revoked]
            # A node that has yet to say who it is may be any of them.
            busy = any(link.client in (None, *coming) for link in self._awaited.values())
            limit = max(self._connect_seconds, (patience.replies or math.inf) if busy else 0)
            enough = len(clients) - len(absent) >= needed
            if not coming or clock.is_up(limit, patience.stragglers, enough):
                self._gathered = {c: self._clients[c] for c in clients if c not in absent}
                self._overdue.update(coming)
                return absent
            if not told and clock.elapsed > (_TELL_BUSY_SECONDS if busy else 1):
                told, more = True, f", and {len(coming) - 1} more" if coming[1:] else ""
                self._progress.note(f"Waiting for client {coming[0]} ({absent[coming[0]]}){more}.")
            self._poll(wait=True)

    def require(self, clients: Collection[int], needed: int, patience: Patience) -> dict[int, str]:
        """Do as `gather` does, and raise `RunError` if fewer than `needed` clients are there."""
        absent = self.gather(clients, needed, patience)
        if (present := len(clients) - len(absent)) < needed:
            raise RunError(
                f"{present} of {len(clients)} clients can take part, and a round needs "
                f"{needed} (federation.min_replies). {describe(absent)}"
            )
        return absent

    def send(
        self, requests: Sequence[Message], enough: Callable[[], bool], patience: Patience
    ) -> Iterator[Message]:
        """Yield a reply to each request as it arrives, or an error reply in its client's name.

        Once `enough()` is true, the others get only the stragglers' time.
        """
        clock, links = _Clock(), {link.node: link for link in self._gathered.values()}
        waiting = {request.metadata.dst_node_id: request for request in requests}
        self._push(requests, [links[node] for node in waiting])
        while waiting and not clock.is_up(patience.replies, patience.stragglers, enough()):
            arrived = self._poll(wait=True)
            for node in [each for each in waiting if each in arrived or not links[each].awaited]:
                request = waiting.pop(node)
                yield arrived.pop(node) if node in arrived else _failure(request, DISCONNECTED)
        self._overdue.update(links[node].client for node in waiting)
        late = f"no reply in {clock.elapsed:.3g} s"
        yield from (_failure(request, late) for request in waiting.values())

    def exchange(
        self,
        requests: Sequence[Message],
        read: Callable[[Message], Value],
        needed: int,
        patience: Patience,
    ) -> Replies[Value]:
        """Send each request, and `read` the replies."""
        replies, clients = Replies[Value](), {s.node: c for c, s in self._gathered.items()}
        for reply in self.send(requests, lambda: len(replies.sound) >= needed, patience):
            replies.add(clients[reply.metadata.src_node_id], reply, read)
        return replies

    def _ask_faulty_again(self) -> None:
        """Its operator may have mended a client without restarting it."""
        for link in list(self._links.values()):
            if link.fault and time.monotonic() - link.since > _ASK_AGAIN_SECONDS:
                del self._links[link.node]
                self._looked = -math.inf

    def _absence(self, client: int) -> str | None:
        link = self._clients.get(client)
        if link is None or self._links.get(link.node) is not link:
            return "it is not connected"
        return link.fault or (_BUSY if link.awaited else None)

    def _push(self, requests: Sequence[Message], links: Sequence[_Link]) -> None:
        pairs = zip(requests, links, strict=True)
        live = [(request, link) for request, link in pairs if self._links.get(link.node) is link]
        ids = self.grid.push_messages([request for request, _ in live]) if live else []
        for message_id, (_, link) in zip(ids, live, strict=False):
            if message_id:
                link.awaited, self._awaited[message_id] = message_id, link

    def _poll(self, *, wait: bool) -> dict[int, Message]:
        """Return the new replies by node, having dealt with those that say who a node is."""
        raise_if_stopped()  # a cohort waits on a thread of its own
        began, arrived, pulled = time.monotonic(), {}, []
        if not self.directory and began - self._looked >= POLL_SECONDS:
            self._looked = began
            self._look_for_nodes()
        if self._awaited:
            pulled = list(self.grid.pull_messages(list(self._awaited)))
        for reply in pulled:
            # By the request's id: the SuperLink answers in its own name for a node that is gone.
            if link := self._awaited.pop(reply.metadata.reply_to_message_id, None):
                link.awaited = None
                if reply.metadata.src_node_id != link.node:
                    continue
                if link.examples:
                    arrived[link.node] = reply
                else:
                    self._admit(link, reply)
        if wait and not pulled:
            time.sleep(max(began + POLL_SECONDS - time.monotonic(), 0))
        return arrived

    def _look_for_nodes(self) -> None:
        online = {n.node_id: n for n in self.grid.get_nodes() if n.status in ("", "online")}
        for node, link in list(self._links.items()):
            gone = node not in online or online[node].last_activated_at != link.session
            if gone or not (link.examples or link.awaited or link.fault):
                self._awaited.pop(link.awaited or "", None)
                self._links.pop(node).awaited = None
        new = []
        for node in sorted(set(online) - set(self._links)):
            enrolled = _ENROLLED.fullmatch(online[node].name)
            if enrolled and not self._is_member(int(enrolled[1])):
                continue
            link = _Link(
                node, online[node].last_activated_at, int(enrolled[1]) if enrolled else None
            )
            self._links[node] = link
            new.append(link)
            if link.client is not None:
                self._clients[link.client] = link
        kind, content = f"query.{messages.IDENTIFY}", messages.identify_request(self._door.greeting)
        self._push([Message(content, link.node, kind) for link in new], new)

    def _admit(self, link: _Link, reply: Message) -> None:
        software = None
        try:
            software = messages.read_software(_without_error(reply).content)
            client, examples = messages.read_identify_reply(reply.content)
            if link.client not in (None, client):
                raise ValueError(f"it says that it is client {client}")
            if link.client is None and self._absence(client) in (None, _BUSY):
                raise ValueError(f"it says that it is client {client}, as another node does")
        except ValueError as error:
            link.fault = _reason(error)
            who = f"Node {link.node}" if link.client is None else f"Client {link.client}"
            if (warning := f"{who} cannot take part: {link.fault}.") not in self._warned:
                self._warned.add(warning)
                self._progress.warn(warning)
        else:
            link.client, link.examples, self._clients[client] = client, examples, link
        if link.client is not None:
            about = {"software": software, "examples": link.examples or None, "fault": link.fault}
            self._door.met(link.client, about)


class _Clock:
    def __init__(self) -> None:
        self._began, self._enough_since = time.monotonic(), math.inf

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    def is_up(self, limit: float | None, stragglers: float | None, enough: bool) -> bool:
        now = time.monotonic()
        self._enough_since = min(self._enough_since, now) if enough else math.inf
        if stragglers is not None and now - self._enough_since >= stragglers:
            return True
        return limit is not None and now - self._began >= limit


def _failure(request: Message, reason: str) -> Message:
    return Message(Error(APP_RAISED, reason), reply_to=request)


def _without_error(reply: Message) -> Message:
    if reply.has_error():
        raise ValueError(reply.error.reason)
    return reply


def _reason(error: Exception) -> str:
    text = error if isinstance(error, ValueError) else f"its reply is malformed ({error!r})"
    return printable(text).rstrip(".")
