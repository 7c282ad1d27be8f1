"""Compiles the kernels of `_native/kernels.cu` with NVRTC, and queues them on MXNet's engine."""

from __future__ import annotations

import ctypes
from functools import cache
from pathlib import Path
from typing import Any

from .._metrics import Kernel
from .._mxnet import LIBRARY, mx
from ._plan import Plan

# In float64s: the sizes of Header and Scratch in scan.cuh.
HEADER = 256
SCRATCH = 65536
_THREADS, _MAX_BLOCKS, _VALUES_A_BLOCK = 256, 2048, 1024

# By MXNet's type flag.
TYPE_NAMES = {
    **dict(enumerate(["float32", "float64", "float16", "uint8", "int32", "int8", "int64"])),
    7: "uint8",  # bool
    12: "bfloat16",
}
_FLOAT64, _INT64 = 1, 6
# PTX for the oldest GPU that MXNet serves. The driver turns it into code for the one at hand.
OPTIONS = ("--gpu-architecture=compute_50", "--std=c++14")


@cache
def has_nvrtc() -> bool:
    features = {feature.name: feature.enabled for feature in mx.runtime.feature_list()}
    return features.get("CUDA_RTC", features["CUDA"])  # MXNet 2 is never built without it


@cache
def source() -> str:
    folder = Path(__file__).parent.with_name("_native")
    return "".join((folder / name).read_text("utf-8") for name in ("scan.cuh", "kernels.cu"))


@cache
def _module(name: str, label_type: str, pred_type: str) -> Any:
    macros = [f"-DKERNEL={name}", f"-DLABEL={label_type}", f"-DPRED={pred_type}"]
    return mx.rtc.CudaModule(source(), [*OPTIONS, *macros])


# The scalars that follow the four arrays: the offset of the sums, then the fields of the plan.
_ARE_FLOATS = [False, *(isinstance(value, float) for value in Plan(Kernel.SUM, 1)[1:])]


@cache
def _function(name: str, types: tuple[int, int]) -> ctypes.c_void_p:
    """As `CudaModule.get_kernel`, which has no names for bool and bfloat16."""
    module = _module(name, *(TYPE_NAMES[flag] for flag in types))
    flags = [*types, _FLOAT64, _FLOAT64, *(_FLOAT64 if real else _INT64 for real in _ARE_FLOATS)]
    ints, handle = ctypes.c_int * len(flags), ctypes.c_void_p()
    are_arrays, are_only_read = ints(1, 1, 1, 1), ints(1, 1)
    status = LIBRARY.MXRtcCudaKernelCreate(
        module.handle,
        b"update",
        len(flags),
        are_arrays,
        are_only_read,
        ints(*flags),
        ctypes.byref(handle),
    )
    mx.base.check_call(status)
    return handle


class Launcher:
    """A plan's kernels for one pair of types, with the arguments that every update repeats."""

    def __init__(self, plan: Plan, types: tuple[int, int]) -> None:
        self.plan, self.layout = plan, plan.layout
        self._functions = [_function(name, types) for name in self.layout.launches]
        self._scalars = [
            ctypes.c_double(value) if real else ctypes.c_int64(int(value))
            for real, value in zip(_ARE_FLOATS, (0, *plan[1:]))
        ]
        addresses = [None] * 4 + [ctypes.addressof(scalar) for scalar in self._scalars]
        self._arguments = (ctypes.c_void_p * len(addresses))(*addresses)
        blocks = min(-(-plan.rows * plan.classes // _VALUES_A_BLOCK), _MAX_BLOCKS)
        self._extents = (blocks, 1, 1, _THREADS, 1, 1, 0)

    def launch(self, device: int, arrays: tuple[Any, Any, Any, Any], offset: int) -> None:
        """`arrays` are the labels, predictions, state and scratch. MXNet copies the arguments."""
        self._arguments[:4] = [array.handle for array in arrays]
        self._scalars[0].value = offset
        call = LIBRARY.MXRtcCudaKernelCall
        for function in self._functions:
            mx.base.check_call(call(function, device, self._arguments, *self._extents))
