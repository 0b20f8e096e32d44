"""Builds a skeleton, a transformers model on the meta device, and matches tensors to it."""

import copy
import threading
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from ..display import listed
from ..models.layers import is_experts, owner_of, packed_shape
from ..models.towers import attach_towers, output_head, tower_names, whole_config, whole_skeleton
from ..transformers_private import forced_dtype, reset_loading_state
from .checkpoint import LazyTensor
from .values import float_chunks

_PLAIN_FORMATS = ("float64", "float32", "bfloat16", "float16")
USUAL_LAYERS = 256  # Up to this many layers build quickly, so `check_layer_count` allows them.

# While it builds or initializes a model, transformers changes the process's default dtype and
# patches torch.nn.init. Two threads at once would undo each other's changes.
TRANSFORMERS_LOCK = threading.RLock()


def skeleton_like(model: Any, source: str, dtype: torch.dtype | None) -> Any:
    """Builds a skeleton with the same names as `model`."""
    generation, is_whole = getattr(model, "generation_config", None), not whole_skeleton(model)
    return build_skeleton(whole_config(model), generation, source, dtype, is_whole)


def build_skeleton(
    config: Any, generation: Any, source: str, dtype: torch.dtype | None, is_whole: bool = False
) -> Any:
    """Builds the class that AutoModelForCausalLM gives, or else the multimodal one.

    `is_whole` prefers the multimodal class, for the types that have both.
    """
    import transformers

    auto = _multimodal_class(config)
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if is_causal and not (auto and is_whole):
        auto = transformers.AutoModelForCausalLM
    if auto is None:
        raise ValueError(f"{source} is a {config.model_type}, not a causal language model")
    model = _build(auto, config, source, dtype)
    predicts_tokens = isinstance(model, transformers.GenerationMixin) and output_head(model)
    if not is_causal and not predicts_tokens:
        raise ValueError(
            f"{source} has the model_type {config.model_type}, which is not one causal language "
            "model that predicts the next token"
        )
    if generation is not None:
        model.generation_config = generation
    _check_routing(model, source)
    add_towers(model, config, source)
    return model


def add_towers(model: Any, config: Any, source: str) -> None:
    """Attaches the towers that `config` has, if `model` is only its text class."""
    if type(model.config) is not type(config) and (auto := _multimodal_class(config)):
        attach_towers(model, _build(auto, config, source, model.config.dtype))


def absent_towers(model: Any) -> list[str]:
    """Returns the names of the towers that `load` may attach to this class, if it has none."""
    import transformers

    kind = model.config.model_type.removesuffix("_text")
    is_part = kind != model.config.model_type and kind in transformers.CONFIG_MAPPING
    if not is_part or whole_skeleton(model):
        return []
    config = transformers.CONFIG_MAPPING[kind].from_dict({"text_config": model.config.to_dict()})
    sample = build_skeleton(config, None, "the model", None)
    return tower_names(sample) if whole_skeleton(sample) else []


def _multimodal_class(config: Any) -> Any:
    import transformers

    is_known = type(config) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING
    is_causal = is_known and not config.is_encoder_decoder
    return transformers.AutoModelForMultimodalLM if is_causal else None


def _build(auto: Any, config: Any, source: str, dtype: torch.dtype | None) -> Any:
    config = copy.deepcopy(config)
    for own in (config, config.get_text_config()):
        for key in ("quantization_config", "transformers_weights"):
            vars(own).pop(key, None)
    dtype = dtype or config.dtype or config.get_text_config().dtype or torch.float32
    reset_loading_state(config, eager_experts=dtype == torch.float64)  # Grouped GEMM lacks float64.
    try:
        with TRANSFORMERS_LOCK, torch.device("meta"):
            model = auto.from_config(config, dtype=dtype, trust_remote_code=False)
    except Exception as error:  # A bad setting can make a constructor raise any type.
        raise ValueError(
            f"transformers cannot build {source} from its configuration: {error!r}"
        ) from error
    model.name_or_path = model.config.name_or_path = source
    return model


