"""Reads the layout of NVIDIA's ModelOpt."""

from .layouts import E4M3_DTYPES, Parts


def read(parts: Parts) -> None:
    settings = parts.settings.get("quantization", parts.settings)
    algorithm = settings.get("quant_algo") if isinstance(settings, dict) else None
    if algorithm not in ("NVFP4", "W4A16_NVFP4"):
        raise ValueError(f"{parts.source} has ModelOpt's {algorithm!r}; microscale reads its NVFP4")
    for key in parts.stems("_scale"):
        if key.endswith(".weight"):
            codes = parts.take(key, ["uint8"], axes=2)
            shape = (codes.shape[0], 2 * codes.shape[1])
            scales = parts.take(f"{key}_scale", E4M3_DTYPES)
            parts.put(key, "nvfp4", shape, codes, scales, parts.take_scalar(f"{key}_scale_2"))
