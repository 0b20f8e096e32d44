"""DeepGEMM's casts and scale layouts."""

from . import layout, math
from .layout import *  # noqa: F403
from .math import *  # noqa: F403

__all__ = ["layout", "math"]
__all__ += layout.__all__
__all__ += math.__all__
