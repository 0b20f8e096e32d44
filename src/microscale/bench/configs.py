"""Reads a published model's configuration, and cuts it to fewer layers."""

from collections import Counter
from pathlib import Path
from typing import Any

_DENSE, _OVERRIDES, _ONLY_MLP = "first_k_dense_replace", "per_layer_config", "mlp_only_layers"


def read_config(name: str) -> Any:
    """Returns the text model's configuration, from a config.json or a model_type's defaults."""
    from transformers import CONFIG_MAPPING, AutoConfig

    path = Path(name).expanduser()
    if not path.exists() and name not in CONFIG_MAPPING:
        raise ValueError(f"--config {name} is neither a file nor a model_type of transformers")
    try:
        if path.exists():
            whole = AutoConfig.from_pretrained(path, trust_remote_code=False)
        else:
            whole = AutoConfig.for_model(name)
    except Exception as error:  # transformers' validation raises many types.
        raise ValueError(f"transformers cannot read the configuration {name}: {error}") from error
    config = whole.get_text_config()
    if hasattr(whole, "tie_word_embeddings"):
        config.tie_word_embeddings = whole.tie_word_embeddings
    return config


def with_layers(config: Any, layers: int) -> Any:
    """Keeps the first layers of each kind, with the kinds as near as can be to their shares."""
    total, settings = config.num_hidden_layers, config.to_dict()
    if not 1 <= layers <= total:
        raise ValueError(f"--layers is {layers}, but must be from 1 to the model's {total}")
    if layers == total:
        return config
    if settings.get("num_kv_shared_layers"):
        raise ValueError("this model's layers share their KV caches, so leave out --layers")
    lists = {key: values for key, values in settings.items() if key.endswith("layer_types")}
    lists = {key: values for key, values in lists.items() if values}
    dense = {*range(settings.get(_DENSE) or 0), *(settings.get(_ONLY_MLP) or ())}
    kinds = [(i in dense, *(values[i] for values in lists.values())) for i in range(total)]
    kept = _in_proportion(kinds, layers)

    cut = {key: [values[i] for i in kept] for key, values in lists.items()}
    changes: dict[str, Any] = {key: list(values) for key, values in cut.items()}
    if settings.get(_DENSE):
        changes[_DENSE] = len(dense.intersection(kept))
    if settings.get(_ONLY_MLP):
        changes[_ONLY_MLP] = [new for new, old in enumerate(kept) if old in dense]
    if settings.get(_OVERRIDES):
        own = {int(index): values for index, values in settings[_OVERRIDES].items()}
        changes[_OVERRIDES] = {new: own[old] for new, old in enumerate(kept) if old in own}
    result = type(config).from_dict(settings | changes | {"num_hidden_layers": layers})
    # transformers may change a pattern: it makes Gemma 4's last layer a full one.
    is_changed = any(getattr(result, key) != values for key, values in cut.items())
    if is_changed or set(cut.get("layer_types", ())) != set(lists.get("layer_types", ())):
        pattern = lists["layer_types"]
        period = next(n for n in range(1, total + 1) if pattern[n:] == pattern[: total - n])
        raise ValueError(
            f"--layers {layers} cannot keep this model's kinds of attention in proportion; "
            f"try a multiple of {period}"
        )
    return result


def _in_proportion(kinds: list[Any], count: int) -> list[int]:
    """Returns `count` indices, shared among the kinds by the method of largest remainders."""
    shares = {kind: divmod(n * count, len(kinds)) for kind, n in Counter(kinds).items()}
    left = count - sum(whole for whole, _ in shares.values())
    rounded_up = sorted(shares, key=lambda kind: -shares[kind][1])[:left]
    return [
        index
        for index, kind in enumerate(kinds)
        if kinds[:index].count(kind) < shares[kind][0] + (kind in rounded_up)
    ]
