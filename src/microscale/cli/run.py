"""`microscale run`."""

import contextlib
import functools
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

from . import options
from .startup import import_transformers_lightly
from .text import clean_text, read_text


def run(
    model: options.Model,
    prompt: Annotated[
        str | None,
        typer.Argument(
            help="Put in the model's chat template, if it has one. - reads standard input. Leave "
            "out to chat."
        ),
    ] = None,
    file: Annotated[
        Path | None, typer.Option(help="A UTF-8 file: the prompt, or text to put after it.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    stop: Annotated[
        list[str] | None, typer.Option(help="A string that ends the answer; repeatable.")
    ] = None,
    adapter: Annotated[
        str | None, typer.Option(help="A LoRA adapter: its folder, or its name on the Hub.")
    ] = None,
    recipe: options.Recipe = None,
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
    min_p: Annotated[
        float, typer.Option(help="Leave out tokens less likely than this times the likeliest.")
    ] = 0.0,
    repetition_penalty: Annotated[
        float, typer.Option(help="Above 1, makes tokens that have been used less likely.")
    ] = 1.0,
    seed: Annotated[
        int | None, typer.Option(min=0, max=2**63 - 1, help="Makes sampling repeatable.")
    ] = None,
    device: options.Device = "cpu",
    experts_device: options.ExpertsDevice = None,
    expert_parallel: Annotated[
        bool, typer.Option("--expert-parallel", help="Under torchrun, share the experts out.")
    ] = False,
    mxfp6_proposal: options.Proposal = False,
    revision: options.Revision = None,
    token: options.Token = None,
    cache_dir: options.CacheDir = None,
) -> None:
    """Answer a prompt, or chat in the terminal."""
    if prompt is not None:
        prompt = read_text(None) if prompt == "-" else clean_text(prompt)
    if file is not None:
        prompt = "\n\n".join(filter(None, (prompt, read_text(file))))
    system = None if system is None else clean_text(system)
    if prompt is not None and not prompt.strip():
        raise ValueError("the prompt is empty; give some text to answer")
    if prompt is None and expert_parallel:
        raise ValueError("--expert-parallel needs a prompt, since only one rank could hear a chat")
    unused = {"--top-k": top_k, "--top-p": top_p != 1, "--min-p": min_p, "--seed": seed is not None}
    if not temperature and (names := [name for name, is_given in unused.items() if is_given]):
        warnings.warn(
            f"greedy decoding takes no notice of {' or '.join(names)}; add --temperature, such as "
            "0.7, to sample",
            stacklevel=1,
        )
    if device == "cpu" and not adapter and not expert_parallel:
        import_transformers_lightly()

    import torch

    from .. import checkpoints
    from ..models.distributed import serve_other_ranks
    from ..models.engine.scheduler import check_prompts
    from ..models.penalties import Penalties
    from ..models.sampling import Sampling
    from ..models.text.detokenizer import check_stops
    from ..parallel.communicator import process_group
    from ..verbs import refuse_offload_across_ranks
    from .chat import Conversation, Settings, chat, encode, opening
    from .loading import Loader
    from .progress import quiet_libraries

    sampling, penalties = Sampling(temperature, top_k, top_p, min_p), Penalties(repetition_penalty)
    settings = Settings(max_new_tokens, sampling, penalties, check_stops(stop), system)
    quiet_libraries()
    with contextlib.ExitStack() as stack:
        where: torch.device | str = device
        read = checkpoints.load_weights
        if expert_parallel:
            refuse_offload_across_ranks(device, experts_device)
            where = stack.enter_context(process_group(device))
            world = torch.distributed.group.WORLD
            read = functools.partial(checkpoints.load_expert_parallel, group=world)
        hub = checkpoints.HubOptions(revision, token, cache_dir)
        formats = (recipe, requantize, activation_format, kv_cache_format)
        adapters = [adapter] if adapter else []
        loader = Loader(
            model, *formats, where, mxfp6_proposal, hub, adapters, experts_device=experts_device
        )
        if prompt is not None:
            messages = [*opening(system), {"role": "user", "content": prompt}]
            check_prompts([encode(loader.tokenizer, messages)], loader.source.skeleton.config)
        loaded, facts = loader.load(read)
        if seed is not None:
            torch.manual_seed(seed)

        if expert_parallel:
            facts = f"rank {torch.distributed.get_rank()}: {facts}"
        if expert_parallel and torch.distributed.get_rank() > 0:  # only rank 0 runs the prompt
            print(facts, file=sys.stderr)
            serve_other_ranks(loaded)
            return
        conversation = Conversation(loaded, loader.tokenizer, settings)
        if prompt is None:
            print(facts, file=sys.stderr)
            chat(conversation)
        else:
            print(facts, conversation.answer(prompt), sep="\n", file=sys.stderr)
