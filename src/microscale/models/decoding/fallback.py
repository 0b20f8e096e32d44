"""Decoding through the model's own forward pass, for whatever the lean decoder does not cover."""

import inspect
from typing import Any

import torch
from torch import Tensor

from ..routing import recording_routing
from .runner import PREFILL_TOKENS, Output, shared_length


class TransformersRunner:
    """Prompts are padded on the left."""

    def __init__(self, model: Any, records_experts: bool) -> None:
        self._model, self._records = model, records_experts
        # transformers renamed this argument within the releases that we support.
        accepted = inspect.signature(getattr(model, "get_base_model", lambda: model)().forward)
        self._cache_name = "cache" if "cache" in accepted.parameters else "past_key_values"
        if self._cache_name not in accepted.parameters:
            raise ValueError(f"{type(model).__name__} takes no key-value cache; use its generate()")
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in accepted.parameters else {}
        self._cache: Any = None
        self._history: list[int] = []  # the tokens in the cache, if it has one sequence

        # Recurrent layers take a whole prompt or one token, and LongRoPE looks at its length.
        config = model.config.get_text_config()
        kinds = set(getattr(config, "layer_types", None) or ())
        # Such a model may keep state in its modules, where its rows cannot be copied or dropped.
        self._keeps_rows = getattr(model, "_is_stateful", False) or hasattr(model, "_setup_cache")
        self._takes_parts = (
            kinds <= {"full_attention", "sliding_attention"}
            and not self._keeps_rows
            and "longrope" not in str(getattr(config, "rope_parameters", ""))
        )

    def start(self, prompts: list[list[int]]) -> Output:
        from transformers import DynamicCache

        known, history, self._history = shared_length(self._history, prompts), self._history, []
        # Not every kind of cache can be cut back, so it serves only if all of it does.
        if not history or known < len(history) or self._records or not self._takes_parts:
            self._cache, known = DynamicCache(config=self._model.config), 0
        keys = [(i * self._keeps_rows, *prompt) for i, prompt in enumerate(prompts)]
        places = {key: i for i, key in enumerate(dict.fromkeys(keys))}
        longest = max(map(len, prompts))
        padded = [[-1] * (longest - len(prompt)) + prompt for _, *prompt in places]
        ids = torch.tensor(padded, device=self._model.device)

        size = max(PREFILL_TOKENS // len(ids), 16) if self._takes_parts else longest
        chosen = []
        for first in range(known, longest, size):
            self._mask = (ids[:, : first + size] >= 0).long()
            logits, experts = self._forward(ids[:, first : first + size].clamp(min=0))
            chosen += [] if experts is None else [experts]

        order = [places[key] for key in keys]
        self._select(order)
        self._sequences = list(range(len(prompts)))
        self._history = list(prompts[0]) if len(prompts) == 1 else []
        if not chosen:
            return Output(logits[order], None)
        rows = torch.cat(chosen, 1)
        return Output(
            logits[order], [rows[i, -len(p) :] for i, p in zip(order, prompts, strict=True)]
        )

    def step(self, sequences: list[int], ids: list[int]) -> Output:
        history, self._history = self._history, []  # in case the step is interrupted
        if not self._keeps_rows:
            self._select([self._sequences.index(sequence) for sequence in sequences])
            self._sequences = list(sequences)
        given = dict(zip(sequences, ids, strict=True))
        live = [row for row, sequence in enumerate(self._sequences) if sequence in given]
        column = [[given.get(sequence, -1)] for sequence in self._sequences]
        tokens = torch.tensor(column, device=self._model.device)
        self._mask = torch.cat([self._mask, (tokens >= 0).long()], 1)
        logits, experts = self._forward(tokens.clamp(min=0))
        self._history = history + ids if history else []
        return Output(logits[live], None if experts is None else list(experts[live]))

    def _select(self, rows: list[int]) -> None:
        if rows != list(range(len(self._mask))):
            self._cache.reorder_cache(torch.tensor(rows, device=self._model.device))
            self._mask = self._mask[rows]

    def _forward(self, ids: Tensor) -> tuple[Tensor, Tensor | None]:
        """The last logits, and the experts [sequences, tokens, layers, k] if they are recorded."""
        positions = (self._mask.cumsum(-1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        options = self._options | {self._cache_name: self._cache, "use_cache": True}
        with recording_routing(self._model if self._records else None) as choices:
            output = self._model(
                input_ids=ids, attention_mask=self._mask, position_ids=positions, **options
            )
        layers = [calls[0].view(*ids.shape, -1) for calls in choices]
        return output.logits[:, -1].float(), torch.stack(layers, 2) if layers else None
