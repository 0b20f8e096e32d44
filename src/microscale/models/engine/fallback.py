"""Decoding through the model's own forward pass, for models that do not bind to a Program."""

import inspect
import itertools
import math
import sys
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ...transformers_private import is_stateful, makes_own_cache
from ..packing import embedding_weight
from ..routed_experts import recording_routing
from .eval_mode import eval_mode
from .options import default_budget
from .requests import MAX_SEQUENCES, STEP_TOKENS, Admission, Output, Sequence
from .rope import static_rope_length
from .sdpa import without_cudnn

_MAX_COHORTS = 4  # Each costs a forward pass in every step.
_MAX_PADDING = 1024  # Prompts share a cohort if they differ by at most this, or by half.


def stack_routing(layers: list[Tensor]) -> np.ndarray | None:
    """Stacks each layer's expert ids [..., k] as int16 [..., layers, k]."""
    if not layers:
        return None
    # A layer that chooses fewer experts than another gets -1, which `moe` skips.
    top_k = max(layer.shape[-1] for layer in layers)
    layers = [
        x if x.shape[-1] == top_k else pad(x, (0, top_k - x.shape[-1]), value=-1) for x in layers
    ]
    return torch.stack(layers, -2).to("cpu", torch.int16).numpy()


@dataclass(eq=False)
class _Cohort:
    """Sequences that were admitted together, and share one left-padded cache."""

    rows: dict[Sequence, int] = field(default_factory=dict)  # The live ones' rows in the cache.
    shortest: float = math.inf
    longest: int = 0
    new_tokens: int = 0  # The most that any of them may add.
    cache: Any = None
    mask: Any = None  # [rows, tokens in the cache], or None before the first pass.
    prompts: Any = None  # During prefill, the distinct prompts, padded with -1.
    chunk: int = 0


