"""What every architecture of the zoo must pass, held against stock transformers.

Weights are told apart here by their names, which microscale never does.
"""

import copy
import functools
import re

import pytest
import torch
import zoo
from torch import nn

import microscale as mx
from microscale import rollout

RECIPE = "mxfp4_moe"
# Equal prompts share a prefill, whose cache is then copied.
PROMPTS = [[5, 17, 40], [*range(60, 150, 7)], [9, 8, 31, 77, 6, 12], [5, 17, 40]]
NEW_TOKENS = 4
CONTEXT = 96  # This is also the length of a window, when comparing and calibrating.
TEXT = torch.randint(3, 200, (1, CONTEXT), generator=torch.Generator().manual_seed(0))

# For each type that is refused: words that the error must hold, and the cause for the docs.
REFUSED = {
    "diffusion_gemma": (
        "diffusion_gemma.*next token",
        "it denoises blocks of tokens, and does not predict the next one",
    ),
    "doge": (
        "no fused experts",
        "with `is_moe`, each expert is one row of an embedding, so no `_moe` recipe applies",
    ),
    "qwen3_omni_moe": (
        "qwen3_omni_moe.*next token",
        "it chains a thinker and a talker, with no forward pass of its own",
    ),
}

_EXPERTS = r"\.experts\.((gate_up|up|down)_proj|mlp\.(w1|v1|w2))$|\.(in|out)put_linear\.weight$"
_SPARSITY = ("index_topk", "index_topk_blocks", "indexer_budget")
_ROUTER = r"\.(router|gate|shared_expert_gate)\."


def _short(name):
    """A name that is the same in a whole model and in its text class."""
    return re.sub(r"^(thinker\.|model\.|language_model\.)+", "", name)


def _tensors(model):
    return {_short(name): tensor for name, tensor in model.state_dict().items()}


def _is_experts(name, weight):
    is_dense = weight.ndim == 2 and name.endswith("_linear.weight")
    return bool(re.search(_EXPERTS, name)) and not is_dense


def _in_tower(model, name):
    is_whole = model.config.get_text_config() is not model.config
    return is_whole and not re.search(r"language_model\.|lm_head\.", name)


def _rounded(name, weight):
    """The values that the recipe gives a weight. Blocks run along the axis that is summed over."""
    if not _is_experts(name, weight):
        return mx.dequantize(mx.quantize(weight, "mxint8"))
    is_down = re.search("down_proj|w2|output_linear", name)
    if weight.shape[-1 if is_down else -2] == zoo.HIDDEN:
        return mx.dequantize(mx.quantize(weight.mT, "mxfp4")).mT
    return mx.dequantize(mx.quantize(weight, "mxfp4"))


def _is_kept(name, tensor, held):
    if name not in held or held[name].dtype != tensor.dtype:
        return False
    if name.endswith("gate_up_proj_bias"):  # Its order follows the packed rows'.
        return torch.equal(held[name].sort().values, tensor.sort().values)
    return torch.equal(held[name], tensor)


def _kl(original, model):
    """The divergence at each token of TEXT."""
    p, q = (m(input_ids=TEXT).logits[0].double().log_softmax(-1) for m in (original, model))
    return (p.exp() * (p - q)).sum(-1)


def _assert_same_logits(model, twin):
    expected = zoo.logits(twin)
    tolerance = 2e-4 * float(expected.std())
    torch.testing.assert_close(zoo.logits(model), expected, rtol=0, atol=tolerance)


def _greedy(twin, prompt):
    own = twin.generate(
        input_ids=torch.tensor([prompt]),
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        eos_token_id=None,
        return_dict_in_generate=True,
        output_logits=True,
    )
    logprobs = torch.cat(own.logits).log_softmax(-1).amax(-1)
    return own.sequences[0, len(prompt) :].tolist(), logprobs.tolist()


def _check_generation(generate, twin):
    """The twin decodes each prompt alone. The second prompt stops early, and leaves the batch."""
    expected = [_greedy(twin, prompt) for prompt in PROMPTS]
    stop = expected[1][0][1]
    generation = generate(PROMPTS, NEW_TOKENS, stop_token_ids=[stop])
    for index, (ids, logprobs) in enumerate(expected):
        end = ids.index(stop) + 1 if stop in ids else None
        assert generation.token_ids[index] == ids[:end]
        assert generation.logprobs[index] == pytest.approx(logprobs[:end], abs=2e-4)
    return generation


