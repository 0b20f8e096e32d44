"""Combines one of our classes with a model's own, so that the module keeps its other methods."""

import functools
from typing import Any

from torch import nn


class _Combined(nn.Module):
    """The first base of every combined class. pickle cannot find such a class by its name."""

    own_class: type[nn.Module]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (self.own_class, type(self).__bases__[1:]), self.__getstate__()


@functools.cache
def _combined(own: Any, bases: tuple[type, ...]) -> Any:
    members = {"own_class": own, "__module__": __name__}
    return type(f"Packed{own.__name__}", (_Combined, *bases), members)


def _blank(own: Any, bases: tuple[type, ...]) -> Any:
    return object.__new__(_combined(own, bases))


def own_class(module: nn.Module) -> Any:
    """Returns the class that the model gave this module."""
    return module.own_class if isinstance(module, _Combined) else type(module)


def copy_as(module: nn.Module, kind: type[nn.Module]) -> Any:
    """Returns a module of another class that shares this one's attributes, but not its hooks."""
    copy = object.__new__(kind)
    nn.Module.__init__(copy)
    # An instance's own `forward` would be bound to the original.
    skipped = {*vars(copy), "forward"} - {"training"}
    vars(copy).update({k: v for k, v in module.__getstate__().items() if k not in skipped})
    # The tables of parameters, buffers and submodules are the original's other dicts and sets.
    for key, table in vars(nn.Module()).items():
        if isinstance(table, dict | set) and "hook" not in key:
            vars(copy)[key] = vars(module)[key].copy()
    return copy


def overriding(module: nn.Module, *mixins: type) -> Any:
    """Returns a subclass of the module's own class, in which the mixins' methods come first."""
    return _combined(own_class(module), (*mixins, own_class(module)))


def underlying(module: nn.Module, mixin: type) -> Any:
    """Returns a subclass of the module's own class, in which `super()` reaches the mixin."""
    return _combined(own_class(module), (own_class(module), mixin))
