"""Loads and launches kernels through the CUDA driver, on torch's streams."""

import contextlib
import ctypes
import functools
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from cuda.bindings import driver as cuda

from .compiler import Variant, build

_Attribute = cuda.CUlaunchAttributeID
_ITEM_TYPES = {
    2: int(cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16),
    4: int(cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT32),
    8: int(cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT64),
}
_SWIZZLE_128 = int(cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B)
_PROMOTE_128 = int(cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B)


def _check(result: tuple[Any, ...]) -> Any:
    if result[0] == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise torch.OutOfMemoryError("the CUDA driver is out of memory")
    if result[0]:
        raise RuntimeError(f"the CUDA driver failed with {result[0].name}")
    return result[-1]


@functools.cache
def _library() -> ctypes.CDLL:
    """For calls on every launch's path, which take microseconds longer through cuda-bindings."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


@functools.cache
def _primary_context(device: int) -> Any:
    _check(cuda.cuInit(0))
    return _check(cuda.cuDevicePrimaryCtxRetain(_check(cuda.cuDeviceGet(device))))


@contextlib.contextmanager
def _context(device: int) -> Iterator[None]:
    """Makes a GPU's context current: the caller may be on another GPU, or on a new thread."""
    _check(cuda.cuCtxPushCurrent(_primary_context(device)))
    try:
        yield
    finally:
        cuda.cuCtxPopCurrent()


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
        cluster_y: int = 1,
        cooperative: bool = False,
    ) -> None:
        self._device, self._context = device, int(_primary_context(device))
        self._lock = threading.Lock()

        overlap, clustered, together = (cuda.CUlaunchAttribute() for _ in range(3))
        together.id, together.value.cooperative = _Attribute.CU_LAUNCH_ATTRIBUTE_COOPERATIVE, 1
        overlap.id = _Attribute.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        clustered.id = _Attribute.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = clustered.value.clusterDim
        size.x, size.y, size.z = cluster, cluster_y, 1
        attributes = [clustered] * (cluster * cluster_y > 1) + [together] * cooperative + [overlap]

        self._config = config = cuda.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes = shared_bytes
        config.attrs = attributes
        self._fixed_attributes = len(attributes) - 1
        self._settings: tuple[int, bool] | None = None

        self._current, self._parameters = ctypes.c_void_p(), (ctypes.c_char_p * 4)()
        self._read_context = functools.partial(
            _library().cuCtxGetCurrent, ctypes.byref(self._current)
        )
        self._launch = functools.partial(
            _library().cuLaunchKernelEx,
            ctypes.c_void_p(config.getPtr()),
            ctypes.c_void_p(int(_load(variant, device))),
            self._parameters,
            None,
        )

    def __call__(self, arguments: list[Any], overlap: bool = False) -> None:
        """Launch on the current stream. With `overlap`, by PDL: before the last kernel has ended.

        Each argument is the bytes of one of the kernel's parameters.
        """
        stream = torch._C._cuda_getCurrentRawStream(self._device)
        with self._lock:
            if self._settings != (stream, overlap):
                self._config.hStream = stream
                self._config.numAttrs = self._fixed_attributes + overlap
                self._settings = (stream, overlap)
            self._parameters[: len(arguments)] = arguments
            self._read_context()
            if self._current.value == self._context:
                status = self._launch()
            else:
                with _context(self._device):
                    status = self._launch()
        if status:
            _check((cuda.CUresult(status),))


launcher = functools.lru_cache(maxsize=1024)(Launcher)


def restart_capture(stream: int) -> None:
    """Drops what a stream has captured, even if that has gone void, and begins an empty graph."""
    status, graph = cuda.cuStreamEndCapture(stream)
    if not status:
        cuda.cuGraphDestroy(graph)
    mode = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
    _check(cuda.cuStreamBeginCapture(stream, mode))


def tensor_map(
    device: int,
    item_bytes: int,
    shape: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    swizzle: bool,
    address: int,
) -> bytes:
    """Describes a tensor to TMA. Innermost axis first; outer strides, in bytes."""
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
