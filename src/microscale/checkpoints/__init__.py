"""Reads and writes models as Hugging Face folders or GGUF files, by way of `Checkpoint`."""

from .checkpoint import AnyTensor, Checkpoint, Progress, Stages, no_progress, no_stages
from .expert_parallel import load_expert_parallel
from .hub import HubOptions
from .inspection import Inspection, inspect
from .loading import (
    assign,
    check_options,
    compute_buffers,
    is_gguf_file,
    load_weights,
    means_exact,
    open_checkpoint,
    without_activation_format,
)
from .output import journal_folder, reporting_write_errors
from .placement import layers_to_offload, offloads_experts
from .saving import SizeEstimator, checkpoint_of, write
from .skeleton import parameters_of
from .target import check_target, refuse_lossy_overwrite
from .transforms import (
    dequantize_parameter,
    dequantized,
    plan_for,
    quantized,
    requantizable,
    with_new_skeleton,
)
from .values import stack

__all__ = [
    "AnyTensor",
    "Checkpoint",
    "HubOptions",
    "Inspection",
    "Progress",
    "SizeEstimator",
    "Stages",
    "assign",
    "check_options",
    "check_target",
    "checkpoint_of",
    "compute_buffers",
    "dequantize_parameter",
    "dequantized",
    "inspect",
    "is_gguf_file",
    "journal_folder",
    "layers_to_offload",
    "load_expert_parallel",
    "load_weights",
    "means_exact",
    "no_progress",
    "no_stages",
    "offloads_experts",
    "open_checkpoint",
    "parameters_of",
    "plan_for",
    "quantized",
    "refuse_lossy_overwrite",
    "reporting_write_errors",
    "requantizable",
    "stack",
    "with_new_skeleton",
    "without_activation_format",
    "write",
]
