"""What a Buffer holds, and the tuning calls that it accepts and ignores."""

from typing import Any

from ...parallel.communicator import Communicator
from ...parallel.dispatcher import TokenDispatcher
from .events import EventOverlap


class Config:
    """Tuning for DeepEP's kernels, which has no effect here."""

    def __init__(self, *arguments: int, **options: int) -> None:
        pass

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return 0

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return 0


class BufferBase:
    num_sms = 20

    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        *tuning: Any,
        layout: str = "deepep",
        timeout: float = 60.0,
        **more_tuning: Any,
    ) -> None:
        if layout not in ("deepep", "ascend"):
            raise ValueError(f"layout is {layout!r}, but must be 'deepep' or 'ascend'")
        self._comm, self._timeout = Communicator(group, timeout), timeout
        self._is_ascend = layout == "ascend"
        self.group, self.rank, self.group_size = group, self._comm.rank, self._comm.ranks
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode = low_latency_mode
        self._couriers: dict[tuple[Any, ...], TokenDispatcher] = {}

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        BufferBase.num_sms = new_num_sms

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap()

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config()

    @staticmethod
    def get_combine_config(num_ranks: int) -> Config:
        return Config()

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """The bytes of one rank's bfloat16 message."""
        return 2 * num_max_dispatch_tokens_per_rank * hidden * num_ranks

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """No call leaves anything behind to clean."""

    def destroy(self) -> None:
        self._couriers.clear()

    def _dispatcher(self, experts: int, capacity: int | None = None, *kind: Any) -> TokenDispatcher:
        key = (experts, capacity, *kind)
        if key not in self._couriers:
            self._couriers[key] = TokenDispatcher(
                Communicator(self.group, self._timeout), experts, None, capacity
            )
        return self._couriers[key]
