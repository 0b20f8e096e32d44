"""Predicts which other engines can read a checkpoint, and stops those that would misread it.

A warning at save time does not reach whoever downloads the folder. So config.json gets a guard: a
setting that only one engine reads, with an invalid value. That engine then fails with an error that
quotes the value, which is our explanation.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..formats import get_format
from ..models.fusion import fused_with, shares_format_with
from ..models.layers import find_gate, owner_of
from ..models.towers import tower_names, whole_skeleton
from .checkpoint import Checkpoint
from .folders.conversions import Reverter
from .folders.naming import KeyMap
from .gguf.architectures import ARCHITECTURES
from .gguf.blocks import FORK_TYPES, TensorType

VLLM_VERSION = "0.36"
# SGLang's MXFP4 experts register `w13_weight` and `w2_weight`, and most of its loaders silently
# skip `weight_packed`. Only its GraniteMoE block registers the packed names. The loaders of the
# DeepSeek, GLM and Qwen3.5 models below accept both names.
SGLANG_PACKED_EXPERTS = ("granitemoe", "granitemoeshared", "granitemoe_swa", "granitemoehybrid")
_SGLANG_TAKES_PACKED_KEYS = (
    *SGLANG_PACKED_EXPERTS,
    *("deepseek_v2", "deepseek_v3", "deepseek_v32", "deepseek_v4", "glm_moe_dsa"),
    "qwen3_5_moe_text",
)
_TRANSFORMERS_KEY = "transformers_weights"  # This setting normally names a safetensors file.
_SGLANG_KEY = "linear_fp8_config"


class Verdict(NamedTuple):
    reads: bool | None  # Whether the engine reads the checkpoint correctly. None means unknown.
    note: str = ""  # Completes a sentence that starts with the engine's name.
    is_risky: bool = False  # True if some release of the engine silently computes wrong values.


_SGLANG_SHOULD = Verdict(True, "should, by the sources of 1.0.1; it has never been run")
_NO_GPU = "no GPU kernel has been run"


def _formats(source: Checkpoint, kind: str) -> set[str | None]:
    """Returns the formats of one kind of weight, with None for floats."""
    stored = [source.tensors[name] for name, w in source.packable.items() if w.kind == kind]
    return {tensor.format if tensor.is_packed else None for tensor in stored}


def _stock_transformers(
    method: str | None, source: Checkpoint, has_plain_keys: bool, has_fp8_blocks: bool
) -> Verdict:
    if method is None:
        return Verdict(True)
    if method in ("microscale", "mlx"):
        return Verdict(False, "does not know this layout")
    if method == "modelopt":
        note = "does not know this layout, and ignores FP8's scales without an error"
        return Verdict(False, note, is_risky=True)
    if method == "quark":
        return Verdict(None, "needs the amd-quark package")
    if method == "mxfp4":
        return Verdict(True, "expands the weights, unless it has a GPU with MXFP4 kernels")
    if method != "compressed-tensors":
        return Verdict(None, f"has its own loader for {method}, which may need a GPU")
    if _is_renamed(source):
        note = "renames this multimodal model's layers, and then misses their scales"
        return Verdict(False, note)
    if name := _converted_weight(source):
        return Verdict(False, f"cannot convert the keys of {name} in a quantized folder")
    experts, naming = _formats(source, "experts"), KeyMap(source.skeleton)
    reads = Verdict(True, "needs the compressed-tensors package, and expands the weights")
    if any(type(module).__name__ == "Llama4TextExperts" for module in source.skeleton.modules()):
        # It makes linear layers of these experts, so it needs a matrix for each.
        note = "splits Llama 4's experts in this layout, and leaves them random"
        return Verdict(False, note) if None in experts or has_plain_keys else reads
    stacks = [name for name, weight in source.packable.items() if weight.kind == "experts"]
    one_by_one = bool(stacks) and naming.expert_keys(stacks[0], always=False) is not None
    if experts - {None} and not one_by_one:
        return Verdict(False, "leaves this architecture's quantized experts random")
    if has_plain_keys:
        return Verdict(False, "does not know SGLang's keys for MXFP4 experts")
    if "nvfp4" in experts:
        return Verdict(False, "drops the global scale of NVFP4 experts")
    if len(experts) > 1 or (one_by_one and None in experts):
        return Verdict(False, "takes every expert to be quantized, and all in one format")
    if "mxfp8_e4m3" in experts:
        return Verdict(False, "cannot decode MXFP8 experts")
    if has_fp8_blocks and experts & {"fp8_b128", "fp8_g128"}:
        return Verdict(False, "cannot decode experts in FP8 blocks")
    return reads


def _converted_weight(source: Checkpoint) -> str | None:
    """Returns a float weight that transformers joins or splits, and so takes to be quantized."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter

    targets = [
        target
        for rule in get_model_conversion_mapping(whole_skeleton(source.skeleton) or source.skeleton)
        if isinstance(rule, WeightConverter)
        and all(key.endswith(".weight") and "*" not in key for key in rule.source_patterns)
        for target in rule.target_patterns
    ]
    names = filter(Reverter(source.skeleton, source.tensors).reverts, source.tensors)
    return next((name for name in names if any(re.search(t, name) for t in targets)), None)


