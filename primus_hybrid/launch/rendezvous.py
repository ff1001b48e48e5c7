"""How the launchers of a job talk: each keeps a note in a store that the first one serves, and says it is alive.

A note is a state and not an event, so a launcher that is started again needs no history, and neither do the others.
"""

import contextlib
import datetime
import itertools
import json
import socket
import threading
import time
from typing import Any

from primus_hybrid.errors import TransientError
from primus_hybrid.hardware.topology import Topology

POLL_SECONDS = 0.1
RECONNECT_SECONDS = 15
"""A connection to a node that has lost its power never ends by itself."""
_TIMEOUT = datetime.timedelta(seconds=10)
Note = dict[str, Any]


class Stopwatch:
    """Counts only the time in which this process runs, so that a job which was suspended does not seem hung."""

    LONGEST_TICK = 1.0

    def __init__(self) -> None:
        self._seconds, self._last = 0.0, time.monotonic()

    def now(self) -> float:
        now = time.monotonic()
        self._seconds, self._last = self._seconds + min(now - self._last, self.LONGEST_TICK), now
        return self._seconds


def _serve(host: str, port: int) -> Any:
    from torch.distributed import DistError, TCPStore

    try:
        return TCPStore(host, port, is_master=True, timeout=_TIMEOUT, wait_for_workers=False)
    except DistError as error:
        cause = str(error).splitlines()[0]
        raise TransientError(f"The nodes cannot meet at {host}:{port}: {cause} Check MASTER_PORT.") from None


class Rendezvous(contextlib.AbstractContextManager["Rendezvous"]):
    """The first node hears all the others, and they hear the first. The ranks find each other in the same store."""

    def __init__(self, topology: Topology) -> None:
        self.node = topology.node
        self._others = list(range(1, topology.nodes)) if self.node == 0 else [0]
        self.host, self.port = "127.0.0.1", 0
        if topology.nodes > 1:
            host, _, port = topology.master.rpartition(":")
            self.host, self.port = host.strip("[]"), int(port)
        self._server = _serve(self.host, self.port) if self.node == 0 and topology.ranks > 1 else None
        if self._server:
            self.port = self._server.port
            for node in range(topology.nodes):
                self._server.set(f"node/{node}", "")
        self._own: Note = {}
        self._sent: Note | None = None
        self._fetched: dict[int, bytes] = {}
        self._heard: dict[int, tuple[bytes, float]] = {}
        self._clock, self._connected_at = Stopwatch(), 0.0
        self._talker: threading.Thread | None = None
        if self._others:
            self._start_talking()

    def _start_talking(self) -> None:
        """A thread that is no longer `_talker` ends, unless it is stuck for good."""
        self._connected_at = self._clock.now()
        self._talker = threading.Thread(target=self._talk, daemon=True)
        self._talker.start()

    def _connect(self) -> Any:
        from torch.distributed import TCPStore

        # torch would log a stack trace for each try that is refused.
        socket.create_connection((self.host, self.port), _TIMEOUT.total_seconds()).close()
        return TCPStore(self.host, self.port, timeout=_TIMEOUT, wait_for_workers=False)

    def _talk(self) -> None:
        store, keys = self._server, [f"node/{node}" for node in self._others]
        for tick in itertools.count():
            if self._talker is not threading.current_thread():
                return
            try:
                store, own = store or self._connect(), self._own
                notes = store.multi_get(keys)
                store.set(f"node/{self.node}", json.dumps({"tick": tick, "note": own}))
                self._fetched, self._sent = dict(zip(self._others, notes, strict=True)), own
            except (OSError, RuntimeError):
                store = self._server
            time.sleep(POLL_SECONDS)

    def post(self, note: Note) -> None:
        self._own = note

    def notes(self) -> dict[int, tuple[Note, float]]:
        """The latest note of each node that has been heard, and the seconds for which it has been silent since."""
        now = self._clock.now()
        for node, text in self._fetched.items():
            if text and text != self._heard.get(node, (b"", 0))[0]:
                self._heard[node] = text, now
                self._connected_at = now
        if self.node and now > self._connected_at + RECONNECT_SECONDS:
            self._start_talking()
        notes = {node: (json.loads(text)["note"], now - at) for node, (text, at) in self._heard.items()}
        return {node: heard for node, heard in notes.items() if heard[0]}

    def __exit__(self, *exception: object) -> None:
        """The last note goes out first."""
        talker, deadline = self._talker, time.monotonic() + 1
        while talker and self._sent is not self._own and time.monotonic() < deadline:
            time.sleep(0.01)
        self._talker = None
        if talker:
            talker.join(1)
        self._server = None
