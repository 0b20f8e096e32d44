"""Fine-tunes LoRA adapters on a model's packed experts, and reports the loss and the peak memory.

    python benchmarks/finetune_experts.py TEXT_FILE

The text is cut into windows. The last few are held out, and each step trains on one of the others.
"""

import argparse
import resource
import sys
from pathlib import Path

import peft
import torch
import transformers

import microscale as mx

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--recipe", default="mxfp4_moe")
    parser.add_argument("--window", type=int, default=256, help="tokens in a window")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--held-out", type=int, default=4, help="windows that are not trained on")
    parser.add_argument("--rank", type=int, default=4)
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    return parser.parse_args()


@torch.no_grad()
def mean_loss(model: torch.nn.Module, windows: torch.Tensor) -> float:
    model.eval()
    return sum(model(ids, labels=ids).loss.item() for ids in windows.split(1)) / len(windows)


def peak_gigabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def main() -> None:
    options = parse_arguments()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(options.text.read_text(encoding="utf-8")).input_ids)
    needed = (options.steps + options.held_out) * options.window
    if len(tokens) < needed:
        sys.exit(f"{options.text} has {len(tokens)} tokens; give {needed}, or lower --steps")
    windows = tokens.unfold(0, options.window, options.window)
    torch.manual_seed(0)
    order = torch.randperm(len(windows) - options.held_out)[: options.steps]
    sets = {"trained": windows[order], "held-out": windows[-options.held_out :]}

    config = peft.LoraConfig(
        r=options.rank, lora_alpha=2 * options.rank, target_modules=[], target_parameters=EXPERTS
    )
    model = peft.get_peft_model(mx.load(options.model, options.recipe, dtype=torch.float32), config)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    trained = [values for values in model.parameters() if values.requires_grad]
    optimizer = torch.optim.AdamW(trained, options.learning_rate)
    before = {name: mean_loss(model, ids) for name, ids in sets.items()}

    model.train()
    for step, ids in enumerate(sets["trained"].split(1), 1):
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}, {peak_gigabytes():.2f} GB", file=sys.stderr)

    print(f"trained parameters: {sum(values.numel() for values in trained):,}")
    for name, ids in sets.items():
        print(
            f"loss on {len(ids)} {name} windows: {before[name]:.3f} -> {mean_loss(model, ids):.3f}"
        )
    print(f"peak resident memory: {peak_gigabytes():.2f} GB")


if __name__ == "__main__":
    main()
