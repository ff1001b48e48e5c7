"""A proxy between two ports of the loopback interface, which makes a server seem far away or down."""

import contextlib
import socket
import threading
import time
from typing import Self

LOOPBACK = "127.0.0.1"


def _hang_up(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


class TcpProxy:
    """Listens on `port` inside a `with` block. Each request reaches the server `delay` seconds late."""

    def __init__(self, server_port: int, delay: float = 0.0) -> None:
        self.server_port, self.delay = server_port, delay
        self.requests = self.bytes_answered = 0
        self._listener = socket.create_server((LOOPBACK, 0), backlog=1024)
        self.port: int = self._listener.getsockname()[1]
        self._lock = threading.Lock()
        self._clients: set[socket.socket] = set()
        self._is_on = True

    def __enter__(self) -> Self:
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.switch_off()
        _hang_up(self._listener)
        self._listener.close()

    def switch_off(self) -> None:
        """Cuts all connections, and each new one. The port stays ours."""
        with self._lock:
            self._is_on = False
            for client in self._clients:
                _hang_up(client)

    def switch_on(self) -> None:
        self._is_on = True

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with client:
            with self._lock:
                if not self._is_on:
                    return
                self._clients.add(client)
            with contextlib.suppress(OSError), socket.create_connection((LOOPBACK, self.server_port)) as server:
                self._relay(client, server)
            with self._lock:
                self._clients.remove(client)

    def _relay(self, client: socket.socket, server: socket.socket) -> None:
        # What a client sends after an answer is a new request. The rest of a long request is not delayed again.
        is_answered = True

        def pass_answers() -> None:
            nonlocal is_answered
            with contextlib.suppress(OSError):
                while data := server.recv(2**18):
                    is_answered = True
                    with self._lock:
                        self.bytes_answered += len(data)
                    client.sendall(data)
            _hang_up(client)

        for connection in (client, server):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        answers = threading.Thread(target=pass_answers, daemon=True)
        answers.start()
        with contextlib.suppress(OSError):
            while data := client.recv(2**18):
                if is_answered:
                    is_answered = False
                    with self._lock:
                        self.requests += 1
                    time.sleep(self.delay)
                server.sendall(data)
        _hang_up(server)
        answers.join()
