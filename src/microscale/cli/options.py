"""Arguments and options that several commands share."""

import re
from typing import Annotated

import typer

_UNITS = {"": 1, "k": 1000, "m": 1000**2, "g": 1000**3, "t": 1000**4}
_UNITS |= {"ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30, "ti": 1 << 40}

Model = Annotated[
    str,
    typer.Argument(help="A folder, a GGUF file, or a Hub name: org/repo, or org/repo:Q4_K_M."),
]
Recipe = Annotated[
    str | None,
    typer.Option(
        help="A format such as mxfp4, the same with _moe or _dense after it, or a TOML file."
    ),
]
FastActivationFormat = Annotated[
    str | None,
    typer.Option(
        help="Round activations to this format, or 'none'. By default mxint8, where that is faster."
    ),
]
ActivationFormat = Annotated[
    str | None, typer.Option(help="Round activations to this format; mxint8 is the fastest.")
]
KvCacheFormat = Annotated[str | None, typer.Option(help="Quantize the KV cache: mxint8 or mxfp8.")]
Requantize = Annotated[
    bool,
    typer.Option("--requantize", help="Round weights that are quantized already a second time."),
]
Device = Annotated[str, typer.Option(help="Where to run: cpu or cuda.")]
ExpertsDevice = Annotated[
    str | None, typer.Option(help="cpu keeps the experts in host memory, and runs them there.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")]
Output = Annotated[
    str, typer.Option("--output", "-o", help="A folder, or a file whose name ends in .gguf.")
]
Force = Annotated[bool, typer.Option("--force", help="Replace a model that is there already.")]
Packed = Annotated[
    bool,
    typer.Option("--packed", help="In GGUF, true MXFP6 and MXFP8 blocks: not for stock llama.cpp."),
]
Proposal = Annotated[
    bool,
    typer.Option(
        "--mxfp6-proposal", help="Read GGUF's type ids 40 and 41 as MXFP6, not upstream's."
    ),
]
Target = Annotated[
    str, typer.Option(help="vllm or sglang: they want different keys for MXFP4 experts.")
]
Revision = Annotated[str | None, typer.Option(help="The model's branch, tag or commit on the Hub.")]
Token = Annotated[
    str | None, typer.Option(help="For a gated or private model; HF_TOKEN is the default.")
]
CacheDir = Annotated[str | None, typer.Option(help="Where downloads from the Hub are kept.")]


def parse_size(option: str, text: str) -> int:
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([kmgt]i?|)b?\s*", text.lower())
    if match is None:
        raise ValueError(f"{option} is {text!r}, but must be a size such as 900MB or 1.5GiB")
    return round(float(match[1]) * _UNITS[match[2]])
