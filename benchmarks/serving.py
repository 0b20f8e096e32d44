"""Sixteen clients chat with `microscale serve`, and the engine alone does the same work.

python benchmarks/serving.py [MODEL]
"""

import asyncio
import itertools
import random
import statistics
import subprocess
import sys
import time
from typing import Any

import openai

import microscale as mx
from microscale.models.engine.requests import Request
from microscale.models.engine.scheduler import Engine
from microscale.models.text.prompts import encode_chat, tokenizer_of

CLIENTS, TOKENS, ROUNDS = 16, 64, 3
WORDS = ["river", "engine", "market", "violin", "glacier", "orbit", "harvest", "library"]
MODEL = sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-3.1-1b-a400m-instruct"


def question(seed: int) -> list[dict[str, str]]:
    words = " ".join(random.Random(seed).choices(WORDS, k=12))
    return [{"role": "user", "content": f"{seed}: Write a story with these words: {words}."}]


def engine_alone(engine: Engine, prompts: list[list[int]]) -> float:
    start = time.perf_counter()
    count = sum(1 for _ in engine.stream(Request(prompt, TOKENS) for prompt in prompts))
    return count / (time.perf_counter() - start)


async def turn(client: Any, messages: list[Any], count: int = TOKENS) -> tuple[float, Any]:
    """Adds the answer to `messages`, and returns the time to its first token and the usage."""
    start, times, text = time.perf_counter(), [], ""
    async for chunk in await client.chat.completions.create(
        model=MODEL,
        messages=messages,
        max_tokens=count,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"ignore_eos": True},
    ):
        times.append(time.perf_counter() - start)
        text += "".join(choice.delta.content or "" for choice in chunk.choices)
    messages.append({"role": "assistant", "content": text})
    return times[0], chunk.usage


async def main(url: str) -> None:
    client = openai.AsyncOpenAI(base_url=url, api_key="-")
    model = mx.load(MODEL, "mxfp4_moe", activation_format="mxint8")
    engine, tokenizer, seeds = Engine(model), tokenizer_of(model), itertools.count(100)
    await turn(client, question(0), 2)
    engine_alone(engine, [encode_chat(tokenizer, question(0))])
    ratios, waits = [], []
    for _ in range(ROUNDS):
        chats = [question(next(seeds)) for _ in range(CLIENTS)]
        alone = engine_alone(engine, [encode_chat(tokenizer, chat) for chat in chats])
        start = time.perf_counter()
        results = await asyncio.gather(*(turn(client, chat) for chat in chats))
        served = CLIENTS * TOKENS / (time.perf_counter() - start)
        ratios.append(served / alone)
        waits += (wait for wait, _ in results)
        print(f"engine {alone:.1f} tokens/s, server {served:.1f}")
    p99 = statistics.quantiles(waits, n=100, method="inclusive")[-1]
    print(f"server over engine: {statistics.median(ratios):.3f}")
    print(f"time to first token: median {statistics.median(waits):.2f} s, 99% {p99:.2f} s")
    chat = question(1)
    for name in ("first", "second"):
        wait, usage = await turn(client, chat)
        cached = usage.prompt_tokens_details.cached_tokens
        print(f"{name} turn: {cached} of {usage.prompt_tokens} tokens reused, {wait:.2f} s")
        chat.append({"role": "user", "content": "Go on."})


if __name__ == "__main__":
    arguments = ["-m", "microscale", "serve", MODEL, "--recipe", "mxfp4_moe", "--port", "0"]
    with subprocess.Popen(
        [sys.executable, *arguments], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            assert server.stderr is not None
            line = next(line for line in server.stderr if line.startswith("Serving"))
            asyncio.run(main(line.split()[-1]))
        finally:
            server.terminate()
