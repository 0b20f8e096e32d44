"""Engine: a quantized copy of a policy, to sample from."""

import dataclasses
import functools
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ..backends import backend_for
from ..backends.gpus import gpu_target
from ..checkpoints import check_options, checkpoint_of, load_weights, open_checkpoint
from ..checkpoints.checkpoint import AnyTensor, Checkpoint, LazyTensor, Record, format_name
from ..checkpoints.hub import HubOptions
from ..checkpoints.skeleton import skeleton_like
from ..checkpoints.transforms import quantized, with_new_skeleton
from ..formats import get_format
from ..models.engine.options import bind_with_cache, check_cache_options, set_default_cache_format
from ..models.engine.reuse import forget_prefixes
from ..models.generation import Generation, Prompt, generate
from ..models.host_experts import host_experts
from ..models.layers import find_layers
from ..models.modules import PackedWeight
from ..models.packing import embedding_weight
from ..models.plan import describe_origin
from ..models.recipe import Recipe, RecipeLike
from ..models.special_tokens import inherit_special_tokens
from ..ops.codec import dequantize
from ..tensor import QuantizedTensor
from .loader import Received, WeightLoader, complete_tensors, copy_of, same_values
from .lora import NamedTensors, base_name, unwrapped
from .unmerged import (
    Adapted,
    Pairs,
    adapter_configs,
    frozen_packed_weights,
    is_of_adapter,
    peek,
    peek_over_packed,
    trained_base_weights,
    without_adapters,
    without_packed,
)
from .weights import Weights, other_recipe, untied

_MIXTURE = "the engine holds a mixture of weights, since an update"


