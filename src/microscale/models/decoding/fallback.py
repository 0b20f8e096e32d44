"""Decoding through the model's own forward pass, for models that the fast decoder cannot run."""

import contextlib
import inspect
import itertools
import math
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ...transformers_private import is_stateful, makes_own_cache
from ..packing import embedding_weight
from ..routed_experts import recording_routing
from .rope import static_rope_length
from .runner import PREFILL_TOKENS, Output, cached_prefix_length

_lock = threading.Lock()
_holders: Counter[nn.Module] = Counter()  # how many threads hold each module in eval mode


@contextlib.contextmanager
def eval_mode(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Puts the modules of a model that threads may share in eval mode, for one forward pass.

    Train mode turns dropout on, and makes gradient checkpointing drop the KV cache. The last thread
    to leave restores each module's mode.
    """
    held = []
    try:
        with _lock:
            for module in modules:
                if module.training or module in _holders:
                    held.append(module)
                    _holders[module] += 1
                    module.training = False
        yield
    finally:
        with _lock:
            for module in held:
                _holders[module] -= 1
                if _holders[module] <= 0:
                    del _holders[module]
                    module.training = True


class TransformersRunner:
    """A Runner over the model's forward pass and transformers' KV cache, with left padding."""

    def __init__(self, model: Any, records_experts: bool) -> None:
        self._model, self._records = model, records_experts
        if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
            raise ValueError("this adapter adds virtual tokens; use the model's own generate()")
        self._modules = list(model.modules())
        inner = getattr(model, "get_base_model", lambda: model)()
        accepted = _forward_arguments(inner)
        # The KV cache argument has either of two names in the transformers releases we support.
        self._cache_name = "cache" if "cache" in accepted else "past_key_values"
        if self._cache_name not in accepted:
            raise ValueError(f"{type(model).__name__} takes no key-value cache; use its generate()")
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}
        self._makes_cache = makes_own_cache(inner)
        self._cache: Any = None
        self._history: list[int] = []  # the tokens in the KV cache, if it holds one sequence

        config = model.config.get_text_config()
        if records_experts and getattr(config, "num_kv_shared_layers", None):
            self._options = {}  # Gemma 4's last layers would skip all tokens but the kept ones.
        self._static_rope_length = static_rope_length(config)
        self._batched_length = min(self._static_rope_length, _paddable_length(config))
        # These models rebuild their KV cache when LongRoPE changes to its long frequencies.
        self._prefills_again = config.model_type in ("phi3", "phimoe", "phi4_multimodal")
        kinds = set(getattr(config, "layer_types", None) or ())
        self._is_recurrent = kinds == {"linear_attention"}
        # Some models keep state in their modules, where rows cannot be copied or dropped.
        self._is_stateful = is_stateful(model)
        # Recurrent layers take a whole prompt or one token, so their prefill cannot be chunked.
        self._can_chunk_prefill = kinds <= {"full_attention", "sliding_attention"} and not (
            self._is_stateful or self._makes_cache
        )

    def can_batch(self, longest: float) -> bool:
        # MiniMax's own cache cannot drop rows, and masks padding wrongly after a linear layer.
        # transformers scales RoPE for a batch's longest sequence, which would change the others.
        return not self._makes_cache and longest <= self._batched_length

    def prefill(self, prompts: list[list[int]]) -> Output:
        from transformers import DynamicCache

        history, self._history = self._history, []
        cached = cached_prefix_length(history, prompts)
        longest = max(map(len, prompts))
        chunks_prefill = self._can_chunk_prefill and longest < self._static_rope_length
        if longest >= self._static_rope_length:
            self._reset_rope()
        # Some caches cannot be truncated, so one is reused only if the prompt extends all of it.
        if not history or cached < len(history) or self._records or not chunks_prefill:
            self._cache = None if self._makes_cache else DynamicCache(config=self._model.config)
            cached = 0
        keys = [(i * self._is_stateful, *prompt) for i, prompt in enumerate(prompts)]
        unique = {key: i for i, key in enumerate(dict.fromkeys(keys))}
        padded = [[-1] * (longest - len(prompt)) + prompt for _, *prompt in unique]
        ids = self._tensor(padded)

        size = max(PREFILL_TOKENS // len(ids), 16) if chunks_prefill else longest
        expert_ids = []
        for first in range(cached, longest, size):
            self._mask = (ids[:, : first + size] >= 0).long()
            logits, experts = self._forward(ids[:, first : first + size].clamp(min=0))
            expert_ids += [] if experts is None else [experts]

        order = [unique[key] for key in keys]
        self._select(order)
        self._sequences = list(range(len(prompts)))
        self._history = list(prompts[0]) if len(prompts) == 1 else []
        if not expert_ids:
            return Output(logits[order], None)
        rows = torch.cat(expert_ids, 1)
        return Output(
            logits[order], [rows[i, -len(p) :] for i, p in zip(order, prompts, strict=True)]
        )

    def decode(self, sequences: list[int], ids: list[int]) -> Output:
        history, self._history = self._history, []  # An interrupted step must not be reused.
        if self._prefills_again and len(history) == self._static_rope_length:
            logits, rows = self.prefill([history + ids])
            self._sequences = list(sequences)
            return Output(logits, rows and [rows[0][-1:]])
        if not self._is_stateful:
            self._select([self._sequences.index(sequence) for sequence in sequences])
            self._sequences = list(sequences)
        given = dict(zip(sequences, ids, strict=True))
        live = [row for row, sequence in enumerate(self._sequences) if sequence in given]
        column = [[given.get(sequence, -1)] for sequence in self._sequences]
        tokens = self._tensor(column)
        self._mask = torch.cat([self._mask, (tokens >= 0).long()], 1)
        logits, experts = self._forward(tokens.clamp(min=0))
        self._history = history + ids if history else []
        return Output(logits[live], None if experts is None else list(experts[live]))

    def _tensor(self, values: list[Any]) -> Tensor:
        return torch.tensor(values, device=embedding_weight(self._model).device)

    def _reset_rope(self) -> None:
        """Runs one token, since dynamic NTK keeps its scaled RoPE until it sees a short input."""
        with eval_mode(self._modules):
            self._model(input_ids=self._tensor([[0]]))

    def _select(self, rows: list[int]) -> None:
        if rows != list(range(len(self._mask))):
            self._cache.reorder_cache(self._tensor(rows))
            self._mask = self._mask[rows]

    def _forward(self, ids: Tensor) -> tuple[Tensor, Tensor | None]:
        """Returns the last logits, and any recorded experts [sequences, tokens, layers, k]."""
        positions = (self._mask.cumsum(-1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        options = self._options | {self._cache_name: self._cache, "use_cache": True}
        # Mamba multiplies its inputs by the mask, which would broadcast over the earlier tokens.
        mask = self._mask[:, -ids.shape[1] :] if self._is_recurrent else self._mask
        recorded = self._model if self._records else None
        with eval_mode(self._modules), recording_routing(recorded) as choices:
            output = self._model(
                input_ids=ids, attention_mask=mask, position_ids=positions, **options
            )
        if self._cache is None:
            self._cache = getattr(output, self._cache_name)
        # A looped model runs its layers again, and each pass counts as more layers.
        passes = itertools.chain(*itertools.zip_longest(*choices))
        layers = [chosen.view(*ids.shape, -1) for chosen in passes if chosen is not None]
        # A layer that chooses fewer experts than another gets -1, which `moe` skips.
        top_k = max((layer.shape[-1] for layer in layers), default=0)
        layers = [pad(layer, (0, top_k - layer.shape[-1]), value=-1) for layer in layers]
        return output.logits[:, -1].float(), torch.stack(layers, 2) if layers else None


def _paddable_length(config: Any) -> float:
    """The length beyond which left padding changes a model's output.

    Some models count KV slots rather than positions: MiniMax-M3 to choose the blocks that it
    attends to, and Llama 4 and Inkling to scale their queries.
    """
    blocks = getattr(config, "index_topk_blocks", 0) * getattr(config, "index_block_size", 0)
    floors = [getattr(config, name, None) for name in ("floor_scale", "log_scaling_n_floor")]
    return min(length or math.inf for length in (blocks, *floors))


def _forward_arguments(model: Any) -> set[str]:
    """Lists the arguments of `forward`, or the inner model's if a patch hides them in **kwargs."""
    inner = getattr(model, "base_model", model)
    for forward in (model.forward, type(model).forward, type(inner).forward):
        names = set(inspect.signature(forward).parameters)
        if names & {"cache", "past_key_values"}:
            break
    return names
