"""DeepGEMM's process-wide settings. Only the alignment changes a result."""

import operator
from dataclasses import dataclass

import torch

_HOPPER, _BLACKWELL = 9, 10


@dataclass
class _Settings:
    alignment: int = 128
    num_sms: int = 0  # 0 stands for all of them.
    tc_util: int = 0  # 0 stands for 100%.
    pdl: bool = False


_settings = _Settings()


def get_arch_major() -> int:
    """Returns the GPU's major compute capability. Without a GPU it is 9, for float32 scales."""
    try:
        return torch.cuda.get_device_capability()[0]
    except (AssertionError, RuntimeError):
        return _HOPPER


def packs_scales() -> bool:
    """Whether DeepGEMM's kernels for this device read E8M0 bytes that are packed in int32."""
    return get_arch_major() >= _BLACKWELL


def get_mk_alignment_for_contiguous_layout() -> int:
    """Returns the row alignment of each group's start when `use_psum_layout` is set."""
    return _settings.alignment


def set_mk_alignment_for_contiguous_layout(new_value: int) -> None:
    _settings.alignment = _at_least("the alignment", new_value, 1)


def get_theoretical_mk_alignment_for_contiguous_layout(expected_m: int | None = None) -> int:
    """Returns the alignment that DeepGEMM would choose. The GEMMs here need none."""
    if get_arch_major() != _BLACKWELL:
        return 128
    covering = (
        rows for rows in range(32, 224, 32) if expected_m is not None and rows >= expected_m
    )
    return next(covering, 224)


def get_num_sms() -> int:
    """Returns the value last set, or else the GPU's multiprocessors or the CPU's threads."""
    if _settings.num_sms:
        return _settings.num_sms
    if torch.cuda.is_available():
        return torch.cuda.get_device_properties().multi_processor_count
    return torch.get_num_threads()


def set_num_sms(new_num_sms: int) -> None:
    _settings.num_sms = _at_least("the number of SMs", new_num_sms, 0)


def get_tc_util() -> int:
    return _settings.tc_util or 100


def set_tc_util(new_tc_util: int) -> None:
    _settings.tc_util = _at_least("the tensor cores' utilization", new_tc_util, 0)


def get_pdl() -> bool:
    return _settings.pdl


def set_pdl(new_enable_pdl: bool) -> None:
    _settings.pdl = bool(new_enable_pdl)


def set_ignore_compile_dims(new_value: bool) -> None:
    """Has no effect, since it tunes DeepGEMM's compiler."""


def set_block_size_multiple_of(new_value: int | tuple[int, int]) -> None:
    """Has no effect, since it tunes DeepGEMM's tiles."""


def _at_least(name: str, value: int, least: int) -> int:
    if (value := operator.index(value)) < least:
        raise ValueError(f"{name} is {value}, but must be at least {least}")
    return value
