"""`microscale run`."""

import contextlib
import functools
import sys
from typing import Annotated

import typer

from . import options
from .text import clean_text


def run(
    model: options.Model,
    prompt: Annotated[
        str | None,
        typer.Argument(help="Put in the model's chat template, if it has one. Leave out to chat."),
    ] = None,
    recipe: Annotated[str | None, typer.Option(help=options.RECIPE_HELP)] = None,
    requantize: options.Requantize = False,
    activation_format: options.FastActivationFormat = None,
    kv_cache_format: options.KvCacheFormat = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 256,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.0,
    top_k: Annotated[
        int | None, typer.Option(min=1, help="Sample among this many likeliest tokens.")
    ] = None,
    top_p: Annotated[
        float, typer.Option(help="Sample among the fewest tokens with this much probability.")
    ] = 1.0,
    seed: Annotated[
        int | None, typer.Option(min=0, max=2**63 - 1, help="Makes sampling repeatable.")
    ] = None,
    device: options.Device = "cpu",
    expert_parallel: Annotated[
        bool, typer.Option("--expert-parallel", help="Under torchrun, share the experts out.")
    ] = False,
    mxfp6_proposal: options.Proposal = False,
    revision: options.Revision = None,
    token: options.Token = None,
    cache_dir: options.CacheDir = None,
) -> None:
    """Answer a prompt, or chat in the terminal."""
    prompt = None if prompt is None else clean_text(prompt)
    if prompt is not None and not prompt.strip():
        raise ValueError("the prompt is empty; give some text to answer")
    if prompt is None and expert_parallel:
        raise ValueError("--expert-parallel needs a prompt, since only one rank could hear a chat")

    import torch

    from .. import checkpoints
    from ..models.distributed import serve_other_ranks
    from ..models.engine.options import check_cache_options, set_default_cache_format
    from ..models.engine.scheduler import check_prompts
    from ..models.generation import decoder_in_use
    from ..models.sampling import Sampling
    from ..models.summary import headline
    from ..parallel.communicator import process_group
    from ..verbs import open_to_load, prefers_mxint8
    from .chat import Conversation, chat, encode
    from .progress import progress_bar, quiet_libraries

    sampling = Sampling(temperature, top_k, top_p)
    check_cache_options(kv_cache_format)
    quiet_libraries()
    with contextlib.ExitStack() as stack:
        where: torch.device | str = device
        load = checkpoints.load_weights
        if expert_parallel:
            checkpoints.check_options(None, None, device, None)
            where = stack.enter_context(process_group(device))
            world = torch.distributed.group.WORLD
            load = functools.partial(checkpoints.load_expert_parallel, group=world)
        is_default = activation_format is None
        source, activation_format = open_to_load(
            model,
            recipe,
            where,
            activation_format=activation_format,
            requantize=requantize,
            mxfp6_proposal=mxfp6_proposal,
            hub=checkpoints.HubOptions(revision, token, cache_dir),
            advises=True,
        )
        tokenizer = source.tokenizer()
        if prompt is not None:
            prompt_ids = encode(tokenizer, [{"role": "user", "content": prompt}])
            check_prompts([prompt_ids], source.skeleton.config)
        is_default = is_default and prefers_mxint8(source, where)
        activation_format = "mxint8" if is_default else activation_format
        with progress_bar(f"Loading {model}") as progress:
            loaded = load(source, activation_format, where, progress=progress)
        set_default_cache_format(loaded, kv_cache_format)
        if seed is not None:
            torch.manual_seed(seed)

        facts = f"{headline(loaded)}; decoder: {decoder_in_use(loaded)}"
        if is_default:
            facts += f"\n{options.ROUNDS_BY_DEFAULT}"
        if expert_parallel:
            facts = f"rank {torch.distributed.get_rank()}: {facts}"
        if expert_parallel and torch.distributed.get_rank() > 0:  # only rank 0 runs the prompt
            print(facts, file=sys.stderr)
            serve_other_ranks(loaded)
            return
        conversation = Conversation(loaded, tokenizer, max_new_tokens, sampling)
        if prompt is None:
            print(facts, file=sys.stderr)
            chat(conversation)
        else:
            print(facts, conversation.answer(prompt), sep="\n", file=sys.stderr)
