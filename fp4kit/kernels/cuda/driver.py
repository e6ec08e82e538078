"""Loads and launches kernels through the CUDA driver, on torch's streams."""

import ctypes
import functools
import sys
import threading
from collections.abc import Sequence
from typing import Any

import torch
from cuda.bindings import driver as cuda

from .compiler import Variant, build

_Attribute = cuda.CUlaunchAttributeID
_ITEM_TYPES = {
    2: int(cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16),
    4: int(cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT32),
}
_SWIZZLE_128 = int(cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B)
_PROMOTE_128 = int(cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B)


def _check(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"the CUDA driver failed with {result[0].name}")
    return result[-1]


class _Context:
    """Makes a GPU's context current: the caller may be on another GPU, or on a new thread."""

    def __init__(self, device: int) -> None:
        _check(cuda.cuInit(0))
        self._handle = _check(cuda.cuDevicePrimaryCtxRetain(_check(cuda.cuDeviceGet(device))))

    def __enter__(self) -> None:
        _check(cuda.cuCtxPushCurrent(self._handle))

    def __exit__(self, *_: object) -> None:
        cuda.cuCtxPopCurrent()


_context = functools.cache(_Context)


@functools.cache
def _load(variant: Variant, device: int) -> Any:
    binary = build(variant)
    with _context(device):
        module = _check(cuda.cuModuleLoadData(binary))
        function = _check(cuda.cuModuleGetFunction(module, variant.name.encode()))
        names = cuda.CUfunction_attribute
        static = _check(
            cuda.cuFuncGetAttribute(names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
        )
        limit = cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        dynamic = _check(cuda.cuDeviceGetAttribute(limit, device)) - static
        for name, value in (
            (names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic),
            # Kernels that divide L1 and shared memory differently cannot share an SM.
            (names.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100),
        ):
            _check(cuda.cuFuncSetAttribute(function, name, value))
    return function


class Launcher:
    """A kernel and its grid, prepared once so that a launch costs little host time."""

    def __init__(
        self,
        variant: Variant,
        device: int,
        grid: tuple[int, int, int],
        threads: int,
        shared_bytes: int = 0,
        cluster: int = 1,
    ) -> None:
        self._function, self._device, self._context = (
            _load(variant, device),
            device,
            _context(device),
        )
        self._lock = threading.Lock()
        self._parameters = (ctypes.c_char_p * 4)()

        overlap, clustered = cuda.CUlaunchAttribute(), cuda.CUlaunchAttribute()
        overlap.id = _Attribute.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        clustered.id = _Attribute.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = clustered.value.clusterDim
        size.x, size.y, size.z = cluster, 1, 1
        attributes = [clustered] * (cluster > 1) + [overlap]

        self._config = config = cuda.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes = shared_bytes
        config.attrs = attributes
        self._fixed_attributes = len(attributes) - 1

    def __call__(self, *arguments: bytes, overlap: bool = False) -> None:
        """Launch on the current stream. With `overlap`, before the previous kernel has ended."""
        stream = torch._C._cuda_getCurrentRawStream(self._device)
        with self._lock, self._context:
            self._config.hStream = stream
            self._config.numAttrs = self._fixed_attributes + overlap
            self._parameters[: len(arguments)] = list(arguments)
            parameters = ctypes.addressof(self._parameters)
            _check(cuda.cuLaunchKernelEx(self._config, self._function, parameters, 0))


@functools.lru_cache(maxsize=8192)
def tensor_map(
    device: int,
    address: int,
    item_bytes: int,
    shape: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    swizzle: bool,
) -> bytes:
    """Describes a tensor to the copy engine. Innermost axis first; outer strides, in bytes."""
    # Through ctypes: the map must be aligned to 64 bytes, which cuda-bindings' object is not.
    memory = ctypes.create_string_buffer(128 + 64)
    result = (ctypes.c_char * 128).from_buffer(memory, -ctypes.addressof(memory) % 64)
    rank, wide, narrow = len(shape), ctypes.c_uint64, ctypes.c_uint32
    with _context(device):
        status = _library().cuTensorMapEncodeTiled(
            result,
            _ITEM_TYPES[item_bytes],
            rank,
            ctypes.c_void_p(address),
            (wide * rank)(*shape),
            (wide * rank)(*strides),
            (narrow * rank)(*box),
            (narrow * rank)(*[1] * rank),
            0,  # no interleave
            _SWIZZLE_128 if swizzle else 0,
            _PROMOTE_128,
            0,  # zeros beyond the edges
        )
    _check((cuda.CUresult(status),))
    return result.raw


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
