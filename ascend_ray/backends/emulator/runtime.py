"""The parts of `torch.npu` that a server uses, for a device that is really the host."""

import itertools
import sys
import threading
from typing import Any

import psutil
import torch

from ascend_ray.backends.emulator import graphs
from ascend_ray.backends.emulator.device import SOC_VERSIONS, device
from ascend_ray.host import system

_DEVICE_COUNT = 8
_pools = itertools.count(1)
_thread = threading.local()


def is_available() -> bool:
    return True


def device_count() -> int:
    return _DEVICE_COUNT


def set_device(device: Any) -> None:
    index = device if isinstance(device, int) else torch.device(device).index
    if index not in range(_DEVICE_COUNT):
        raise RuntimeError(f"There is no device {device}: the emulator has {_DEVICE_COUNT}")
    _thread.index = index


def current_device() -> int:
    return getattr(_thread, "index", 0)


def get_soc_version() -> int:
    return SOC_VERSIONS[device.chip]


def get_device_name(device_name: Any = None) -> str:
    return f"Emulated Ascend {device.chip.upper()}"


def synchronize(device: Any = None) -> None:
    graphs.refuse_in_capture("torch.npu.synchronize")


def empty_cache() -> None:
    graphs.refuse_in_capture("torch.npu.empty_cache")


def set_compile_mode(jit_compile: bool = False) -> None:
    if jit_compile:
        raise RuntimeError("The emulator implements only jit_compile=False")


def mem_get_info(device: Any = None) -> tuple[int, int]:
    return system.free_memory_bytes(), psutil.virtual_memory().total


def reset_peak_memory_stats(device: Any = None) -> None:
    """Tensors come from the host's allocator, so the device's own stays empty."""


def max_memory_allocated(device: Any = None) -> int:
    return 0


def memory_allocated(device: Any = None) -> int:
    return 0


def graph_pool_handle() -> tuple[int, int]:
    return 0, next(_pools)


class Event:
    """Operators finish before they return, so an event has always happened."""

    def __init__(self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> None:
        if enable_timing or interprocess:
            raise RuntimeError("The emulator's events cannot be timed or shared")

    def record(self, stream: Any = None) -> None:
        if stream is not None:
            raise RuntimeError("The emulator has no streams")

    def query(self) -> bool:
        graphs.refuse_in_capture("Event.query")
        return True

    def synchronize(self) -> None:
        graphs.refuse_in_capture("Event.synchronize")


class _Config:
    __slots__ = ()

    @property
    def allow_internal_format(self) -> bool:
        return device.allow_internal_format

    @allow_internal_format.setter
    def allow_internal_format(self, allow: bool) -> None:
        device.allow_internal_format = allow


REPLACEMENTS: tuple[Any, ...] = (
    *(is_available, device_count, set_device, current_device, get_soc_version, get_device_name),
    *(synchronize, set_compile_mode, Event),
    *(empty_cache, mem_get_info, reset_peak_memory_stats, max_memory_allocated, memory_allocated),
    *(graph_pool_handle, graphs.NPUGraph, graphs.graph),
)
originals: dict[str, Any] = {}


def patch(torch_npu: Any) -> None:
    for replacement in REPLACEMENTS:
        originals[replacement.__name__] = getattr(torch_npu.npu, replacement.__name__)
        setattr(torch_npu.npu, replacement.__name__, replacement)
    torch_npu.npu.config = _Config()
    # The vendor's Meta kernels hold their own reference, which would start the real runtime.
    vars(sys.modules["torch_npu.op_plugin.meta._meta_registrations"])["get_soc_version"] = get_soc_version
