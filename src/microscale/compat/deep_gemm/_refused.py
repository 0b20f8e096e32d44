"""The calls that have no translation, and the reason for each."""

from collections.abc import Callable
from typing import Any, NoReturn

# These names stay undefined, since engines probe for them with hasattr to choose a fallback.
_ABSENT = {
    "mqa_logits": "attention kernels",
    "skip_head_mid": "attention kernels",
    "einsum": "einsum kernels",
    "mega": "fused MoE kernels; microscale.parallel has an expert-parallel layer",
    "hc_prenorm": "hyper-connection kernels",
}


def for_weight_gradients(name: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: Any, **options: Any) -> NoReturn:
        raise NotImplementedError(
            f"{name} is for the experts' weight gradients, but microscale's GEMMs are not grouped "
            "along K; call the dense GEMM once for each group"
        )

    return refuse


def missing(name: str) -> NoReturn:
    reason = next((f": it has no {what}" for part, what in _ABSENT.items() if part in name), "")
    raise AttributeError(f"microscale's deep_gemm has no attribute {name!r}{reason}")
