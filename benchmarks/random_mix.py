"""Shuffles the formats that a budget chose among weights of one shape, so the size is the same.

python benchmarks/random_mix.py recipe.toml SEED > random.toml
"""

import dataclasses
import random
import sys

from microscale.models.recipe import to_recipe, to_toml


def main(path: str, seed: str) -> None:
    recipe, shuffler = to_recipe(path), random.Random(seed)
    overrides = dict(recipe.overrides)
    for projection in sorted({name.split(".", 3)[3] for name in overrides}):
        names = [name for name in overrides if name.endswith(projection)]
        formats = shuffler.sample([overrides[name] for name in names], len(names))
        overrides |= zip(names, formats, strict=True)
    print(to_toml(dataclasses.replace(recipe, overrides=overrides)))


if __name__ == "__main__":
    main(*sys.argv[1:])
