"""GRPO on SmolLM2-135M-Instruct, sampling from a quantized copy of the policy.

The task is one-digit addition, answered with the number alone. It needs `microscale[trl]`:

    python examples/grpo.py --quantization mxfp8
"""

import itertools
import json
import re
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig

from microscale.rollout.trl import GRPOTrainer

MOST_TOKENS = 6
# transformers 5.23 renamed this setting.
IS_RENAMED = hasattr(GRPOConfig, "activation_checkpointing")
CHECKPOINTING = "activation_checkpointing" if IS_RENAMED else "gradient_checkpointing"


def additions() -> Dataset:
    return Dataset.from_list(
        [
            {"prompt": f"Question: What is {a} + {b}?\nAnswer:", "total": a + b}
            for a, b in itertools.product(range(10), repeat=2)
        ]
    )


def right_sum(completions: list[str], total: list[int], **_: Any) -> list[float]:
    """1 if the first number in the reply is the sum."""
    numbers = [re.search(r"\d+", completion) for completion in completions]
    return [float(n is not None and int(n[0]) == t) for n, t in zip(numbers, total, strict=True)]


def number_alone(completions: list[str], **_: Any) -> list[float]:
    """1 if the reply's first line is a number and nothing else."""
    return [float(bool(re.match(r" ?\d+\.?(\n|$)", completion))) for completion in completions]


class Report(TrainerCallback):
    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if "reward" in logs:
            k3 = f"  k3 {logs['rollout/k3_kl']:.1e}" if "rollout/k3_kl" in logs else ""
            print(f"step {state.global_step:3}  reward {logs['reward']:.2f}{k3}", file=sys.stderr)


def main(
    quantization: Annotated[str, typer.Option(help="A recipe, or none.")] = "mxfp8",
    straight_through: Annotated[bool, typer.Option(help="Train through the quantizer.")] = False,
    steps: int = 40,
    seed: int = 0,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    log: Annotated[Path | None, typer.Option(help="Gets each step's metrics as JSON.")] = None,
) -> None:
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            model_init_kwargs={"dtype": torch.float32},
            bf16=False,
            use_cpu=not torch.cuda.is_available(),
            per_device_train_batch_size=16,
            num_generations=4,
            max_completion_length=MOST_TOKENS,
            max_steps=steps,
            learning_rate=4e-6,
            vllm_importance_sampling_mode="token_truncate",
            vllm_importance_sampling_clip_max=2.0,
            seed=seed,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            reward_weights=[0.5, 0.5],
            **{CHECKPOINTING: False},
        )
        trainer = GRPOTrainer(
            model,
            [right_sum, number_alone],
            config,
            additions(),
            callbacks=[Report()],
            quantization=None if quantization == "none" else quantization,
            straight_through=straight_through,
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()

    history = [entry for entry in trainer.state.log_history if "reward" in entry]
    rewards, span = [entry["reward"] for entry in history], max(steps // 8, 1)
    first, last = sum(rewards[:span]) / span, sum(rewards[-span:]) / span
    print(f"mean reward: {first:.2f} in the first {span} steps, {last:.2f} in the last {span}")
    if log is not None:
        log.write_text(json.dumps(history, indent=1))


if __name__ == "__main__":
    typer.run(main)
