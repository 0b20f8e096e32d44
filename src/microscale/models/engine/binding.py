"""bind: a model as a Program, or else as transformers runs it."""

from typing import Any, NamedTuple

from ...torch_private import has_global_hooks
from .builder import Builder, UnsupportedError
from .families.common import causal_lm
from .program import Program


class Binding(NamedTuple):
    program: Program | None  # None means that transformers runs `model`.
    model: Any  # The model, or a view of it in which the blocks that bind are Programs.
    description: str  # The last line of `summary`, after "decoder: ".


def bind(model: Any, kv_cache_format: str | None = None, records_routing: bool = False) -> Binding:
    """Reads the model as it is now. With `records_routing`, a Program has every layer's routing."""
    if has_global_hooks() or hasattr(model, "peft_config"):
        return Binding(None, model, "transformers, because hooks or adapters are attached")
    weight = model.get_input_embeddings().weight
    b = Builder(weight.dtype, weight.device, kv_cache_format)
    try:
        return Binding(b.program(b.require(model, binder=causal_lm)), model, "lean")
    except UnsupportedError as error:
        return Binding(None, model, f"transformers, because {error} ({type(error.module)})")