def _is_renamed(source: Checkpoint) -> bool:
    """Whether a multimodal model's packed layers have another prefix in its folder."""
    whole = whole_skeleton(source.skeleton)
    if not tower_names(source.skeleton):
        return False
    naming, inner = KeyMap(source.skeleton), KeyMap(whole or source.skeleton)
    # The converter that stacks experts takes their scales along, under any prefix.
    names = (name for name, weight in source.packable.items() if weight.kind != "experts")
    keys = (naming.key(name) for name in names if source.tensors[name].is_packed)
    return any(found.name != key for key in keys if (found := inner.locate(key)))


def _splits_a_fused_group(source: Checkpoint) -> bool:
    groups = (shares_format_with(name, source.packable) for name in source.packable)
    return any(len({source.tensors[name].format for name in group}) > 1 for group in groups)


def _under_another_key(source: Checkpoint) -> str | None:
    naming = Reverter(source.skeleton, source.tensors)
    return next((name for name in naming.unpublished if not naming.can_split(name)), None)


def folder_verdicts(
    method: str | None, source: Checkpoint, has_plain_keys: bool, has_fp8_blocks: bool = True
) -> dict[str, Verdict]:
    """Returns whether transformers, vLLM and SGLang can each read a folder of this quant_method.

    `has_plain_keys` means that MXFP4 experts are stored as `weight`, not `weight_packed`.
    `has_fp8_blocks` means that any FP8 experts have scales by block, as those that we write do.
    """
    vllm, sglang = Verdict(True, f"should, by the sources of {VLLM_VERSION}"), _SGLANG_SHOULD
    if method in ("microscale", "mlx"):
        vllm = sglang = Verdict(False, "does not know this layout")
    elif method == "compressed-tensors" and _splits_a_fused_group(source):
        vllm = sglang = Verdict(False, "needs one format for the matrices that it fuses")
    elif method == "compressed-tensors" and (name := _under_another_key(source)):
        vllm = sglang = Verdict(None, f"may not know {name}, which is published in another form")
    elif method == "compressed-tensors":
        sglang = _sglang(source, has_plain_keys)
        if has_plain_keys:
            note = "needs MXFP4 experts under other keys: convert with --target vllm"
            vllm = Verdict(False, note)
        elif _was_run_in_vllm(source):
            note = f"{VLLM_VERSION} has loaded and decoded such folders on a CPU; {_NO_GPU}"
            vllm = Verdict(True, note)
    stock = _stock_transformers(method, source, has_plain_keys, has_fp8_blocks)
    return {"transformers": stock, "vLLM": vllm, "SGLang": sglang}


def _was_run_in_vllm(source: Checkpoint) -> bool:
    """Whether tests/in_vllm/test_stock.py covers these formats, and they are microscale's bytes."""
    experts = {None, "mxfp4", "mxfp8_e4m3", "nvfp4"}
    has_formats = _formats(source, "experts") <= experts
    has_formats &= _formats(source, "linear") <= experts | {"mxint8"}
    return has_formats and bool(source.record.origin) and not source.record.activation_format


def vllm_plug_in(source: Checkpoint) -> Verdict:
    """Returns whether `vllm serve --quantization microscale` runs a folder that `load` opens."""
    for name, weight in source.packable.items():
        module, _ = owner_of(source.skeleton, name)
        if weight.kind == "experts" and source.tensors[name].is_packed and not find_gate(module):
            return Verdict(False, f"has no fused kernel for {type(module).__name__}")
    note = f"has run in vLLM {VLLM_VERSION} on a CPU, and needs it to know the model; {_NO_GPU}"
    return Verdict(True, note)


