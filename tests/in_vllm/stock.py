"""Runs vLLM's own compressed-tensors code without its GPU kernels.

vLLM parses the configuration, creates the parameters and loads them. Then its own dequantizers
expand them, and float matmuls take the kernels' place.
"""

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
    compressed_tensors_wNa16,
)
from vllm.model_executor.layers.quantization.online.requantization import (
    skip_checkpoint_backend_selection,
)
from vllm.model_executor.layers.quantization.utils.mxfp4_utils import dequantize_mxfp4_e8m0
from vllm.model_executor.layers.quantization.utils.mxfp8_utils import dequant_mxfp8_to_bf16
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import dequantize_to_dtype
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    unpack_quantized_values_into_int32,
)
from vllm.scalar_type import scalar_types


def _int8(layer):
    kind = scalar_types.uint8b128
    codes = unpack_quantized_values_into_int32(layer.weight_packed.data, kind, packed_dim=1)
    return (codes - kind.bias) * layer.weight_scale.repeat_interleave(32, 1)


def _nvfp4(layer):
    scales = layer.weight_scale.data, layer.weight_global_scale
    return dequantize_to_dtype(layer.weight.data, *scales, torch.float32, 16, swizzle=False)


_LINEAR_DECODERS = {
    "W4A4Mxfp4": lambda x: dequantize_mxfp4_e8m0(x.weight, x.weight_scale, torch.float32),
    "W8A8Mxfp8": lambda x: dequant_mxfp8_to_bf16(x.weight, x.weight_scale),
    "W4A4Fp4": _nvfp4,
    "WNA16": _int8,
}


class _LinearKernel:
    def __init__(self, *arguments, **options):
        pass

    def process_weights_after_loading(self, layer):
        scheme = type(layer.scheme).__name__.removeprefix("CompressedTensors")
        self.weight = _LINEAR_DECODERS[scheme](layer).float()

    def apply_weights(self, layer, x, bias=None):
        return torch.nn.functional.linear(x, self.weight, bias)


class _ExpertsKernel:
    """Methods to put into any of vLLM's classes for experts."""

    def process_weights_after_loading(self, layer):
        layer.orig_dtype = torch.float32
        if layer.w2_weight_scale.dtype == torch.uint8 and hasattr(layer, "w2_weight"):
            pairs = (
                (layer.w13_weight, layer.w13_weight_scale),
                (layer.w2_weight, layer.w2_weight_scale),
            )
            self.stacks = [dequant_mxfp8_to_bf16(*pair).float() for pair in pairs]
        else:
            _, *runs = zip(*self.dequantize_weight(layer), strict=True)
            self.stacks = [torch.cat(own).float() for own in runs]

    def get_fused_moe_quant_config(self, layer):
        return None

    def apply(self, layer, x, topk_weights, topk_ids, **shared):
        routing, out = (topk_weights, topk_ids), torch.empty_like(x)
        torch.ops._C.cpu_fused_moe(out, x, *self.stacks, None, None, *routing, False, "silu", "")
        return out


def replace_kernels(monkeypatch):
    config = compressed_tensors.CompressedTensorsConfig
    choose = config.get_quant_method

    def get_quant_method(self, layer, prefix):
        with skip_checkpoint_backend_selection():
            method = choose(self, layer, prefix)
        is_linear = isinstance(method, compressed_tensors.CompressedTensorsLinearMethod)
        if not is_linear and not isinstance(layer, RoutedExperts):
            return method
        create = method.create_weights

        def create_weights(*arguments, **options):
            with skip_checkpoint_backend_selection():
                create(*arguments, **options)
            if is_linear:
                layer.scheme.kernel = _LinearKernel()

        method.create_weights = create_weights
        if not is_linear:
            for name in ("process_weights_after_loading", "get_fused_moe_quant_config", "apply"):
                monkeypatch.setattr(type(method), name, getattr(_ExpertsKernel, name))
            monkeypatch.setattr(type(method), "is_monolithic", False)
        return method

    monkeypatch.setattr(config, "get_quant_method", get_quant_method)
    monkeypatch.setattr(
        compressed_tensors_wNa16, "choose_mp_linear_kernel", lambda *_, **__: _LinearKernel
    )
