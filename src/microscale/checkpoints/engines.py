"""Which other engines read a checkpoint. docs/checkpoints.md says which of these were run."""

from collections.abc import Iterable
from typing import NamedTuple

from ..models.fusion import shares_format_with
from .checkpoint import Checkpoint
from .folders.naming import Naming
from .gguf.architectures import ARCHITECTURES
from .gguf.blocks import FORK_TYPES, TensorType


class Verdict(NamedTuple):
    reads: bool | None  # None if we do not know
    note: str = ""  # continues a sentence that starts with the engine's name
    is_risky: bool = False  # whether some release computes wrong values without a word


def _formats(source: Checkpoint, kind: str) -> set[str | None]:
    """Of the weights of one kind; None stands for floats."""
    stored = [source.tensors[name] for name, w in source.packable.items() if w.kind == kind]
    return {tensor.format if tensor.is_packed else None for tensor in stored}


def stock_transformers(method: str | None, source: Checkpoint) -> Verdict:
    if method is None:
        return Verdict(True)
    if method == "microscale":
        return Verdict(False, "does not know this layout, and stops at its shapes")
    if method != "compressed-tensors":
        return Verdict(None, f"has its own loader for {method}, which may need a GPU")
    experts, naming = _formats(source, "experts"), Naming(source.skeleton)
    stacks = [name for name, weight in source.packable.items() if weight.kind == "experts"]
    one_by_one = bool(stacks) and naming.expert_keys(stacks[0], always=False) is not None
    if experts - {None} and not one_by_one:
        return Verdict(False, "leaves this architecture's quantized experts random")
    if "nvfp4" in experts:
        return Verdict(False, "drops the global scale of NVFP4 experts, without an error")
    if len(experts) > 1 or (one_by_one and None in experts):
        return Verdict(False, "takes every expert to be quantized, and all in one format")
    if "mxfp8_e4m3" in experts:
        return Verdict(False, "fails on MXFP8 experts")
    return Verdict(True, "needs the compressed-tensors package, and expands the weights")


def _splits_a_fused_group(source: Checkpoint) -> bool:
    groups = (shares_format_with(name, source.packable) for name in source.packable)
    return any(len({source.tensors[name].format for name in group}) > 1 for group in groups)


def serving_engines(method: str | None, source: Checkpoint) -> dict[str, Verdict]:
    """From reading their sources; neither has been run."""
    experts = _formats(source, "experts")
    formats = experts | _formats(source, "linear")
    if method == "microscale":
        return dict.fromkeys(("vLLM", "SGLang"), Verdict(False, "does not know this layout"))
    vllm = sglang = Verdict(True, "should, by its sources; not run")
    if method == "compressed-tensors":
        if _splits_a_fused_group(source):
            vllm = sglang = Verdict(False, "needs one format for the matrices that it fuses")
        elif "nvfp4" in _formats(source, "linear") and source.record.origin:
            note = "takes one NVFP4 global scale for q, k and v, and so computes wrong values here"
            vllm, sglang = Verdict(False, note, is_risky=True), Verdict(None, "may do the same")
        if "mxfp6_e2m3" in experts:
            vllm = Verdict(False, "has MXFP6 for linear layers only")
        if "mxfp6_e2m3" in formats:
            sglang = Verdict(False, "has no MXFP6")
        elif sglang.reads and formats & {"mxfp8_e4m3", "mxint8", "int8_g32"}:
            sglang = Verdict(None, "shows no sign of these 8-bit formats in its sources")
    return {"vLLM": vllm, "SGLang": sglang}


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
