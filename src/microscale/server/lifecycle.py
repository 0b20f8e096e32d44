"""Runs the server until a signal, and then drains it."""

import signal
import socket
import sys
import threading
from typing import Any

import uvicorn

from .app import create_app
from .service import Service


def http_server(service: Service, api_key: str | None) -> uvicorn.Server:
    options: dict[str, Any] = {"lifespan": "off", "ws": "none", "log_level": "warning"}
    return uvicorn.Server(uvicorn.Config(create_app(service, api_key), backlog=4096, **options))


def serve_http(server: uvicorn.Server, listener: socket.socket, service: Service) -> None:
    try:
        server.run([listener])
    finally:
        service.worker.stop()


def run_server(service: Service, listener: socket.socket, api_key: str | None) -> None:
    """The engine stays on the thread that loaded the model, and HTTP gets another.

    A second thread in PyTorch would start a second team of OpenMP threads, and with more threads
    than cores OpenMP sleeps at each barrier, where it would otherwise spin.
    """
    server = http_server(service, api_key)

    def drain(number: int, _: Any) -> None:
        if server.should_exit:
            sys.exit(128 + number)
        server.should_exit = True
        print("Finishing the open requests; a second signal ends them.", file=sys.stderr)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, drain)
    arguments = (server, listener, service)
    threading.Thread(target=serve_http, args=arguments, name="http", daemon=True).start()
    service.worker.run()
    if not server.should_exit:
        raise OSError("the HTTP server has stopped; the lines above say why")