class Engine:
    """Samples from a quantized copy of a policy, whose weights are replaced in place.

    The constructor prints which kernels it uses to standard error, and keeps that in `hardware`.
    The engine is thread-safe: `update_weights` and `generate` hold the same lock.

    Args:
        name_or_model: What `microscale.load` takes, or the policy itself, which is not changed.
            If it is LoRA over packed weights, the engine shares those and keeps LoRA unmerged.
        recipe: A Recipe, a TOML file of one, or a name.
        device: Defaults to the policy's device, or the CPU if a name is given.
        dtype: The dtype of activations and unquantized weights. Defaults to the policy's.
        activation_format: Overrides the recipe's activation format.
        requantize: Lets the recipe change weights that are quantized in another format.
        dither: Adds `rollout.dither`'s kind of noise to float32 weights as updates quantize them.
        kv_cache_format, kv_cache_bytes: The KV cache's format and budget, as in `generate`.
        revision, token, cache_dir: For the Hub, as in `load`.
    """

    @torch.inference_mode(False)  # Inference tensors could not be updated outside that mode.
    def __init__(
        self,
        name_or_model: str | os.PathLike[str] | nn.Module,
        recipe: RecipeLike = "mxfp8",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation_format: str | None = None,
        requantize: bool = False,
        dither: bool = False,
        kv_cache_format: str | None = None,
        kv_cache_bytes: int | None = None,
        revision: str | None = None,
        token: str | bool | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        policy = _find_model(name_or_model)
        if device is None:
            device = embedding_weight(policy).device if policy else "cpu"
        checked = check_options(recipe, activation_format, device, dtype)
        check_cache_options(kv_cache_format, kv_cache_bytes)
        if checked is None:
            raise TypeError("recipe is None, but an Engine needs one, such as 'mxfp8'")
        self._device = torch.empty(0, device=device).device
        if policy and self._device.type != "cpu" and host_experts(policy):
            raise ValueError(
                f"an Engine would put the policy's experts on {self._device}, although they were "
                "loaded with experts_device='cpu'; use microscale.generate, or pass device='cpu'"
            )
        self.hardware = _describe_hardware(self._device)
        self._policy = weakref.ref(policy) if policy else lambda: None

        self._dither, self._has_merged = dither, False
        self._was_replaced = False  # Whether the weights are from an update of all of them.

        shared = frozen_packed_weights(policy)
        if policy is None:
            hub = HubOptions(revision, token, cache_dir)
            opened = open_checkpoint(name_or_model, dtype, hub=hub, recipe=checked)  # type: ignore[arg-type]
            source = self._from_checkpoint(opened, checked, requantize, {})
        elif any(isinstance(module, PackedWeight) for module in policy.modules()):
            base = without_adapters(policy) if shared else policy
            opened = with_new_skeleton(checkpoint_of(base), dtype)
            source = self._from_checkpoint(opened, checked, requantize, shared)
        else:
            source = self._from_policy(policy, checked, dtype)
        self._model = load_weights(source, None, self._device).requires_grad_(False)
        if policy:
            inherit_special_tokens(self._model, policy)
        set_default_cache_format(self._model, kv_cache_format)
        if kv_cache_bytes is not None:
            bind_with_cache(self._model, None, kv_cache_bytes)  # Refuse it now, if at all.
        self._kv_cache_bytes = kv_cache_bytes
        self._version, self._lock = 0, threading.RLock()
        self._weights = Weights(self._model, self._loader, self._device)
        self._adapted: Adapted | None = None
        self._fault: str | None = None  # Why the engine cannot sample.
        self._owed: set[str] = set()  # The weights that were freed, or left by a failed update.
        if shared:
            self.update_weights(policy.named_parameters())
            self._version = 0
        print(f"microscale rollout: {self.hardware}", file=sys.stderr)

    def _from_checkpoint(
        self,
        source: Checkpoint,
        recipe: Recipe,
        requantize: bool,
        shared: Mapping[str, QuantizedTensor],
    ) -> Checkpoint:
        # A tower that is stored packed stays so, although recipes leave towers alone.
        towers = [name for name, weight in source.packable.items() if weight.in_tower]
        kept = {n: source.tensors[n].format for n in towers if source.tensors[n].is_packed}
        recipe = dataclasses.replace(recipe, overrides={**kept, **recipe.overrides})
        skeleton = with_new_skeleton(source, source.skeleton.dtype).skeleton
        self._loader = WeightLoader(skeleton, recipe, self._dither)
        tensors, routers = {}, {weight.names[0] for weight in find_layers(skeleton).routers}
        for name, stored in source.tensors.items():
            if name in shared and self._loader.formats.get(name) != get_format(stored.format):
                raise other_recipe(name, shared[name])
            if stored.is_packed and name in routers:
                message = "routers that are stored packed become floats, as the policy has them"
                warnings.warn(message, stacklevel=1)
                stored = stored.mapped(dequantize, "float32")
            if stored.is_packed and name not in self._loader.formats:
                raise ValueError(
                    f"{name} is {stored.format} already, but the recipe leaves it out; give it a "
                    "format too, by Recipe's experts, linear, embeddings or overrides"
                )
            if stored.is_packed:
                read = functools.partial(_read_packed, stored, shared.get(name))
                stored = dataclasses.replace(stored, read=read)
            tensors[name] = stored
        source = dataclasses.replace(source, tensors=tensors)
        return quantized(source, recipe, self._device, requantize)

    def _from_policy(self, policy: Any, recipe: Recipe, dtype: torch.dtype | None) -> Checkpoint:
        name = policy.config.name_or_path or "the policy"
        skeletons = [skeleton_like(policy, name, dtype or policy.dtype) for _ in "ab"]
        loader = self._loader = WeightLoader(skeletons[0], recipe, self._dither)
        found: dict[str, AnyTensor] = {}
        for key, values in self._merged(unwrapped(policy.named_parameters()), policy):
            first = found.setdefault(loader.first_names[key], values)
            if first is not values and not same_values(first, values):
                raise untied(key, loader)
        tensors = {}
        for key, values in found.items():
            read = functools.partial(found.pop, key)  # Popping frees each tensor once it is loaded.
            tensors[key] = LazyTensor(tuple(values.shape), format_name(values), values.nbytes, read)
        record = Record(describe_origin(recipe, loader.plan), recipe.activation_format)
        return Checkpoint(name, skeletons[1], tensors, record)

    @property
    def version(self) -> int:
        """The number of updates that have completed."""
        return self._version

    @property
    def model(self) -> Any:
        """The quantized transformers model. `update_weights` changes it in place."""
        with self._lock:
            if self._fault is not None:
                raise RuntimeError(f"{self._fault}; call update_weights with all of them")
            return self._model if self._adapted is None else self._adapted.model

    def update_weights(self, named_tensors: NamedTensors, *, peft_config: Any = None) -> int:
        """Replaces every weight, or only LoRA adapters, and returns the new `version`.

        Adapters that come with float weights are merged into them. They stay unmerged if they
        come alone, or if the policy's weights are packed. After an error, the engine refuses to
        sample until a complete update succeeds.

        Args:
            named_tensors: (name, tensor) pairs, such as `policy.named_parameters()`. Experts may
                be stacked or separate. Tensors may be DTensors, QuantizedTensors, or the output
                of `quantize_weights`.
            peft_config: Says which LoRA adapters among the tensors count: the policy (its active
                adapters), a LoraConfig, or {adapter name: LoraConfig}. Defaults to the policy that
                the engine was made from, which also supplies any buffers that the tensors lack.
        """
        with self._lock, torch.inference_mode(False), torch.no_grad():
            self.release(weights=False)
            self._fault = f"{_MIXTURE} has not finished"
            peft_config = self._policy() if peft_config is None else peft_config
            policy = peft_config if isinstance(peft_config, nn.Module) else self._policy()
            try:
                pairs = unwrapped(named_tensors)
                if shared := frozen_packed_weights(policy):
                    replaces = functools.partial(self._replaces, shared)
                    pairs, are_adapters = peek_over_packed(pairs, policy, replaces)
                else:
                    pairs, are_adapters = peek(pairs, peft_config)
                if are_adapters:
                    self._update_adapters(pairs, peft_config, policy, shared)
                else:
                    self._adapted, self._has_merged, self._was_replaced = None, False, True
                    self._owed |= self._weights.replaceable
                    self._write(self._merged(pairs, peft_config))
            except Exception as error:
                self._fault = f"{_MIXTURE} failed ({error})"
                raise
            self._owed.clear()
            self._fault, self._version = None, self._version + 1
            return self._version

    def release(self, weights: bool = True) -> None:
        """Frees the KV cache that is kept between calls, and by default the weights too.

        Without its weights, the engine refuses to sample until `update_weights` brings them all.
        """
        with self._lock, torch.inference_mode(False):
            forget_prefixes(self._model)
            if self._adapted is not None:
                forget_prefixes(self._adapted.model)
            if weights:
                self._fault, self._adapted = "the engine has released its weights", None
                self._owed |= self._weights.replaceable
                self._weights.free()

    def generate(
        self,
        prompt_ids: Sequence[Prompt] | torch.Tensor,
        max_new_tokens: int = 32,
        temperature: float = 0.0,
        stop_token_ids: Sequence[int] | None = None,
        *,
        attention_mask: Sequence[Sequence[int]] | torch.Tensor | None = None,
        seed: int | None = None,
        top_k: int | None = None,
        top_p: float = 1.0,
        routed_experts: bool = True,
        **options: Any,
    ) -> Generation:
        """Runs `microscale.generate`, which takes the `options`, on the current weights."""
        with self._lock:
            return generate(
                self.model,
                prompt_ids,
                max_new_tokens,
                temperature,
                stop_token_ids,
                attention_mask=attention_mask,
                seed=seed,
                top_k=top_k,
                top_p=top_p,
                routed_experts=routed_experts,
                kv_cache_bytes=self._kv_cache_bytes,
                **options,
            )

    def __repr__(self) -> str:
        return f"Engine({type(self._model).__name__}, version {self._version}, {self.hardware})"

    def _merged(self, pairs: Pairs, peft_config: Any) -> Pairs:
        """Yields every entry of the model, quantized after any adapters are merged into it."""

        def noted() -> Pairs:
            for name, values in pairs:
                self._has_merged |= is_of_adapter(name)
                yield name, values

        updates = self._loader.updates(noted(), peft_config, buffers=self._policy_buffers())
        return complete_tensors(self._loader, updates, self._device)

    def _update_adapters(
        self, pairs: Pairs, peft_config: Any, policy: Any, shared: Mapping[str, QuantizedTensor]
    ) -> None:
        if self._has_merged:
            raise ValueError(
                "the engine's weights have adapters merged into them, so these would count twice; "
                "send every weight, or make the engine from the model without adapters"
            )
        if self._owed and not shared:
            raise ValueError(f"the weights are adapters alone, but lack {min(self._owed)}")
        if shared and self._was_replaced:  # The floats must be the same model's as the rest.
            self._owed |= self._weights.replaceable
        for name, packed in shared.items():
            self._weights.share(name, packed)
            self._owed.discard(self._loader.first_names[name])
        configs = adapter_configs(peft_config)
        if self._adapted is None or self._adapted.configs != configs:
            self._adapted = Adapted(self._model, configs)
        received, owed = Received(), set(self._owed)
        pairs = without_packed(self._adapted.take(pairs, self._policy_buffers()), shared)
        others = self._loader.located(self._weights.in_own_order(pairs, shared), received)
        written = self._write(complete_tensors(self._loader, others, self._device, received))
        received.check_nothing_waits()
        if replaced := written & shared.keys():
            raise ValueError(
                f"the weights hold {min(replaced)}, which the policy keeps packed beneath its "
                "adapters; pass the policy that they are from as peft_config"
            )
        # A weight that is trained beside the adapters would otherwise go stale unnoticed.
        needed = received.seen.keys() | trained_base_weights(policy) | self._adapted.trained
        owed |= {self._loader.first_names.get(name, name) for name in needed}
        if missing := owed - written:
            raise ValueError(f"the weights lack {min(missing)}")
        for key, values in self._policy_buffers():
            if (name := base_name(key)) in self._loader.params and name not in written:
                self._weights.write(name, values, False)
        self._was_replaced &= not shared

    def _replaces(self, shared: Mapping[str, QuantizedTensor], key: str) -> bool:
        return self._loader.entry_of(base_name(key)) in shared

    def _policy_buffers(self) -> Pairs:
        policy = self._policy()
        return unwrapped(() if policy is None else policy.named_buffers())

    def _write(self, entries: Pairs) -> set[str]:
        """Returns the names that were written. Each is owed until the update has succeeded."""
        written: set[str] = set()
        for name, values in entries:
            first = self._loader.first_names[name]
            self._owed.add(first)
            self._weights.write(name, values, first in written)
            written.add(first)
            del values  # Free this tensor before the next one is made.
        return written


def _read_packed(stored: LazyTensor, shared: QuantizedTensor | None) -> AnyTensor:
    """Copies a weight that is not shared, since updates overwrite it and must spare the source."""
    return copy_of(stored.read()) if shared is None else shared


def _find_model(name_or_model: Any) -> Any:
    """Returns the transformers model inside a trainer's wrappers, or None for a name or path."""
    from transformers import PreTrainedModel

    if isinstance(name_or_model, str | os.PathLike):
        return None
    for module in name_or_model.modules() if isinstance(name_or_model, nn.Module) else ():
        if isinstance(module, PreTrainedModel):
            return module
    raise TypeError(
        f"name_or_model is a {type(name_or_model).__name__}, but must be a name, a path or a "
        "transformers causal language model"
    )


def _describe_hardware(device: torch.device) -> str:
    """Says whether the device has MX instructions, and whether our kernels use them."""
    if device.type == "meta":
        raise ValueError("device is 'meta', which holds no weights; try 'cpu'")
    kernels, hardware, are_used = backend_for(device).describe(device), None, False
    if device.type == "cuda":
        gpu = gpu_target(device)
        hardware = "Blackwell" if gpu.capability >= 100 else {"gfx950": "CDNA 4"}.get(gpu.name)
        are_used = gpu.has_block_scales
    elif device.type == "npu" and "950" in torch.get_device_module(device).get_device_name(device):
        hardware = "Ascend 950"
    if hardware is None:
        return f"{device} has no MX instructions, and runs software kernels: {kernels}"
    if are_used and kernels.startswith("triton"):
        return f"{device} has MX instructions ({hardware}), for MX activations: {kernels}"
    return f"{device} has MX instructions ({hardware}), but runs software kernels: {kernels}"
