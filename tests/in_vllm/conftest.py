"""Settings under which vLLM runs here. Ray is never started, and nothing leaves loopback."""

import fcntl
import os
import socket
import struct
from pathlib import Path

os.environ |= {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # Each further process takes half a minute to start.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CACHE_ROOT": str(Path(__file__).parents[2] / "build/vllm/cache"),
}

_GET_FLAGS, _SET_FLAGS, _IS_UP = 0x8913, 0x8914, 1


def pytest_configure():
    """Brings loopback up, since it is down in the network namespace that the Makefile makes."""
    request = struct.Struct("16sH22x")
    with socket.socket() as control:
        _, flags = request.unpack(fcntl.ioctl(control, _GET_FLAGS, request.pack(b"lo", 0)))
        if not flags & _IS_UP:
            fcntl.ioctl(control, _SET_FLAGS, request.pack(b"lo", flags | _IS_UP))
