"""Lists the public functions, classes and flags of the microscale that is imported.

surface.json is the output of `python tests/release/surface.py` in release 4b1ec55.
"""

import importlib
import inspect
import json

import typer

from microscale import cli

MODULES = ["", ".hf", ".parallel", ".rollout", ".rollout.trl"]
MODULES += [".compat.deep_gemm", ".compat.mslk", ".compat.deep_ep"]


def parameters(function):
    """Returns "name=default" for each parameter, in order, with "*" before the keywords."""
    own = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in own]
    return str(inspect.Signature(bare))[1:-1]


def members(name, kind):
    for owner in reversed(kind.__mro__):
        for key, value in vars(owner).items() if owner.__module__.startswith("microscale") else ():
            if not key.startswith("_") or key in ("__init__", "__getitem__"):
                is_method = inspect.isroutine(value) and callable(getattr(kind, key))
                yield f"{name}.{key}", parameters(getattr(kind, key)) if is_method else None


def python_names():
    for path in MODULES:
        module = importlib.import_module(f"microscale{path}")
        for key in module.__all__:
            name, value = f"{module.__name__}.{key}", getattr(module, key)
            if inspect.isclass(value):
                yield from members(name, value)
            else:
                yield name, parameters(value)


def commands():
    for name, command in typer.main.get_command(cli.app).commands.items():
        yield name, [spelling for option in command.params for spelling in option.opts]


if __name__ == "__main__":
    print(json.dumps({"python": dict(python_names()), "commands": dict(commands())}, indent=1))
