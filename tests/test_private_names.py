"""The private names of torch and transformers that we rely on still mean what we take them to.

A failure here, after an upgrade, names the function of ours that needs mending.
"""

import ast
import inspect
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from tiny_models import tiny
from torch import nn
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import microscale
from microscale import torch_private, transformers_private


def test_recording():
    seen = [torch_private.is_recording()]

    def look(x):
        seen.append(torch_private.is_recording())
        return x + 1

    with FlopCounterMode(display=False):
        look(1)
    torch.vmap(look)(torch.ones(2))
    torch.jit.trace(look, torch.ones(2), check_trace=False)
    assert seen == [False, True, True, True]


def test_forward_gradients():
    with forward_ad.dual_level():
        assert torch_private.has_forward_gradients()
    assert not torch_private.has_forward_gradients()


def test_tensors():
    x, y = torch.ones(4), torch.zeros(4)
    assert torch_private.is_zero_tensor(torch._efficientzerotensor(4))
    assert not torch_private.is_zero_tensor(y)
    assert torch_private.is_in_place(torch.ops.aten.mul_.Tensor)
    assert not torch_private.is_in_place(torch.ops.aten.mul.Tensor)
    assert torch_private.is_alias(x[1:], x) and not torch_private.is_alias(y, x)
    torch_private.copy_all([y], [x])
    assert y.tolist() == [1] * 4
    doubled = torch_private.tree_map_only(int, lambda n: 2 * n, {"a": [1, "b"], "c": (2,)})
    assert torch_private.tree_leaves(doubled) == [2, "b", 4]
    assert torch_private.tree_leaves.__module__ == torch_private.PYTREE_LOGGER
    with pytest.raises(TypeError, match="_scaled_grouped_mm"):  # it runs only on a GPU
        torch_private.scaled_grouped_mm()

    class Sub(torch.Tensor):
        pass

    with torch_private.without_subclass_dispatch():
        assert type(x.as_subclass(Sub) + 1) is torch.Tensor


def test_copy_on_write():
    x = torch.ones(4)
    address = x[1:].data_ptr()
    assert torch_private.make_copy_on_write(x)
    assert torch_private.address_of(x[1:]) == address and torch_private.is_copy_on_write(x)
    x.data.add_(1)
    assert not torch_private.is_copy_on_write(x) and x[1:].data_ptr() == address


def test_modules():
    original, other, calls = nn.BatchNorm1d(2), nn.Identity(), []
    handle = original.register_forward_pre_hook(hook := lambda *_: calls.append(1))
    torch_private.share_hooks(other, original)
    assert torch_private.forward_hooks(other) == [hook]
    other(0), handle.remove(), other(0)
    assert calls == [1]

    with nn.modules.module.register_module_forward_hook(hook):
        assert torch_private.has_global_hooks()
    assert not torch_private.has_global_hooks()
    torch_private.with_own_buffers(original).running_mean.add_(1)
    assert original.running_mean.tolist() == [0, 0]
    weight, vars(original)["weight"] = original.weight, None
    assert torch_private.registered_parameter(original, "weight") is weight


def test_a_groups_devices(on_ranks):
    def run(rank):
        assert "cpu" in torch_private.device_types(dist.group.WORLD)

    on_ranks(2, run)


def test_configurations():
    config = tiny("mixtral").config
    assert transformers_private.NAME_KEY in config.to_dict()
    assert transformers_private.attention_implementation(config) == "sdpa"
    assert transformers_private.with_eager_experts(config)._experts_implementation == "eager"
    assert config._experts_implementation != "eager"
    transformers_private.reset_loading_state(config, eager_experts=True)
    with torch.no_grad():  # the default implementation has no float64
        type(tiny("mixtral"))(config).double()(torch.tensor([[1, 2]]))


def test_registered_configurations(monkeypatch):
    mapping = transformers.CONFIG_MAPPING
    for key in ("llama", "new"):
        monkeypatch.setitem(mapping._extra_content, key, int)
    with transformers_private.with_stock_configs(mapping):
        assert (mapping["llama"], mapping["new"]) == (transformers.LlamaConfig, int)
    assert mapping["llama"] is int


def test_models():
    sizes = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    model = tiny("glm4_moe", **sizes)
    model.config.dtype = torch.bfloat16
    bias = "model.layers.1.mlp.gate.e_score_correction_bias"
    assert transformers_private.forced_dtype(model, bias) == torch.float32
    assert transformers_private.forced_dtype(model, "lm_head.weight") is None
    assert any("layers" in pattern for pattern in transformers_private.ignorable_keys(model))

    x = torch.randn(3, 16)
    found = transformers_private.experts_activation(model.model.layers[1].mlp.experts, x)
    torch.testing.assert_close(found, nn.functional.silu(x[:, :8]) * x[:, 8:])

    model.model.rotary_emb.inv_freq.zero_()
    transformers_private.forget_initialization(model)
    model.initialize_weights()
    assert model.model.rotary_emb.inv_freq[0] == 1


def test_the_flag_of_a_quantized_model_is_still_the_one_that_we_clear():
    assert "_is_quantized" in inspect.getsource(transformers.quantizers.base)


def test_caches():
    llama, minimax = tiny("llama"), tiny("minimax")
    assert transformers_private.makes_own_cache(minimax)
    assert transformers_private.is_stateful(tiny("recurrent_gemma"))
    assert not transformers_private.makes_own_cache(llama)
    assert not transformers_private.is_stateful(llama)


def test_ties():
    model = tiny("llama")
    head = model.lm_head.weight = nn.Parameter(torch.ones(131, 96))
    transformers_private.set_tied_keys(model, {})
    model.tie_weights()
    assert model.lm_head.weight is head


def test_no_other_module_reaches_into_torch():
    def is_private(node):
        tables = ("_buffers", "_modules", "_parameters", "_forward_hooks", "_forward_pre_hooks")
        is_table = node.attr in tables and ast.unparse(node.value) != "self"
        return is_table or re.fullmatch(r"torch(\.\w+)*\._[A-Za-z]\w*", ast.unparse(node))

    found = [
        f"{file.name}:{node.lineno}"
        for file in Path(microscale.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if file.name != "torch_private.py" and isinstance(node, ast.Attribute) and is_private(node)
    ]
    assert not found
