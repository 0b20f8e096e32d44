"""`microscale convert`."""

import functools
from typing import Annotated

import typer

from . import options


def convert(
    source: options.Model,
    output: options.Output,
    dequantize: Annotated[
        bool, typer.Option("--dequantize", help="Expand every weight to bfloat16.")
    ] = False,
    packed: options.Packed = False,
    force: options.Force = False,
    mxfp6_proposal: options.Proposal = False,
    target: options.Target = "vllm",
    revision: options.Revision = None,
    token: options.Token = None,
    cache_dir: options.CacheDir = None,
) -> None:
    """Move a model to another container, keeping every value."""
    from .. import checkpoints
    from .progress import progress_bar, quiet_libraries

    place = checkpoints.check_target(output, force, packed, target)
    quiet_libraries()
    hub = checkpoints.HubOptions(revision, token, cache_dir)
    model = checkpoints.open_checkpoint(source, None, mxfp6_proposal, hub, to_gguf=place.is_gguf)
    checkpoints.refuse_lossy_overwrite(place, model, model.left_out)
    if dequantize:
        before_rounding = functools.partial(checkpoints.refuse_lossy_overwrite, place, model)
        model = checkpoints.dequantized(model, before_rounding)
    with progress_bar("Writing") as bar:
        report = checkpoints.write(model, place, bar)
    print(f"{output}: {report}")