class Trial:
    """One architecture, saved by stock transformers. Each name in STEPS is a method."""

    STEPS = ("load", "logits", "generate", "save", "compare", "gptq", "rollout", "bfloat16")

    def __init__(self, model_type, folder, **changes):
        changes["max_position_embeddings"] = CONTEXT
        self._build = functools.partial(zoo.build, model_type, **changes)
        self.original = self._build()
        self.source, self.saved = folder / "a", folder / "b"
        self.original.save_pretrained(self.source)

    @functools.cached_property
    def model(self):
        return mx.load(self.source, RECIPE)

    @functools.cached_property
    def packed(self):
        """The original's parameters that the loaded model no longer holds as floats."""
        floats = {_short(name) for name, _ in self.model.named_parameters(remove_duplicate=False)}
        return {name for name, _ in self.original.named_parameters() if _short(name) not in floats}

    @functools.cached_property
    def twin(self):
        return self._twin_of(self.original)

    def _twin_of(self, model):
        twin = copy.deepcopy(model)
        for name in self.packed:
            twin.get_parameter(name).copy_(_rounded(name, model.get_parameter(name)))
        return twin

    def load(self):
        """Experts and plain layers are packed. Routers, towers and vectors keep their values."""
        experts, held = set(), _tensors(self.model)
        for name, weight in self.original.named_parameters():
            owner = type(self.original.get_submodule(name.rpartition(".")[0]))
            if weight.ndim < 2 or _in_tower(self.original, name) or re.search(_ROUTER, name):
                assert name not in self.packed, f"{name} is packed or lost"
            elif _is_experts(name, weight):
                experts.add(name)
            elif owner in (nn.Linear, nn.Embedding):
                assert name in self.packed, f"{name} is not packed"
        assert experts, "the tiny model has no experts"
        assert experts <= self.packed, f"{min(experts - self.packed)} is not packed"
        tied = {self.original.get_parameter(name).data_ptr() for name in self.packed}
        for name, tensor in _tensors(self.original).items():
            assert tensor.data_ptr() in tied or _is_kept(name, tensor, held), name
        # The codes take 4 to 8 bits for a weight, so no float copy can hide among the buffers.
        count = sum(self.original.get_parameter(name).numel() for name in self.packed)
        assert (
            self.model.get_memory_footprint() < self.original.get_memory_footprint() - 2.9 * count
        )

    def logits(self):
        _assert_same_logits(self.model, self.twin)

    def generate(self):
        _check_generation(functools.partial(mx.generate, self.model), self.twin)

    def save(self):
        mx.save(self.model, self.saved)
        again = mx.load(self.saved)
        assert type(again) is type(self.model)
        torch.testing.assert_close(again.state_dict(), self.model.state_dict(), rtol=0, atol=0)
        assert torch.equal(zoo.logits(again), zoo.logits(self.model))

    def compare(self):
        (result,) = mx.compare(self.source, [RECIPE], TEXT)
        assert result.kl == pytest.approx(float(_kl(self.original, self.model).mean()), rel=1e-3)
        assert 0 <= result.routing_changed < 0.5

    def gptq(self):
        """On its own calibration text, GPTQ must do better than searched scales, which gain 10%.

        A token that is rerouted, or that attends to other keys, errs by chance. So the median is
        taken, and sparse attention is widened to the whole text.
        """
        config, folder = self.original.config.get_text_config(), self.source.with_name("e")
        wide = {name: CONTEXT for name in _SPARSITY if getattr(config, name, None)}
        original = self._build(**wide)
        original.save_pretrained(folder)
        for recipe, share in ((mx.Recipe(experts="mxfp4"), 0.75), ("mxfp4", 0.9)):
            nearest = mx.load(folder, recipe)
            model = mx.load(folder, recipe, method="gptq", calibration=TEXT)
            assert model.state_dict().keys() == nearest.state_dict().keys()
            before, after = (float(_kl(original, each).median()) for each in (nearest, model))
            assert after < share * before, f"the KL went from {before} to {after}"

    def rollout(self):
        engine, policy = rollout.Engine(self.source, RECIPE), copy.deepcopy(self.original)
        generator = torch.Generator().manual_seed(1)
        for weight in policy.parameters():
            weight += 0.03 * torch.randn(weight.shape, generator=generator)
        engine.update_weights(policy.named_parameters())
        twin, held = self._twin_of(policy), _tensors(engine.model)
        for name, weight in policy.named_parameters():
            assert name in self.packed or _is_kept(_short(name), weight, held), name
        _assert_same_logits(engine.model, twin)
        out = _check_generation(engine.generate, twin)
        for prompt, new, experts in zip(PROMPTS, out.token_ids, out.routed_experts, strict=True):
            assert len(experts) == len(prompt) + len(new) - 1

    def bfloat16(self):
        """Published models are bfloat16, with some weights that transformers keeps in float32."""
        folder, saved = self.source.with_name("c"), self.source.with_name("d")
        config = copy.deepcopy(self.original.config)
        stock = type(self.original).from_pretrained(
            self.source, config=config, dtype=torch.bfloat16
        )
        stock.save_pretrained(folder)
        model = mx.load(folder, RECIPE, dtype=torch.bfloat16)
        held = _tensors(model)
        for name, weight in stock.named_parameters():
            if name not in self.packed:
                assert _is_kept(_short(name), weight, held), name
        assert _kl(self._twin_of(stock), model).median() < 0.01
        generation = mx.generate(model, PROMPTS, NEW_TOKENS, stop_token_ids=[])
        mx.save(model, saved)
        again = mx.load(saved)
        torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
        assert mx.generate(again, PROMPTS, NEW_TOKENS, stop_token_ids=[]) == generation


@torch.no_grad()
def check(model_type, folder, **changes):
    """Runs every step, or checks the refusal. Returns the type's row in the docs' table."""
    if model_type in REFUSED:
        words, cause = REFUSED[model_type]
        zoo.build(model_type).save_pretrained(folder)
        with pytest.raises(ValueError, match=words):
            mx.load(folder, RECIPE)
        return f"| `{model_type}` | | | Refused: {cause} |"
    trial = Trial(model_type, folder, **changes)
    for step in Trial.STEPS:
        getattr(trial, step)()
    names = (name for name, _ in trial.original.named_parameters())
    towers = "yes" * any(_in_tower(trial.original, name) for name in names)
    return f"| `{model_type}` | `{type(trial.model).__name__}` | {towers} | Passes |"
