"""Which other engines read a checkpoint. docs/checkpoints.md says which of these were run."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ..formats import get_format
from ..models.fusion import fused_with, shares_format_with
from .checkpoint import Checkpoint
from .folders.naming import KeyMap
from .gguf.architectures import ARCHITECTURES
from .gguf.blocks import FORK_TYPES, TensorType

# SGLang's MXFP4 experts register `w13_weight` and `w2_weight`, and most of its loaders skip a
# `weight_packed` without an error. Its GraniteMoE block alone registers the packed names, and the
# loaders of the second group take either.
SGLANG_PACKED_EXPERTS = ("granitemoe", "granitemoeshared", "granitemoe_swa", "granitemoehybrid")
_SGLANG_TAKES_PACKED_KEYS = (
    *SGLANG_PACKED_EXPERTS,
    *("deepseek_v2", "deepseek_v3", "deepseek_v32", "deepseek_v4", "glm_moe_dsa"),
    "qwen3_5_moe_text",
)
_OWN_PREFIX = "model.language_model."  # Multimodal classes keep their text model under this name.


class Verdict(NamedTuple):
    reads: bool | None  # None if we do not know
    note: str = ""  # continues a sentence that starts with the engine's name
    is_risky: bool = False  # whether some release computes wrong values without a word


def _formats(source: Checkpoint, kind: str) -> set[str | None]:
    """Of the weights of one kind; None stands for floats."""
    stored = [source.tensors[name] for name, w in source.packable.items() if w.kind == kind]
    return {tensor.format if tensor.is_packed else None for tensor in stored}


def _stock_transformers(method: str | None, source: Checkpoint, has_plain_keys: bool) -> Verdict:
    if method is None:
        return Verdict(True)
    if method == "microscale":
        return Verdict(False, "does not know this layout")
    if method == "mxfp4":
        return Verdict(True, "expands the weights, unless it has a GPU with MXFP4 kernels")
    if method != "compressed-tensors":
        return Verdict(None, f"has its own loader for {method}, which may need a GPU")
    if any(type(module).__name__ == "Llama4TextExperts" for module in source.skeleton.modules()):
        return Verdict(False, "splits Llama 4's experts in this layout, and leaves them random")
    if source.carried.prefixes.get("model.", _OWN_PREFIX) != _OWN_PREFIX:
        return Verdict(
            False, "renames this multimodal model's layers, and then misses their scales"
        )
    experts, naming = _formats(source, "experts"), KeyMap(source.skeleton)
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
    return Verdict(True, "needs the compressed-tensors package, and expands the weights")


def _splits_a_fused_group(source: Checkpoint) -> bool:
    groups = (shares_format_with(name, source.packable) for name in source.packable)
    return any(len({source.tensors[name].format for name in group}) > 1 for group in groups)


def folder_verdicts(
    method: str | None, source: Checkpoint, has_plain_keys: bool
) -> dict[str, Verdict]:
    """`has_plain_keys` says that MXFP4 experts' codes are under `weight`, as SGLang wants them."""
    vllm = sglang = Verdict(True, "should, by its sources")
    if method == "microscale":
        vllm = sglang = Verdict(False, "does not know this layout")
    elif method == "compressed-tensors" and _splits_a_fused_group(source):
        vllm = sglang = Verdict(False, "needs one format for the matrices that it fuses")
    elif method == "compressed-tensors":
        sglang = _sglang(source, has_plain_keys)
        if has_plain_keys:
            vllm = Verdict(
                False, "needs MXFP4 experts under other keys: convert with --target vllm"
            )
    stock = _stock_transformers(method, source, has_plain_keys)
    return {"transformers": stock, "vLLM": vllm, "SGLang": sglang}


def _sglang(source: Checkpoint, has_plain_keys: bool) -> Verdict:
    formats = _formats(source, "experts") | _formats(source, "linear")
    if "mxfp6_e2m3" in formats:
        return Verdict(False, "has no MXFP6")
    if sglang_needs_plain_keys(source) and not has_plain_keys:
        return Verdict(False, "skips these MXFP4 experts: convert with --target sglang")
    rounding = source.record.activation_format
    if "mxfp8_e4m3" in formats and (rounding and get_format(rounding).name) != "mxfp8_e4m3":
        return Verdict(None, "has MXFP8 weights only with --activation-format mxfp8")
    if formats & {"mxint8", "int8_g32"}:
        return Verdict(None, "may lack a kernel for int8 in groups of 32")
    return Verdict(True, "should, by its sources")


def sglang_needs_plain_keys(source: Checkpoint) -> bool:
    model_type = source.skeleton.config.model_type
    return "mxfp4" in _formats(source, "experts") and model_type not in _SGLANG_TAKES_PACKED_KEYS


def unshared_scale(keys: Iterable[str], global_scales: Mapping[str, float]) -> str | None:
    """One of these NVFP4 matrices that engines fuse with a matrix of another global scale."""
    for key in (key for key in keys if key in global_scales):
        if len({global_scales[other] for other in fused_with(key, global_scales)}) > 1:
            return key
    return None


def llama_cpp(name: object, tensors: Iterable[str], kinds: Iterable[TensorType]) -> Verdict:
    """Of a GGUF file with this architecture's name."""
    if {kind.name for kind in kinds} & {fork.name for fork in FORK_TYPES}:
        return Verdict(False, "has no MXFP6 or MXFP8 types, but in some forks")
    unscaled = {kind for row in ARCHITECTURES if row.name == name for kind in row.once_unscaled}
    scaled = {
        "experts" if "_exps." in key else "linear" for key in tensors if key.endswith(".scale")
    }
    if unscaled & scaled:
        note = f"builds such as b9222 ignore NVFP4's global scales in {name}, without an error"
        return Verdict(True, f"{note}; use a recent one", is_risky=True)
    return Verdict(True)
