"""The layouts that Python reads from the kernels' structs, against the compiler's."""

import ctypes

import pytest
import torch
from step_variants import step_variants

from fp4kit.formats import NVFP4
from fp4kit.kernels.cuda import arguments, compiler, kernel
from fp4kit.kernels.cuda.gpu import Gpu
from fp4kit.kernels.gemv import gemv_variant
from fp4kit.kernels.householder import variants as qr

ARCH, DTYPE = "sm_90a", torch.bfloat16
GPU = Gpu(ARCH, 132, 233472, True)
GEMMS = [("mma_gemm", 4, 2, 4, 1, 2, 8, 1), ("wgmma_gemm", 16, 4, 1, 1, 3, 8, 1)]
GEMMS += [("tiled_gemm", 16, 4, 2, 1, 3, 8, 1), ("finish_gemm", 16, 4, 1, 1, 0, 0, 1)]
VARIANTS = [
    *(
        kernel.Config(*each).variant(ARCH, NVFP4, DTYPE, [64] * parts, kernel.Fusion(parts))
        for each, parts in zip(GEMMS, (1, 3, 2, 1), strict=True)
    ),
    kernel.shuffle_variant(ARCH, NVFP4),
    kernel.expand_variant(ARCH, NVFP4, DTYPE),
    kernel.route_variant(ARCH),
    kernel.combine_variant(ARCH, DTYPE, True),
    kernel.rounding_variant(ARCH, NVFP4, DTYPE, 64, 1),
    kernel.fp8_rounding_variant(ARCH, DTYPE, 64, 1),
    kernel.scale_variant(ARCH, DTYPE, True),
    kernel.transform_variant(ARCH, DTYPE, 16),
    gemv_variant(ARCH, 4, 32, 2, 1),
    *(qr.copy_variant(ARCH, name) for name in ("qr_load", "qr_store")),
    *(qr.panel_variant(ARCH, qr.Cut(1, 8, 32), name) for name in ("qr_panel", "qr_whole")),
    qr.update_variant(ARCH, 1, 4, False),
    *{variant.name: variant for variant in step_variants(GPU)}.values(),
]


def fields(kind, path="", offset=0):
    """Each number and pointer, with its offset."""
    if issubclass(kind, ctypes.Structure):
        for name, member in kind._fields_:
            yield from fields(member, f"{path}.{name}", offset + getattr(kind, name).offset)
    elif issubclass(kind, ctypes.Array):
        for i in range(kind._length_):
            yield from fields(kind._type_, f"{path}[{i}]", offset + i * ctypes.sizeof(kind._type_))
    else:
        yield path[1:], offset, kind


def test_every_kernel_is_listed():
    files = {path.split("/")[1] for path in compiler._sources() if path.endswith(".cu")}
    assert files == {f"{variant.name}.cu" for variant in VARIANTS}


@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: variant.name)
def test_the_compiler_agrees(variant, nvrtc, monkeypatch):
    kind = arguments.structure(variant.name, PARTS=int(dict(variant.macros).get("PARTS", 1)))
    name, sources = kind.__name__, dict(compiler._sources())
    claims = [f"sizeof({name}) == {ctypes.sizeof(kind)}"]
    for path, offset, member in fields(kind):
        field = f"((({name}*)0)->{path})"
        claims += [
            f"__INTADDR__(&{field}) == {offset}",
            f"sizeof{field} == {ctypes.sizeof(member)}",
        ]
    checks = "".join(f"static_assert({claim});\n" for claim in claims)
    # A claim that is false shows that they were read, and spares generating the code.
    sources[compiler._file_of(variant.name)] += checks + 'static_assert(false, "the last claim");'
    monkeypatch.setattr(compiler, "_sources", lambda: sources)
    with pytest.raises(RuntimeError, match=r"(?s)the last claim.*\n1 error detected"):
        compiler.compile_variant(variant)


def test_a_field_that_the_kernel_lacks_is_refused():
    with pytest.raises(KeyError, match="top_q"):
        arguments.pack("sample", top_q=0.5)
