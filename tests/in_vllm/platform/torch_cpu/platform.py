from unittest import mock

import torch
from vllm.platforms.cpu import CpuPlatform


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        from . import layers, runner

        for module in (layers, runner):
            for name in module.__all__:
                setattr(torch.ops._C, name, getattr(module, name))

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return True  # The other runner needs triton-cpu.

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.compilation_config.custom_ops[:] = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):
            super().check_and_update_config(vllm_config)

    @classmethod
    def is_sleep_mode_available(cls):
        return True  # verl asks for it. vLLM's CPU worker then ignores the calls.
