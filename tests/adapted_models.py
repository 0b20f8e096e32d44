"""Random peft adapters, and a check that `generate` applies them."""

import copy

import peft
import torch

import microscale as mx

IDS = torch.arange(3, 25).view(2, 11)


@torch.no_grad()
def assert_generates_as(model, other):
    out = mx.generate(model, IDS, 2, stop_token_ids=[])
    ids = torch.cat([IDS, torch.tensor(out.token_ids)], 1)
    best = other(ids[:, :-1]).logits[:, -2:].log_softmax(-1).max(-1)
    assert out.token_ids == best.indices.tolist()
    torch.testing.assert_close(torch.tensor(out.logprobs), best.values, rtol=0, atol=3e-4)


def adapted(model, *configs):
    """Adapters with random weights, all active, which are the same for a model and its twin."""
    tuned = peft.get_peft_model(model, copy.deepcopy(configs[0]), "0")
    for index, config in enumerate(configs[1:], 1):
        tuned.add_adapter(str(index), copy.deepcopy(config))
    tuned.base_model.set_adapter(list(map(str, range(len(configs)))))
    generator = torch.Generator().manual_seed(2)
    for name, values in tuned.named_parameters():
        if "lora_" in name or "modules_to_save" in name:
            values.data.copy_(0.2 * torch.randn(values.shape, generator=generator))
    return tuned.eval()
