"""Engine: a quantized copy of a policy, to sample from."""

import dataclasses
import functools
import os
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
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
from ..models.engine.options import bind_with_cache, check_cache_options, set_default_cache_format
from ..models.engine.reuse import forget_prefixes
from ..models.generation import Generation, Prompt, generate
from ..models.layers import owner_of, to_moe_order
from ..models.modules import PackedExperts, PackedWeight
from ..models.packing import check_finite, embedding_weight
from ..models.plan import describe_origin
from ..models.recipe import Recipe, RecipeLike
from ..models.special_tokens import inherit_special_tokens
from ..tensor import QuantizedTensor
from .loader import WeightLoader, complete_tensors, copy_of, same_values
from .lora import NamedTensors


class Engine:
    """Samples from a quantized copy of a policy, whose weights are replaced in place.

    The constructor prints which kernels it uses to standard error, and keeps that in `hardware`.
    The engine is thread-safe: `update_weights` and `generate` hold the same lock.

    Args:
        name_or_model: What `microscale.load` takes, or the policy itself, which is not changed.
        recipe: A Recipe, a TOML file of one, or a name.
        device: Defaults to the policy's device, or the CPU if a name is given.
        dtype: The dtype of activations and unquantized weights. Defaults to the policy's.
        activation_format: Overrides the recipe's activation format.
        requantize: Lets the recipe change weights that are quantized in another format.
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
        self.hardware = _describe_hardware(self._device)
        self._policy = weakref.ref(policy) if policy else lambda: None

        if policy is None:
            hub = HubOptions(revision, token, cache_dir)
            opened = open_checkpoint(name_or_model, dtype, hub=hub, recipe=checked)  # type: ignore[arg-type]
            source = self._from_checkpoint(opened, checked, requantize)
        elif any(isinstance(module, PackedWeight) for module in policy.modules()):
            opened = with_new_skeleton(checkpoint_of(policy), dtype)
            source = self._from_checkpoint(opened, checked, requantize)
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
        self._fault: str | None = None
        print(f"microscale rollout: {self.hardware}", file=sys.stderr)

    def _from_checkpoint(self, source: Checkpoint, recipe: Recipe, requantize: bool) -> Checkpoint:
        # A tower that is stored packed stays so, although recipes leave towers alone.
        towers = [name for name, weight in source.packable.items() if weight.in_tower]
        kept = {n: source.tensors[n].format for n in towers if source.tensors[n].is_packed}
        recipe = dataclasses.replace(recipe, overrides={**kept, **recipe.overrides})
        self._loader = WeightLoader(
            with_new_skeleton(source, source.skeleton.dtype).skeleton, recipe
        )
        tensors = {}
        for name, stored in source.tensors.items():
            if stored.is_packed and name not in self._loader.formats:
                raise ValueError(
                    f"{name} is {stored.format} already, but the recipe leaves it out; give it a "
                    "format too, by Recipe's experts, linear, embeddings or overrides"
                )
            # Copy packed weights, since updates overwrite them in place and must spare the source.
            read = functools.partial(lambda read: copy_of(read()), stored.read)
            tensors[name] = dataclasses.replace(stored, read=read) if stored.is_packed else stored
        source = dataclasses.replace(source, tensors=tensors)
        return quantized(source, recipe, self._device, requantize)

    def _from_policy(self, policy: Any, recipe: Recipe, dtype: torch.dtype | None) -> Checkpoint:
        name = policy.config.name_or_path or "the policy"
        skeletons = [skeleton_like(policy, name, dtype or policy.dtype) for _ in "ab"]
        loader = self._loader = WeightLoader(skeletons[0], recipe)
        found: dict[str, AnyTensor] = {}
        for key, values in self._receive(policy.named_parameters(), None):
            first = found.setdefault(loader.first_names[key], values)
            if first is not values and not same_values(first, values):
                raise _untied(key, loader)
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
                raise RuntimeError(
                    f"the engine holds a mixture of weights, since an update {self._fault}; "
                    "call update_weights with all of them"
                )
            return self._model

    def update_weights(self, named_tensors: NamedTensors, *, peft_config: Any = None) -> int:
        """Replaces every weight, and returns the new `version`.

        After an error, the engine refuses to sample until a complete update succeeds.

        Args:
            named_tensors: (name, tensor) pairs, such as `policy.named_parameters()`. Experts may
                be stacked or separate. Tensors may be DTensors, QuantizedTensors, or the output
                of `quantize_weights`.
            peft_config: Says which LoRA adapters among the tensors to merge: the policy (its active
                adapters), a LoraConfig, or {adapter name: LoraConfig}. Defaults to the policy that
                the engine was made from, which also supplies any buffers that the tensors lack.
        """
        with self._lock, torch.inference_mode(False), torch.no_grad():
            self._fault, written = "has not finished", set[str]()
            forget_prefixes(self._model)
            try:
                for name, values in self._receive(named_tensors, peft_config):
                    self._write(name, values, self._loader.first_names[name] in written)
                    written.add(self._loader.first_names[name])
                    del values  # Free this tensor before the next one is made.
            except Exception as error:
                self._fault = f"failed ({error})"
                raise
            self._fault, self._version = None, self._version + 1
            return self._version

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

    def _receive(
        self, named_tensors: NamedTensors, peft_config: Any
    ) -> Iterator[tuple[str, AnyTensor]]:
        policy = self._policy()
        buffers = () if policy is None else policy.named_buffers()
        peft_config = policy if peft_config is None else peft_config
        updates = self._loader.updates(named_tensors, peft_config, buffers=buffers)
        return complete_tensors(self._loader, updates, self._device)

    def _write(self, name: str, values: AnyTensor, is_tied_copy: bool) -> None:
        module, attribute = owner_of(self._model, name)
        held = getattr(module, attribute)
        if is_tied_copy:
            if not same_values(held.tensor if isinstance(held, PackedWeight) else held, values):
                raise _untied(name, self._loader)
        elif isinstance(values, QuantizedTensor):
            held.overwrite(values)
        else:
            if isinstance(module, PackedExperts):
                values = to_moe_order(values, *owner_of(self._loader.skeleton, name))
            held.copy_(values)
            if held.dtype == torch.float16 != values.dtype:  # Casting to float16 may overflow.
                check_finite(f"{name}, as float16,", held)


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


def _untied(name: str, loader: WeightLoader) -> ValueError:
    first = loader.first_names[name]
    tied = [other for other in loader.first_names if loader.first_names[other] == first]
    return ValueError(
        f"the configuration ties {' to '.join(tied)}, but they differ; "
        "set tie_word_embeddings to False to train them apart"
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
