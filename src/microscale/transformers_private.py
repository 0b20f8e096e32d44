"""Every use of a private name in transformers. This module never imports it, since that is slow.

tests/test_private_names.py fails when a required name moves. `_commit_hash` and `_is_quantized` are
optional: only some releases of transformers set them on a config, so either may be absent.
"""

import contextlib
import copy
import re
from collections.abc import Iterator
from typing import Any

NAME_KEY = "_name_or_path"  # `config.to_dict()` has `name_or_path` under this key.


def commit_hash(config: Any) -> str | None:
    """Returns the Hub commit that this configuration was loaded from, if transformers kept it."""
    return getattr(config, "_commit_hash", None)


@contextlib.contextmanager
def with_stock_configs(config_mapping: Any) -> Iterator[None]:
    """Hides the classes that have been registered over transformers' own, in its CONFIG_MAPPING."""
    registered = config_mapping._extra_content
    hidden = {key: registered.pop(key) for key in registered.keys() & config_mapping._mapping}
    try:
        yield
    finally:
        registered.update(hidden)


def attention_implementation(config: Any) -> str | None:
    return config._attn_implementation


def reset_loading_state(config: Any, eager_experts: bool) -> None:
    """Clears what loading left in a configuration, so that it builds a new, unquantized model."""
    for own in (config, config.get_text_config()):
        vars(own).pop("_is_quantized", None)
    for key in ("_attn_implementation", "_experts_implementation"):
        if "/" in str(getattr(config, key, None)):  # A Hub repository's code must never run.
            setattr(config, key, None)
    if eager_experts:
        config._experts_implementation = "eager"


def forced_dtype(model: Any, name: str) -> Any:
    """Returns the wider dtype that the model asks to keep this parameter in, or None."""
    plan = model._get_dtype_plan(model.config.dtype)
    return next((d for glob, d in plan.items() if re.search(glob.replace("*", ".*"), name)), None)


def ignorable_keys(model: Any) -> list[str]:
    """Returns regular expressions for the checkpoint keys that the model does not use."""
    return list(model._keys_to_ignore_on_load_unexpected or ())


def set_ignorable_keys(model: Any, patterns: list[str]) -> None:
    model._keys_to_ignore_on_load_unexpected = set(patterns)


def forget_initialization(model: Any) -> None:
    """Makes `initialize_weights` visit every module again."""
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)


def set_tied_keys(model: Any, ties: dict[str, str]) -> None:
    model.all_tied_weights_keys = model._tied_weights_keys = ties


def experts_activation(experts: Any, gate_up: Any) -> Any:
    """Applies a fused experts module's own gated activation to [tokens, 2F]."""
    return experts._apply_gate(gate_up)


def experts_output_norm(experts: Any, rows: Any, expert_ids: Any) -> Any:
    """Applies a fused experts module's own norm to down's output [tokens, H]."""
    return experts._apply_post_expert_norm(rows, expert_ids)


def with_eager_experts(config: Any) -> Any:
    """Returns a shallow copy of a configuration, with which experts run their own forward."""
    twin = copy.copy(config)
    # The property's setter would also change the sub-configurations, which are shared.
    vars(twin)["_experts_implementation_internal"] = "eager"
    return twin


def with_eager_attention(config: Any) -> Any:
    """Returns a shallow copy of a configuration, with which attention can run in float32."""
    twin = copy.copy(config)
    vars(twin)["_attn_implementation_internal"] = "eager"
    return twin


def makes_own_cache(model: Any) -> bool:
    """Whether the model needs a cache class of its own, in place of DynamicCache."""
    return not getattr(model, "_supports_default_dynamic_cache", lambda: True)()


def is_stateful(model: Any) -> bool:
    """Whether the model has recurrent state, whose rows cannot be copied or dropped."""
    return getattr(model, "_is_stateful", False) or hasattr(model, "_setup_cache")
