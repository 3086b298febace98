"""An HTTP server for the metrics and nothing else. prometheus-client's own answers every path."""

from __future__ import annotations

import contextlib
import socket
import socketserver
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from typing import Any

from kernelmark.model.errors import KernelmarkError, log_failure

LOOPBACK = "127.0.0.1"
LAST_PORT = 65535
MOST_CONNECTIONS = 16
"""Each takes a thread and a file descriptor, of which a process often has only 1,024."""
_SECONDS_TO_HANG_UP = 1.0
"""How long a new connection waits for the oldest one's thread to end. That takes far less unless it is stuck."""


class _Handler(BaseHTTPRequestHandler):
    """Answers GET /metrics. A client that stalls for Prometheus's default timeout of a scrape, 10 s, is dropped."""

    server: MetricsServer
    timeout = 10

    def do_GET(self) -> None:
        if self.path.partition("?")[0] != "/metrics":
            self.send_error(404, "Only /metrics is served")
            return
        body = self.server.render()
        self.send_response(200)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        """Log nothing, since stderr is the program's."""


class MetricsServer(socketserver.ThreadingTCPServer):
    """Serves what `render` returns, from `start` until `stop`. Making one binds the port."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 128

    def __init__(self, host: str, port: int, render: Callable[[], bytes]) -> None:
        self.render = render
        self._thread = threading.Thread(target=self.serve_forever, name="kernelmark metrics", daemon=True)
        self._connections: list[socket.socket] = []
        """The oldest first."""
        self._changed = threading.Condition()
        try:
            self.address_family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
            super().__init__((host, port), _Handler)
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise KernelmarkError(
                f"Metrics cannot be served on {host}:{port}: {cause}. Choose another port or host."
            ) from error

    @property
    def port(self) -> int:
        return int(self.server_address[1])

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        # A forked child has no thread to wait for.
        if self._thread.is_alive():
            self.shutdown()
        self.server_close()

    def verify_request(self, request: Any, client_address: object) -> bool:
        """Make room for a connection. The oldest gives way, so that slow clients cannot lock a scraper out."""
        with self._changed:
            if len(self._connections) >= MOST_CONNECTIONS:
                with contextlib.suppress(OSError):
                    self._connections[0].shutdown(socket.SHUT_RDWR)
            if has_room := self._changed.wait_for(
                lambda: len(self._connections) < MOST_CONNECTIONS, _SECONDS_TO_HANG_UP
            ):
                self._connections.append(request)
        return has_room

    def close_request(self, request: Any) -> None:
        with self._changed:
            super().close_request(request)
            self._connections = [other for other in self._connections if other is not request]
            self._changed.notify()

    def handle_error(self, *_: object) -> None:
        """Send an error to the debug log only. A scraper that hangs up is none of the program's business."""
        log_failure("Serving metrics")