def _check_routing(model: Any, source: str) -> None:
    """Raises unless top-k is between 1 and the expert count. No weight's shape would reveal it."""
    top_k = getattr(model.config.get_text_config(), "num_experts_per_tok", 1)
    counts = [len(next(module.parameters())) for module in model.modules() if is_experts(module)]
    if counts and not isinstance(top_k, list) and top_k not in range(1, max(counts) + 1):
        raise ValueError(
            f"{source} has num_experts_per_tok {top_k!r}, but its layers have {max(counts)} experts"
        )


def check_layer_count(layers: Any, tensors: int, source: str) -> None:
    """Raises if a config claims far too many layers for its tensors, before they are built."""
    if isinstance(layers, int) and layers > max(tensors, USUAL_LAYERS):
        raise ValueError(f"{source} claims {layers:,} layers, but holds only {tensors} tensors")


def parameters_of(skeleton: Any) -> dict[str, tuple[Tensor, list[str]]]:
    """Returns {name: (tensor, all its names)} for the state dict, listing tied weights once."""
    by_identity: dict[int, tuple[Tensor, list[str]]] = {}
    for name, param in skeleton.state_dict(keep_vars=True).items():
        by_identity.setdefault(id(param), (param, []))[1].append(name)
    return {names[0]: (param, names) for param, names in by_identity.values()}


def parameter_dtype(skeleton: Any, name: str, param: Tensor) -> torch.dtype:
    """Returns the parameter's dtype, or the wider one that the model asks to keep it in."""
    return forced_dtype(skeleton, name) or param.dtype


def match_state_dict(
    skeleton: Any, tensors: dict[str, LazyTensor], source: str
) -> dict[str, LazyTensor]:
    """Returns one tensor per state dict entry, in order. Raises if one is missing or misshapen."""
    params = parameters_of(skeleton)
    if missing := [first for first, (_, names) in params.items() if not tensors.keys() & names]:
        raise ValueError(
            f"{source} lacks {listed(missing)}, which a {type(skeleton).__name__} needs; "
            "download the model again if it is one"
        )
    result = {}
    for first, (param, names) in params.items():
        kept, *copies = [name for name in names if name in tensors]
        for name in (kept, *copies):
            stored = tensors[name]
            expected = packed_shape(skeleton, name) if stored.is_packed else tuple(param.shape)
            if stored.shape != expected:
                raise ValueError(
                    f"{name} has shape {list(stored.shape)} in {source}, "
                    f"but its configuration implies {list(expected)}"
                )
            is_usable = stored.is_packed or stored.format in _PLAIN_FORMATS
            if param.is_floating_point() and not is_usable:
                raise ValueError(f"{name} is torch.{stored.format} in {source}, not plain floats")
        if differing := [name for name in copies if not _are_equal(tensors[name], tensors[kept])]:
            warnings.warn(
                f"{source} ties {differing[0]} to {kept}, but stores other values for it; "
                "they are left untied, as transformers leaves them",
                stacklevel=1,
            )
            return match_state_dict(skeleton, _untie(skeleton, tensors), source)
        result[first] = tensors[kept]
    return result


def _untie(skeleton: Any, tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Unties all tied weights, as tie_word_embeddings=False would, and gives each name a tensor."""
    for config in (skeleton.config, skeleton.config.get_text_config()):
        config.tie_word_embeddings = False
    skeleton.all_tied_weights_keys = {}
    tensors = dict(tensors)
    for param, names in parameters_of(skeleton).values():
        for name in names[1:]:
            setattr(*owner_of(skeleton, name), nn.Parameter(torch.empty_like(param)))
        stored = next(tensors[name] for name in names if name in tensors)
        tensors |= {name: stored for name in names if name not in tensors}
    return tensors


def _are_equal(one: LazyTensor, other: LazyTensor) -> bool:
    pairs = zip(float_chunks(one.read()), float_chunks(other.read()), strict=True)
    return all(torch.equal(a, b) for (_, a), (_, b) in pairs)