def _sglang(source: Checkpoint, has_plain_keys: bool) -> Verdict:
    formats = _formats(source, "experts") | _formats(source, "linear")
    if "mxfp6_e2m3" in formats:
        return Verdict(False, "has no MXFP6")
    if sglang_needs_plain_keys(source) and not has_plain_keys:
        return Verdict(False, "skips these MXFP4 experts: convert with --target sglang")
    activation_format = source.record.activation_format
    if (
        "mxfp8_e4m3" in formats
        and (activation_format and get_format(activation_format).name) != "mxfp8_e4m3"
    ):
        return Verdict(None, "has MXFP8 weights only with --activation-format mxfp8")
    has_fp8_inputs = activation_format == "fp8_g128" or "fp8_b128" in _formats(source, "experts")
    if "fp8_b128" in formats and source.record.origin and not has_fp8_inputs:
        return Verdict(None, "may run FP8 blocks only with --activation-format fp8_g128")
    if formats & {"mxint8", "int8_g32"}:
        return Verdict(None, "may lack a kernel for int8 in groups of 32")
    return _SGLANG_SHOULD


def sglang_needs_plain_keys(source: Checkpoint) -> bool:
    model_type = source.skeleton.config.model_type
    return "mxfp4" in _formats(source, "experts") and model_type not in _SGLANG_TAKES_PACKED_KEYS


def unshared_scale(keys: Iterable[str], global_scales: Mapping[str, float]) -> str | None:
    """Returns an NVFP4 key whose global scale differs from a matrix that engines fuse it with."""
    for key in (key for key in keys if key in global_scales):
        if len({global_scales[other] for other in fused_with(key, global_scales)}) > 1:
            return key
    return None


def llama_cpp(name: object, tensors: Iterable[str], kinds: Iterable[TensorType]) -> Verdict:
    """Returns whether llama.cpp can read a GGUF file with this architecture and these tensors."""
    if {kind.name for kind in kinds} & {fork.name for fork in FORK_TYPES}:
        return Verdict(False, "has no MXFP6 or MXFP8 types, except in some forks")
    unscaled = {kind for row in ARCHITECTURES if row.name == name for kind in row.unscaled_in_b9222}
    scaled = {
        "experts" if "_exps." in key else "linear" for key in tensors if key.endswith(".scale")
    }
    if unscaled & scaled:
        note = f"builds such as b9222 ignore NVFP4's global scales in {name}, without an error"
        return Verdict(True, f"{note}; use a recent one", is_risky=True)
    return Verdict(True)


def add_guards(settings: dict[str, Any], verdicts: dict[str, Verdict]) -> None:
    """Adds a setting to config.json that makes each engine that would misread the folder raise."""
    if (stock := verdicts["transformers"]).reads is False:
        message = (
            f"this folder is not for stock transformers, which {stock.note}. Run `import "
            "microscale.hf` before from_pretrained, or make a plain copy with `microscale convert "
            "FOLDER -o PLAIN --dequantize`"
        )
        for config in (settings, settings.get("text_config") or {}):
            config[_TRANSFORMERS_KEY] = message
    if (sglang := verdicts["SGLang"]).reads is False:
        message = f"(this folder is not for SGLang, which {sglang.note})"
        settings["quantization_config"][_SGLANG_KEY] = {"activation_scheme": message}


def guarded_engines(settings: dict[str, Any]) -> set[str]:
    quantization = settings.get("quantization_config") or {}
    found = {
        "transformers": _TRANSFORMERS_KEY in settings and not named_weights(settings),
        "SGLang": _SGLANG_KEY in quantization,
    }
    return {engine for engine, is_guarded in found.items() if is_guarded}


def named_weights(settings: dict[str, Any]) -> str | None:
    """Returns the weights file or index that config.json's `transformers_weights` names, if any."""
    name = settings.get(_TRANSFORMERS_KEY)
    is_file = isinstance(name, str) and name.endswith((".safetensors", ".safetensors.index.json"))
    return name if is_file else None


def remove_guard(config: Any) -> None:
    """Removes the setting that blocks plain transformers, since the next save may not need it."""
    if not named_weights(vars(config)):
        vars(config).pop(_TRANSFORMERS_KEY, None)
