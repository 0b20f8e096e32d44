"""Recipes: which weights of a model get which format."""

import dataclasses
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..formats import FORMAT_NAMES, get_activation_format, get_format

KINDS = ("experts", "linear", "embeddings")


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The formats for a model's weights. None leaves weights unquantized, like routers and norms.

    Args:
        experts: For the experts of mixture-of-experts layers.
        linear: For every other linear layer but the output head.
        embeddings: For the embeddings and the output head.
        activation_format: Quantizes the input of each packed matmul to this format.
        scale_rule: For every format in the recipe; None takes each one's default.
        overrides: Maps glob patterns, over the names of weights or of their modules, to a format
            or None. The last match wins, and a pattern that matches nothing is an error.
    """

    experts: str | None = None
    linear: str | None = None
    embeddings: str | None = None
    activation_format: str | None = None
    scale_rule: str | None = None
    overrides: Mapping[str, str | None] = dataclasses.field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if not isinstance(self.overrides, Mapping) or not all(
            isinstance(pattern, str) for pattern in self.overrides
        ):
            raise ValueError(f"overrides is {self.overrides!r}, but must map patterns to formats")
        object.__setattr__(self, "overrides", dict(self.overrides))
        named = [(f"{kind} format", getattr(self, kind)) for kind in KINDS]
        named += [(f"format for the override {p!r}:", name) for p, name in self.overrides.items()]
        for argument, name in named:
            if name is not None:
                get_format(name, argument).check_rule(self.scale_rule)
        get_activation_format(self.activation_format)


RecipeLike = Recipe | str | os.PathLike[str]


def to_recipe(recipe: RecipeLike, activation_format: str | None = None) -> Recipe:
    """Resolves a Recipe, name or TOML file to a Recipe, applying any `activation_format`."""
    if not isinstance(recipe, Recipe | str | os.PathLike):
        raise TypeError(
            f"recipe is a {type(recipe).__name__}, but must be a Recipe, a name or a TOML file"
        )
    if not isinstance(recipe, Recipe):
        recipe = _from_name(str(recipe)) or _from_file(Path(recipe))
    if activation_format is None:
        return recipe
    return dataclasses.replace(recipe, activation_format=activation_format)


def is_recipe_name(name: str) -> bool:
    return _from_name(name) is not None


def asks_for_exact_activations(recipe: str) -> bool:
    """Whether a valid recipe is a file that says "none". A Recipe holds None for silence too."""
    if is_recipe_name(recipe):
        return False
    return str(_read_toml(Path(recipe)).get("activation_format")).lower() == "none"


def _read_toml(path: Path) -> dict[str, Any]:
    return tomllib.loads(path.read_text(encoding="utf-8-sig"))


def to_toml(recipe: Recipe) -> str:
    settings = {key: value for key, value in dataclasses.asdict(recipe).items() if value}
    overrides = {pattern: format or "none" for pattern, format in recipe.overrides.items()}
    import tomli_w  # Imported here, so that `make gpu-check` can pack a model without it.

    return tomli_w.dumps(settings | ({"overrides": overrides} if overrides else {}))


def _from_name(given: str) -> Recipe | None:
    name = given.lower()
    if name in FORMAT_NAMES:
        return Recipe(experts=name, linear=name)
    if (format := name.removesuffix("_moe")) in FORMAT_NAMES:
        return Recipe(experts=format, linear="mxint8", embeddings="mxint8")
    # Programs may have a file or a model of their own under one of these names.
    if (format := name.removesuffix("_dense")) in FORMAT_NAMES and not Path(given).exists():
        return Recipe(experts=format, linear=format, embeddings="mxint8")
    return None


def _from_file(path: Path) -> Recipe:
    if not path.is_file():
        raise ValueError(
            f"the recipe {str(path)!r} is neither a TOML file nor a name; the names are "
            f"{', '.join(FORMAT_NAMES)}, each with or without _moe or _dense after it"
        )
    try:
        settings = _read_toml(path)
        keys = [field.name for field in dataclasses.fields(Recipe)]
        if unknown := sorted(settings.keys() - keys):
            raise ValueError(f"unknown key {unknown[0]!r}; the keys are {', '.join(keys)}")
        return Recipe(**_with_nones(settings))
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _with_nones(value: Any) -> Any:
    """Replaces each string "none" with None, since TOML has no null."""
    if isinstance(value, dict):
        return {key: _with_nones(item) for key, item in value.items()}
    return None if isinstance(value, str) and value.lower() == "none" else value
