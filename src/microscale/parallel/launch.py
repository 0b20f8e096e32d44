"""Joining the process group that torchrun describes."""

import contextlib
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist


@contextlib.contextmanager
def process_group(device: str, address: str = "env://") -> Iterator[torch.device]:
    """Gives this rank's device: "cuda" means the GPU of its local rank."""
    if not {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        raise ValueError(
            "expert parallelism needs a launcher: torchrun --nproc-per-node N -m microscale"
        )
    own = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if device == "cuda" else device)
    if own.type == "cuda":
        if (own.index or 0) >= torch.cuda.device_count():
            raise ValueError(f"there is no {own}; start one process for each GPU")
        torch.cuda.set_device(own)
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    backend = dist.get_default_backend_for_device(own)
    dist.init_process_group(backend, address, rank=rank, world_size=ranks)
    yield own
    dist.destroy_process_group()  # not after an error, when it could wait for a rank that is gone
