"""The real server on loopback, in threads of this process."""

import contextlib
import socket
import threading
import time
from types import SimpleNamespace

import openai

from microscale.server.lifecycle import http_server, serve_http
from microscale.server.service import Limits, Service

LIMITS = Limits(tokens=2048, queue=64, body_bytes=1 << 16)


@contextlib.contextmanager
def serving(model, tokenizer, names=("tiny",), limits=LIMITS, api_key=None):
    service = Service(model, tokenizer, list(names), limits)
    server = http_server(service, api_key)
    with socket.socket(proto=socket.IPPROTO_TCP) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        address = listener.getsockname()
        threads = [
            threading.Thread(target=serve_http, args=(server, listener, service), daemon=True),
            threading.Thread(target=service.worker.run, daemon=True),
        ]
        for thread in threads:
            thread.start()
        url = f"http://127.0.0.1:{address[1]}"
        try:
            with openai.OpenAI(
                base_url=f"{url}/v1", api_key=api_key or "-", max_retries=0
            ) as client:
                yield SimpleNamespace(
                    model=model,
                    tokenizer=tokenizer,
                    client=client,
                    url=url,
                    address=address,
                    service=service,
                )
        finally:
            server.should_exit = True
            for thread in threads:
                thread.join(60)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
