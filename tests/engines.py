"""Drives the engine step by step, and compares every logit with a model that has no cache."""

import torch

from microscale.models.engine.requests import Request
from microscale.models.engine.scheduler import Engine
from microscale.models.sampling import Sampling

LONG = list(range(10, 47))
PROMPTS = [[5, 6, 7], LONG, [9], [5, 6, 7], LONG[:17]]


def checked_engine(model, expected, tolerance=2e-4, step_tokens=None, **options):
    """An Engine that asserts each step's logits. `engine.rows` lists the rows of each step."""
    engine = Engine(model, **options)
    engine.rows, run = [], engine.runner.run
    engine.runner.step_tokens = step_tokens or engine.runner.step_tokens

    def checking(batch):
        engine.rows.append(sum(rows for _, rows in batch))
        output = run(batch)
        for sequence, row in output.ready if expected else ():
            wanted = expected(torch.tensor([sequence.tokens])).logits[0, -1]
            torch.testing.assert_close(output.logits[row], wanted, rtol=0, atol=tolerance)
        return output

    engine.runner.run = checking
    return engine


def answers(engine, requests):
    """Returns each request's tokens."""
    tokens = [[] for _ in requests]
    for index, token in engine.stream(requests):
        tokens[index].append(token)
    return tokens


def sampled(prompts, counts):
    pairs = enumerate(zip(prompts, counts, strict=True))
    return [Request(prompt, count, Sampling(1.0), seed=seed) for seed, (prompt, count) in pairs]


def assert_decodes_like(model, expected, prompts=PROMPTS, steps=5, tolerance=2e-4, **options):
    """Compares every logit of every step, while the sequences finish one by one."""
    counts = [max(steps - (index + 1) * 3 % 4, 2) for index in range(len(prompts))]
    engine = checked_engine(model, expected, tolerance, **options)
    assert list(map(len, answers(engine, sampled(prompts, counts)))) == counts
