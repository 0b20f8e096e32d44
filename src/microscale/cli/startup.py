"""Keeps transformers from importing what generation on a CPU never uses."""

import importlib
import sys

# transformers imports each of these whenever it is installed.
_UNUSED_PACKAGES = ("accelerate", "kernels", "scipy", "sklearn", "torchao")


def import_transformers_lightly() -> None:
    """This lasts for the process, so it suits only a command without peft or other ranks."""
    if "transformers" in sys.modules:
        return
    import torch

    from ..torch_private import postpone_dynamo

    postpone_dynamo()
    for name in _UNUSED_PACKAGES:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    # Without torch.distributed, transformers leaves out DTensor, and SymPy with it.
    has_distributed, torch.distributed.is_available = torch.distributed.is_available, lambda: False
    try:
        importlib.import_module("transformers.utils.import_utils").is_torch_distributed_available()
    except AttributeError:  # Other versions ask PyTorch each time.
        pass
    finally:
        torch.distributed.is_available = has_distributed