class TransformersRunner:
    """A Runner over the model's forward pass and transformers' KV cache.

    That cache cannot take in a new row, so requests that arrive later form another cohort.
    """

    step_tokens = sys.maxsize  # A cohort is admitted whole, and chunks its own prefill.

    def __init__(self, model: Any, view: Any = None, share: float = 1) -> None:
        self._model, self._device = model if view is None else view, embedding_weight(model).device
        if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
            raise ValueError("this adapter adds virtual tokens; use the model's own generate()")
        self._modules = list(model.modules())
        inner = getattr(model, "get_base_model", lambda: model)()
        accepted = _forward_arguments(inner)
        # The KV cache argument has either of two names in the transformers releases we support.
        self._cache_name = "cache" if "cache" in accepted else "past_key_values"
        if self._cache_name not in accepted:
            raise ValueError(f"{type(model).__name__} takes no key-value cache; use its generate()")
        self._can_skip_logits = "logits_to_keep" in accepted
        self._makes_cache = makes_own_cache(inner)

        config = model.config.get_text_config()
        self._shares_kv = bool(getattr(config, "num_kv_shared_layers", None))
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
        self._most_tokens = int(share * default_budget(self._device)) // _token_bytes(config)
        self.recover()

    def recover(self) -> None:
        self._cohorts: list[_Cohort] = []
        self._kept: tuple[list[int], Any] = [], None  # The last lone sequence's tokens and cache.

    def add(self, sequence: Sequence) -> None:
        pass

    def admit(self, sequence: Sequence) -> Admission:
        length, new = len(sequence.tokens), sequence.longest - len(sequence.tokens)
        started = [cohort for cohort in self._cohorts if cohort.mask is not None]
        # Refilling single places would end in many small cohorts.
        if len(started) >= _MAX_COHORTS or sum(len(c.rows) for c in started) > MAX_SEQUENCES // 2:
            return Admission.FULL
        ends = [cohort.longest + cohort.new_tokens for cohort in self._cohorts]
        if ends and not self._can_batch(max(length + new, *ends)):
            return Admission.FULL
        cohort = next((c for c in self._cohorts if self._suits(c, length, new)), _Cohort())
        if sequence.unscored:  # It runs alone, since the model would give every row's logits.
            if len(self._cohorts) >= _MAX_COHORTS:
                return Admission.FULL
            cohort = _Cohort()
        longest, new = max(cohort.longest, length), max(cohort.new_tokens, new)
        others = [other for other in self._cohorts if other is not cohort]
        # Most answers stop early, so only the start of a long one counts.
        tokens = sum(len(c.rows) * (c.longest + min(c.new_tokens, STEP_TOKENS)) for c in others)
        tokens += (len(cohort.rows) + 1) * (longest + min(new, STEP_TOKENS))
        if (self._cohorts and tokens > self._most_tokens) or (others and self._is_stateful):
            return Admission.FULL
        self._cohorts += [] if cohort.rows else [cohort]
        cohort.rows[sequence], cohort.shortest = 0, min(cohort.shortest, length)
        cohort.longest, cohort.new_tokens = longest, new
        sequence.done, sequence.experts = 0, []
        return Admission.ADMITTED

    def _can_batch(self, longest: int) -> bool:
        # MiniMax's own cache cannot drop rows, and masks padding wrongly after a linear layer.
        # transformers scales RoPE for a batch's longest sequence, which would change the others.
        return not self._makes_cache and longest <= self._batched_length

    def _suits(self, cohort: _Cohort, length: int, new: int) -> bool:
        longest = max(cohort.longest, length)
        padding = longest - min(cohort.shortest, length)
        return (
            cohort.mask is None
            and not next(iter(cohort.rows)).unscored
            and self._can_batch(longest + max(cohort.new_tokens, new))
            and (self._is_stateful or padding <= max(_MAX_PADDING, longest // 2))
        )

    def reserve(self, sequence: Sequence, rows: int) -> int:
        return rows

    def release(self, sequence: Sequence, is_reusable: bool) -> None:
        for cohort in self._cohorts:
            if cohort.rows.pop(sequence, None) is not None and not cohort.rows:
                self._cohorts.remove(cohort)
                is_plain = cohort.mask is not None and cohort.mask.shape == (1, sequence.done)
                if is_reusable and is_plain:
                    self._kept = sequence.tokens[: sequence.done], cohort.cache
                return

    def run(self, batch: list[tuple[Sequence, int]]) -> Output:
        parts, ready, scored, first = [], [], [], 0
        for cohort in self._cohorts:
            lone = next(iter(cohort.rows))
            is_switch = self._prefills_again and lone.done == self._static_rope_length
            if cohort.mask is None or is_switch:
                self._start(cohort)
            logits = self._decode(cohort) if cohort.prompts is None else self._prefill(cohort)
            if lone.unscored and (rows := cohort.mask.shape[1] - lone.unscored[0]) > 0:
                scored.append((lone, logits[0, -rows:][: len(lone.unscored)]))
            logits = logits[:, -1]
            if cohort.prompts is None:
                for sequence, row in cohort.rows.items():
                    sequence.done = len(sequence.tokens)
                    ready.append((sequence, first + row))
            parts.append(logits)
            first += len(logits)
        return Output(torch.cat(parts) if len(parts) > 1 else parts[0], ready, tuple(scored))

    def _start(self, cohort: _Cohort) -> None:
        from transformers import DynamicCache

        unique: dict[tuple[int, ...], int] = {}
        for index, sequence in enumerate(cohort.rows):
            key = (index * self._is_stateful, *sequence.tokens)
            cohort.rows[sequence] = unique.setdefault(key, len(unique))
            sequence.done, sequence.experts = 0, []
        longest = max(map(len, unique)) - 1
        padded = [[-1] * (longest - len(prompt)) + prompt for _, *prompt in unique]
        is_chunked = self._can_chunk_prefill and longest < self._static_rope_length
        cohort.chunk = max(STEP_TOKENS // len(padded), 16) if is_chunked else longest
        if longest >= self._static_rope_length:
            self._reset_rope()
        (history, cohort.cache), self._kept = self._kept, ([], None)
        # Some caches cannot be truncated, so one is reused only if the prompt extends all of it.
        extends = len(padded) == 1 and history and padded[0][:-1][: len(history)] == history
        lone = next(iter(cohort.rows))
        if not extends or not is_chunked or _records(cohort) or lone.unscored:
            cache = None if self._makes_cache else DynamicCache(config=self._model.config)
            history, cohort.cache = [], cache
        lone.reused, cohort.prompts = len(history), self._tensor(padded)
        cohort.mask = torch.ones_like(cohort.prompts[:, : len(history)])

    def _prefill(self, cohort: _Cohort) -> Tensor:
        first = cohort.mask.shape[1]
        logits = self._forward(cohort, cohort.prompts[:, first : first + cohort.chunk])
        if cohort.mask.shape == cohort.prompts.shape:
            cohort.prompts = None
        return logits

    def _decode(self, cohort: _Cohort) -> Tensor:
        rows = list(cohort.rows.values())
        # This drops the rows of finished sequences, and copies those of equal prompts.
        if not self._is_stateful and rows != list(range(len(cohort.mask))):
            cohort.cache.reorder_cache(self._tensor(rows))
            cohort.mask = cohort.mask[rows]
            cohort.rows = {sequence: row for row, sequence in enumerate(cohort.rows)}
        column = [[-1]] * len(cohort.mask)
        for sequence, row in cohort.rows.items():
            column[row] = sequence.tokens[-1:]
        return self._forward(cohort, self._tensor(column))

    def _tensor(self, values: list[Any]) -> Tensor:
        return torch.tensor(values, device=self._device)

    def _reset_rope(self) -> None:
        """Runs one token, since dynamic NTK keeps its scaled RoPE until it sees a short input."""
        with eval_mode(self._modules):
            self._model(input_ids=self._tensor([[0]]))

    def _forward(self, cohort: _Cohort, ids: Tensor) -> Tensor:
        """Returns logits [rows, last tokens, vocabulary] for ids in which -1 is padding."""
        cohort.mask, records = torch.cat([cohort.mask, (ids >= 0).long()], 1), _records(cohort)
        positions = (cohort.mask.cumsum(-1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        # Gemma 4's last layers would skip all tokens but the kept ones.
        unscored = next(iter(cohort.rows)).unscored
        kept = max(cohort.mask.shape[1] - unscored[0], 1) if unscored else 1
        can_skip = self._can_skip_logits and not (records and self._shares_kv)
        options: dict[str, Any] = {"logits_to_keep": kept} if can_skip else {}
        options = options | {self._cache_name: cohort.cache, "use_cache": True}
        # Mamba multiplies its inputs by the mask, which would broadcast over the earlier tokens.
        mask = cohort.mask[:, -ids.shape[1] :] if self._is_recurrent else cohort.mask
        recorded = self._model if records else None
        with (
            eval_mode(self._modules),
            without_cudnn(self._device),
            recording_routing(recorded) as choices,
        ):
            output = self._model(
                input_ids=ids.clamp(min=0), attention_mask=mask, position_ids=positions, **options
            )
        if cohort.cache is None:
            cohort.cache = getattr(output, self._cache_name)
        # A looped model runs its layers again, and each pass counts as more layers.
        passes = itertools.chain(*itertools.zip_longest(*choices))
        experts = stack_routing([x.view(*ids.shape, -1) for x in passes if x is not None])
        if experts is not None:
            is_decoding = cohort.prompts is None  # Then no live row is padding.
            is_token = np.ones(ids.shape, bool) if is_decoding else (ids >= 0).cpu().numpy()
            for sequence, row in cohort.rows.items():
                if sequence.request.records_experts:
                    sequence.experts.append(experts[row, is_token[row]])
        return output.logits[:, -kept:].float()


def _records(cohort: _Cohort) -> bool:
    return any(sequence.request.records_experts for sequence in cohort.rows)


def _token_bytes(config: Any) -> int:
    """Estimates the cache of one token, as if every layer had full attention in float32."""

    def size(*names: str) -> int:
        values = (vars(config).get(config.attribute_map.get(name, name)) for name in names)
        return next((value for value in values if isinstance(value, int) and value > 0), 1)

    width = size("hidden_size") * size("num_key_value_heads", "num_attention_heads")
    return max(8 * size("num_hidden_layers") * width // size("num_attention_heads"), 1)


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
