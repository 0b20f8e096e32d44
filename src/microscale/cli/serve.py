"""`microscale serve`."""

import gc
import ipaddress
import socket
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

from . import options
from .startup import import_transformers_lightly

_GC_THRESHOLD = 20_000  # Commands hardly collect garbage at all, which a server cannot afford.


def serve(
    model: options.Model,
    recipe: options.Recipe = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    api_key: Annotated[
        str | None,
        typer.Option(envvar="MICROSCALE_API_KEY", help="Clients must send this as a bearer token."),
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="What clients call the model; MODEL by default.")
    ] = None,
    adapter: Annotated[
        list[str] | None,
        typer.Option(help="NAME=PATH: a LoRA adapter, which clients name as a model; repeatable."),
    ] = None,
    max_tokens: Annotated[
        int | None,
        typer.Option(min=2, help="The most in a prompt and its answer; the context by default."),
    ] = None,
    max_queue: Annotated[
        int, typer.Option(min=1, help="The most answers that may be running or waiting.")
    ] = 1024,
    max_body_size: Annotated[str, typer.Option(help="The largest request.")] = "4MiB",
    kv_cache_size: Annotated[
        str | None, typer.Option(help="The KV cache's memory, such as 8GB; prefixes may fill it.")
    ] = None,
    requantize: options.Requantize = False,
    activation_format: options.FastActivationFormat = None,
    kv_cache_format: options.KvCacheFormat = None,
    device: options.Device = "cpu",
    experts_device: options.ExpertsDevice = None,
    mxfp6_proposal: options.Proposal = False,
    revision: options.Revision = None,
    token: options.Token = None,
    cache_dir: options.CacheDir = None,
) -> None:
    """Serve a model through OpenAI's API."""
    if api_key is not None and not (api_key.isascii() and api_key.split() == [api_key]):
        raise ValueError("--api-key must be ASCII text without spaces, and not empty")
    name = name or model
    adapters = _adapters(adapter or [], name)
    body = options.parse_size("--max-body-size", max_body_size)
    cache = None if kv_cache_size is None else options.parse_size("--kv-cache-size", kv_cache_size)
    with _bind(host, port) as listener:
        address, port = listener.getsockname()[:2]
        if api_key is None and not ipaddress.ip_address(address).is_loopback:
            warnings.warn(
                f"anyone who can reach {address} can use the model; set --api-key", stacklevel=1
            )
        if device == "cpu" and not adapters:
            import_transformers_lightly()

        from ..checkpoints import HubOptions
        from ..server.lifecycle import run_server
        from ..server.service import Limits, Service, token_limit
        from .loading import Loader
        from .progress import quiet_libraries

        quiet_libraries()
        hub = HubOptions(revision, token, cache_dir)
        formats = (recipe, requantize, activation_format, kv_cache_format)
        loader = Loader(
            model, *formats, device, mxfp6_proposal, hub, [*adapters.values()], True, experts_device
        )
        tokens = token_limit(loader.source.skeleton.config, max_tokens)
        loaded, facts = loader.load()
        limits = Limits(tokens, max_queue, body, cache)
        service = Service(loaded, loader.tokenizer, [name, *adapters], limits)
        del loader
        gc.collect()
        gc.freeze()
        gc.set_threshold(_GC_THRESHOLD)

        listener.listen()
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
        print(facts, f"Serving {', '.join(service.names)} at {url}", sep="\n", file=sys.stderr)
        run_server(service, listener, api_key)


def _adapters(given: list[str], model_name: str) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for text in given:
        name, source = text.split("=", 1) if "=" in text else (Path(text).name, text)
        if not name or not source:
            raise ValueError(f"--adapter is {text!r}, but must be NAME=PATH")
        if name in (model_name, *adapters):
            raise ValueError(f"two models are called {name!r}; give each --adapter its own NAME=")
        adapters[name] = str(Path(source).expanduser())
    return adapters


def _bind(host: str, port: int) -> socket.socket:
    """Binds before the model loads, so that a port that is being served fails at once."""
    listener = None
    try:
        found = socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM)
        family, kind, protocol, _, address = found[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        if listener is not None:
            listener.close()
        raise OSError(
            f"cannot listen on {host}, port {port} ({error.strerror}); change --host or --port"
        ) from None
    return listener
