"""`microscale quantize`."""

from typing import Annotated

import typer

from . import options


def quantize(
    model: options.Model,
    output: options.Output,
    recipe: Annotated[str, typer.Option(help=options.RECIPE_HELP)],
    activation_format: options.ActivationFormat = None,
    device: options.Device = "cpu",
    packed: options.Packed = False,
    force: options.Force = False,
) -> None:
    """Quantize a model and save it, one tensor at a time."""
    from ..checkpoints.loading import check_options, open_checkpoint
    from ..checkpoints.saving import check_target, write
    from ..checkpoints.transforms import quantized
    from .progress import progress_bar, quiet_libraries

    checked = check_options(recipe, activation_format, device, None)
    assert checked is not None
    path = check_target(output, force, packed)
    quiet_libraries()
    source = open_checkpoint(model)
    with progress_bar("Quantizing") as bar:
        report = write(quantized(source, checked, device), path, force, packed, bar)
    print(f"{output}: {report}")
