"""`microscale run`."""

import sys
import time
from typing import Annotated, Any

import typer

from . import options


def run(
    model: options.Model,
    prompt: Annotated[str, typer.Argument(help="Put in the model's chat template, if it has one.")],
    recipe: Annotated[str | None, typer.Option(help=options.RECIPE_HELP)] = None,
    activation_format: options.ActivationFormat = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 256,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.0,
    seed: Annotated[
        int | None, typer.Option(min=0, max=2**63 - 1, help="Makes sampling repeatable.")
    ] = None,
    device: options.Device = "cpu",
    mxfp6_proposal: options.Proposal = False,
) -> None:
    """Load a model, packed by a recipe, and answer a prompt."""
    import torch
    from transformers import TextStreamer

    from ..checkpoints.loading import check_options, fill, open_checkpoint
    from ..models.generation import check_sampling, stream
    from ..models.summary import headline
    from .progress import progress_bar, quiet_libraries

    if not prompt.strip():
        raise ValueError("the prompt is empty; give some text to answer")
    check_sampling(max_new_tokens, temperature)
    checked = check_options(recipe, activation_format, device, None)
    quiet_libraries()
    source = open_checkpoint(model, None, mxfp6_proposal)
    tokenizer = source.tokenizer()
    prompt_ids = _encode(tokenizer, prompt)
    with progress_bar(f"Loading {model}") as progress:
        loaded = fill(source, checked, activation_format, device, progress)

    printer = TextStreamer(tokenizer, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    times = [time.perf_counter()]
    for token in stream(loaded, [prompt_ids], max_new_tokens, temperature, None, seed):
        times.append(time.perf_counter())
        printer.put(torch.tensor([token.id]))
    printer.end()

    speeds = [f"prompt: {_speed(len(prompt_ids), times[1] - times[0])}"]
    if len(times) > 2:  # the first new token comes with the prompt
        speeds.append(f"decoding: {_speed(len(times) - 2, times[-1] - times[1])}")
    print(headline(loaded), "; ".join(speeds), sep="\n", file=sys.stderr)


def _encode(tokenizer: Any, prompt: str) -> list[int]:
    if tokenizer.chat_template is None:
        return list(tokenizer(prompt)["input_ids"])
    chat = [{"role": "user", "content": prompt}]
    try:
        encoded = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)
    except Exception as error:  # a template is a program, and can raise anything
        raise ValueError(f"the model's chat template fails ({error}); mend it") from error
    return list(encoded["input_ids"])


def _speed(tokens: int, seconds: float) -> str:
    return f"{tokens} tokens at {tokens / seconds:.1f} tokens/s"
