"""The few names of CuPy that benchmarks/cuda_kernels.py checks with, on the mock's driver."""

import ctypes
from types import SimpleNamespace

import numpy as np

_cuda, _nvrtc = ctypes.CDLL("libmock_cuda.so"), ctypes.CDLL("libnvrtc.so.11.2")


cuda = SimpleNamespace(set_allocator=lambda allocator: None)  # there is no pool to turn off


def _call(function, *arguments):
    if status := function(*arguments):
        raise RuntimeError(f"{function.__name__} returned {status}")


class empty:
    def __init__(self, shape, dtype):
        self.shape, self.dtype, self.address = shape, np.dtype(dtype), ctypes.c_void_p()
        self.bytes = ctypes.c_size_t(int(np.prod(shape)) * self.dtype.itemsize)
        _call(_cuda.cudaMalloc, ctypes.byref(self.address), self.bytes)

    def __del__(self, free=_cuda.cudaFree):
        free(self.address)


def asarray(values):
    values = np.ascontiguousarray(values)
    array = empty(values.shape, values.dtype)
    _call(_cuda.cudaMemcpy, array.address, ctypes.c_void_p(values.ctypes.data), array.bytes)
    return array


def asnumpy(array):
    values = np.empty(array.shape, array.dtype)
    _call(_cuda.cudaMemcpy, ctypes.c_void_p(values.ctypes.data), array.address, array.bytes)
    return values


class RawKernel:
    def __init__(self, code, name, options):
        program, module, self.function = (ctypes.c_void_p() for _ in range(3))
        size, strings = ctypes.c_size_t(), [each.encode() for each in options]
        create = _cuda.nvrtcCreateProgram
        _call(create, ctypes.byref(program), code.encode(), b"source.cu", 0, None, None)
        listed = (ctypes.c_char_p * len(strings))(*strings)
        _call(_cuda.nvrtcCompileProgram, program, len(strings), listed)
        _call(_nvrtc.nvrtcGetPTXSize, program, ctypes.byref(size))
        ptx = ctypes.create_string_buffer(size.value)
        _call(_cuda.nvrtcGetPTX, program, ptx)
        _call(_cuda.cuModuleLoadData, ctypes.byref(module), ptx)
        _call(_cuda.cuModuleGetFunction, ctypes.byref(self.function), module, name.encode())

    def __call__(self, grid, block, arguments):
        held = [np.array(x.address.value if isinstance(x, empty) else x) for x in arguments]
        addresses = (ctypes.c_void_p * len(held))(*(each.ctypes.data for each in held))
        _call(_cuda.cuLaunchKernel, self.function, *grid, 1, 1, *block, 1, 1, 0, None, addresses)
