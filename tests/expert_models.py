"""Models from the zoo, and float twins in which only the experts are rounded."""

import copy
import functools

import torch
import zoo

import microscale as mx

_TRANSPOSED = ("llama4_text", "ergo", "gpt_oss")
_built = functools.cache(zoo.build)


def build(architecture, **changes):
    if architecture == "llama4_text":  # Its own top-k of 1 would hide a wrong sum over choices.
        changes["num_experts_per_tok"] = 2
    return copy.deepcopy(_built(architecture, **changes))


def rounded(values, format="mxfp6"):
    return mx.dequantize(mx.quantize(values, format))


@torch.no_grad()
def twin(model, format="mxfp6"):
    """Rounds the experts, which it finds by name, along the axis that their matmuls sum over."""
    model = copy.deepcopy(model)
    for name, weight in model.named_parameters():
        if name.endswith("experts.mlp.w2"):
            weight = weight.unflatten(0, (zoo.EXPERTS, -1)).mT
        elif ".experts." in name and name.endswith("_proj"):
            weight = weight.mT if model.config.model_type in _TRANSPOSED else weight
        elif not name.endswith(("mlp.w1", "mlp.v1", "put_linear.weight")):
            continue
        weight.copy_(rounded(weight, format))
    return model
