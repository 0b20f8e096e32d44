"""TRL's GRPO trainer with a quantized sampler. No other module uses TRL's private names."""

import contextlib
import time
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import trl
from torch import Tensor

from ..models.recipe import RecipeLike, to_recipe
from . import training
from .engine import Engine
from .metrics import mismatch
from .unmerged import frozen_packed_weights

__all__ = ["GRPOTrainer"]

# TRL logs this metric only if it has applied importance weights to the loss.
_IMPORTANCE_METRIC = "sampling/importance_sampling_ratio/mean"
_NEUTRAL_SETTINGS: dict[str, tuple[Any, ...]] = {
    "use_vllm": (False,),
    "use_transformers_continuous_batching": (False,),
    "min_p": (None, 0),
    "repetition_penalty": (None, 1),
    "generation_kwargs": (None, {}),
}


class GRPOTrainer(trl.GRPOTrainer):  # type: ignore[misc]
    """TRL's GRPO trainer, but sampling its completions from a quantized copy of the policy.

    It takes the arguments of `trl.GRPOTrainer` and those below. GRPOConfig's
    `vllm_importance_sampling_*` settings control how the loss corrects for the sampler's error.
    `mismatch`'s distances, `sync_seconds` and `sample_seconds` are logged under `rollout/`.

    Args:
        quantization: The sampler's recipe. None leaves sampling to TRL.
        straight_through: Trains with weights fake-quantized by the sampler's recipe.
        dither: Applies `rollout.dither` to the policy, if the sampler quantizes what it trains.
    """

    def __init__(
        self,
        *arguments: Any,
        quantization: RecipeLike | None = "mxfp8",
        straight_through: bool = False,
        dither: bool = True,
        **options: Any,
    ) -> None:
        recipe = None if quantization is None else to_recipe(quantization)
        if recipe is None and straight_through:
            raise ValueError("straight_through needs a recipe; set quantization as well")
        if recipe is not None:
            _check_settings(arguments[2] if len(arguments) > 2 else options.get("args"))
        super().__init__(*arguments, **options)
        self.engine: Engine | None = None
        self._synced_step: int | None = None
        self._straight_through = recipe if straight_through else None
        if recipe is None:
            return
        if self.rollout_func is not None:
            raise ValueError("rollout_func would do the sampling; set quantization=None")
        _check_sharding(self.accelerator.state)
        if dither and not frozen_packed_weights(self.model):
            training.dither(self.model)
        dtype = torch.bfloat16 if self.args.bf16 else torch.float16 if self.args.fp16 else None
        self.engine = Engine(self.model, recipe, self.accelerator.device, dtype)
        with self._running():
            pass  # Entering fails early if the model cannot be trained straight-through.

    def train(self, *arguments: Any, **options: Any) -> Any:
        with self._running():
            return super().train(*arguments, **options)

    def evaluation_loop(self, *arguments: Any, **options: Any) -> Any:
        with self._running():
            return super().evaluation_loop(*arguments, **options)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        self._synced_step = None  # Resuming can change the weights without changing the step.
        # Clear the recipe until exit, so that an evaluation inside training adds no second hook.
        recipe, self._straight_through = self._straight_through, None
        try:
            with (
                training.straight_through(self.model, recipe) if recipe else contextlib.ExitStack()
            ):
                yield
        finally:
            self._straight_through = recipe

    def _generate_single_turn(
        self, prompt_ids: list[list[int]], images: Any, *arguments: Any, **options: Any
    ) -> Any:
        if self.engine is None:
            return super()._generate_single_turn(prompt_ids, images, *arguments, **options)
        if images:
            raise ValueError("the prompts hold images, but the engine samples from text alone")
        start = time.perf_counter()
        if self._synced_step != self.state.global_step:
            self.engine.update_weights(self.model.named_parameters())
            self._synced_step = self.state.global_step
        synced = time.perf_counter()
        sampled = self.engine.generate(
            prompt_ids,
            self.max_completion_length or 1 << 40,
            self.temperature,
            self.eos_token_ids,
            top_k=self.top_k if (self.top_k or 0) > 0 else None,
            top_p=self.top_p,
            routed_experts=False,
        )
        self._record(sync_seconds=synced - start, sample_seconds=time.perf_counter() - synced)
        return sampled.token_ids, sampled.logprobs, None

    def _get_per_token_logps_and_entropies(self, *arguments: Any, **options: Any) -> Any:
        found = super()._get_per_token_logps_and_entropies(*arguments, **options)
        self._latest_logprobs = found[0].detach()
        return found

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        if self.engine is None:
            return super()._compute_loss(model, inputs)
        # TRL applies importance correction only when use_vllm is set.
        self.use_vllm = True
        try:
            loss = super()._compute_loss(model, inputs)
        finally:
            self.use_vllm = False
        if self.vllm_importance_sampling_correction:
            if _IMPORTANCE_METRIC not in self._current:
                raise RuntimeError(f"TRL {trl.__version__} skipped importance correction; use 1.20")
            if self._current[_IMPORTANCE_METRIC][-1] < 0.5:
                warnings.warn(
                    "importance correction discards most of the gradient, as the sequence modes do "
                    "on long completions; set vllm_importance_sampling_mode='token_truncate'",
                    stacklevel=1,
                )

        # When a batch is reused, old_per_token_logps come from the weights that sampled it.
        train = inputs.get("old_per_token_logps", self._latest_logprobs)
        mask = inputs["completion_mask"] * inputs.get("tool_mask", 1)
        columns = (train, inputs["sampling_per_token_logps"], mask)
        rows = torch.stack([column.float() for column in columns], 2)
        rows = self.accelerator.gather(self.accelerator.pad_across_processes(rows, dim=1))
        if rows[..., 2].any():
            # Leave out the rollout_is_ metrics, since TRL logs the weights that it applies.
            metrics = mismatch(*rows.unbind(2))
            self._record(**{k: v for k, v in metrics.items() if not k.startswith("rollout_is_")})
        return loss

    @property
    def _current(self) -> dict[str, list[float]]:
        return self._metrics["train" if self.model.training else "eval"]

    def _record(self, **metrics: float) -> None:
        for name, value in metrics.items():
            self._current[f"rollout/{name}"].append(value)


def _check_sharding(state: Any) -> None:
    """FSDP1 and ZeRO-3 give each rank flat pieces of parameters, which cannot be quantized."""
    fsdp, deepspeed = (getattr(state, f"{name}_plugin", None) for name in ("fsdp", "deepspeed"))
    if fsdp is not None and fsdp.fsdp_version != 2:
        raise ValueError(
            "the quantized sampler cannot gather FSDP1's weights; set fsdp_version to 2, or "
            "quantization=None"
        )
    if deepspeed is not None and deepspeed.zero_stage == 3:
        raise ValueError(
            "the quantized sampler cannot gather ZeRO-3's weights; use stage 2 or FSDP2, or set "
            "quantization=None"
        )


def _check_settings(config: Any) -> None:
    for setting, neutral in _NEUTRAL_SETTINGS.items():
        if (value := getattr(config, setting, neutral[0])) not in neutral:
            raise ValueError(
                f"{setting} is {value!r}, which the quantized sampler cannot honour; "
                "leave it out, or set quantization=None"
            )
    if (
        getattr(config, "loss_type", None) == "vespo"
        and config.vllm_importance_sampling_correction
        and not config.vllm_importance_sampling_mode.startswith("token")
    ):
        raise ValueError("the vespo loss needs vllm_importance_sampling_mode='token_truncate'")
