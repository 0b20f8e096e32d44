"""Mean KL on prose, on source code and on chats, 4,096 tokens of each.

python benchmarks/held_out.py MODEL PROSE_FILE CANDIDATE... [--activation-format F] [--only prose]

A candidate is a saved model or a recipe's .toml file. The code is from Python's standard library.
The chats are SmolLM2's answers in MODEL's template.
"""

import argparse
import fractions
import inspect
import json.decoder
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import microscale as mx

TOKENS, WINDOW, RUN = 4096, 512, 128
# Granite's template would put in today's date.
FIXED_DATE = "{% macro strftime_now(_) %}December 31, 2026{% endmacro %}"
WRITER = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = (
    "How do I keep basil alive indoors?",
    "Why is the sky blue at noon and red at dusk?",
    "Suggest a name and a menu for a small bakery.",
    "What is the difference between a virus and a worm on a computer?",
    "Help me apologise to a friend whose birthday I forgot.",
    "How does a bill become a law?",
    "What are good exercises for lower back pain?",
    "Summarise the plot of Hamlet.",
    "Is it better to rent or to buy a car?",
    "Teach me the basics of chess openings.",
    "What is machine learning, in simple words?",
    "How should I prepare for a job interview?",
    "Why do cats purr?",
    "Recommend three science fiction novels.",
    "How do noise-cancelling headphones work?",
    "What can I cook with rice, eggs and spinach?",
)


def code_ids(tokenizer: Any) -> list[int]:
    modules = (textwrap, argparse, fractions, json.decoder)
    sources = [inspect.getsource(module)[2000:] for module in modules]
    parts = tokenizer(sources, add_special_tokens=False, verbose=False).input_ids
    return [token for part in parts for token in part[: TOKENS // len(modules)]]


def chat_ids(tokenizer: Any) -> list[int]:
    """Each window starts a conversation, as a served model's context does."""
    asked = [[{"role": "user", "content": question}] for question in QUESTIONS]
    answers = mx.generate(mx.load(WRITER, "mxint8"), asked, 400, temperature=0.6, seed=0).texts
    pairs = zip(asked, answers, strict=True)
    turns = [[*question, {"role": "assistant", "content": answer}] for question, answer in pairs]
    ids: list[int] = []
    template = FIXED_DATE + tokenizer.get_chat_template()
    options = {"tokenizer_kwargs": {"verbose": False}, "chat_template": template}
    for first in range(0, len(turns), 2):
        messages = [message for turn in turns[first:] + turns[:first] for message in turn]
        ids += tokenizer.apply_chat_template(messages, **options)["input_ids"][:WINDOW]
    return ids


@torch.no_grad()
def print_chat_kl(model: str, candidates: list[str], activation_format: str | None) -> None:
    """Leaves out the system prompt, which `compare` would count once in each window.

    Nobody samples there, a calibration may have seen it, and Granite's KL is over 1 on it.
    """
    windows = torch.tensor(chat_ids(AutoTokenizer.from_pretrained(model))).view(-1, WINDOW)
    shared = int((windows == windows[0]).all(0).cumprod(0).sum())

    def log_probabilities(of: Any) -> Iterator[torch.Tensor]:
        return (of(window[None]).logits[0, shared:].log_softmax(-1) for window in windows)

    options: dict[str, Any] = {"dtype": torch.float32}
    expected = list(log_probabilities(AutoModelForCausalLM.from_pretrained(model, **options)))
    for name in candidates:
        source = (model, name) if name.endswith(".toml") else (name,)
        found = log_probabilities(mx.load(*source, activation_format=activation_format, **options))
        kl = torch.cat([(p.exp() * (p - q)).sum(-1) for p, q in zip(expected, found, strict=True)])
        runs = torch.stack([run.mean() for run in kl.tensor_split(len(kl) // RUN)])
        print(f"chat {name}: KL {kl.mean():.4f} ± {runs.std() / len(runs) ** 0.5:.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("prose", type=Path)
    parser.add_argument("candidates", nargs="+")
    parser.add_argument("--activation-format")
    parser.add_argument("--only", choices=("prose", "code", "chat"))
    given = parser.parse_args()

    texts = {"prose": given.prose, "code": code_ids(AutoTokenizer.from_pretrained(given.model))}
    options = {"max_tokens": TOKENS, "activation_format": given.activation_format}
    for kind in [given.only] if given.only else [*texts, "chat"]:
        if kind == "chat":
            print_chat_kl(given.model, given.candidates, given.activation_format)
            continue
        for r in mx.compare(given.model, given.candidates, texts[kind], **options):
            print(
                f"{kind} {r.name}: {r.bytes / 1e6:.0f} MB, KL {r.kl:.4f} ± "
                f"{r.kl_standard_error:.4f}, p99 {r.kl_p99:.2f}, perplexity {r.perplexity:.2f} "
                f"({r.original_perplexity:.2f}), same top token {r.same_top_token:.1%}, "
                f"routing changed {r.routing_changed or 0:.1%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
