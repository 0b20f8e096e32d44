"""`microscale convert`."""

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
) -> None:
    """Move a model to another container, keeping every value."""
    from ..checkpoints.loading import open_checkpoint
    from ..checkpoints.saving import check_target, write
    from ..checkpoints.transforms import dequantized
    from .progress import progress_bar, quiet_libraries

    path = check_target(output, force, packed)
    quiet_libraries()
    model = open_checkpoint(source, None, mxfp6_proposal)
    with progress_bar("Writing") as bar:
        report = write(dequantized(model) if dequantize else model, path, force, packed, bar)
    print(f"{output}: {report}")
