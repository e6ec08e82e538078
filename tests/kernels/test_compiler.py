import subprocess
import sys
import tempfile

import pytest
import torch

from fp4kit.formats import NVFP4
from fp4kit.kernels.cuda import compiler
from fp4kit.kernels.cuda.gpu import Gpu
from fp4kit.kernels.cuda.kernel import Config

VARIANT = compiler.Variant.of("expand", "sm_80", format="Nvfp4", activation="Float16", threads=64)


@pytest.fixture
def cache(nvrtc, tmp_path, monkeypatch):
    folder = tmp_path / "a cache; of $kernels"
    monkeypatch.setenv("FP4KIT_CACHE_DIR", str(folder))
    return folder


def test_a_second_build_does_not_compile(cache, monkeypatch):
    binary = compiler.build(VARIANT)
    monkeypatch.delattr(compiler, "compile_variant")
    assert compiler.build(VARIANT) == binary


@pytest.mark.parametrize(("card", "target"), [("sm_139", b"sm_90"), ("sm_85", b"sm_80")])
def test_a_card_that_nvrtc_does_not_know_gets_ptx(card, target, cache):
    variant = Config("mma_gemm", 8, 1, 4, 1, 3, 1, 1).variant(card, NVFP4, torch.bfloat16, [64])
    ptx = compiler.build(variant)
    assert b".target " + target in ptx
    # The host overlaps launches from sm_90 on, so the kernel must wait for the one before.
    assert (b"griddepcontrol.wait" in ptx) == Gpu(card, 1, 1, False).overlaps_launches


def test_a_changed_header_is_compiled_anew(cache, monkeypatch):
    binary, sources = compiler.build(VARIANT), dict(compiler._sources())
    sources["gemm/dequantize.cuh"] = sources["gemm/dequantize.cuh"].replace(
        "0x8E008E00", "0x8C008C00"
    )
    monkeypatch.setattr(compiler, "_sources", lambda: sources)
    assert compiler.build(VARIANT) != binary


@pytest.mark.parametrize("keep", [0, 20, 1000])
def test_a_half_written_entry_is_replaced(cache, keep):
    binary = compiler.build(VARIANT)
    (entry,) = cache.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(whole[:keep])
    assert compiler.build(VARIANT) == binary
    assert entry.read_bytes() == whole


def test_a_read_only_cache_works_with_a_warning(cache, monkeypatch):
    def refuse(**_):  # file modes would not stop root
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(tempfile, "TemporaryDirectory", refuse)
    with pytest.warns(UserWarning, match="Permission denied.*FP4KIT_CACHE_DIR"):
        assert compiler.build(VARIANT).startswith(b"\x7fELF")


def test_a_file_in_the_way_of_the_cache_works_with_a_warning(cache):
    cache.write_text("mine")
    with pytest.warns(UserWarning, match="cannot write"):
        assert compiler.build(VARIANT).startswith(b"\x7fELF")
    assert cache.read_text() == "mine"


def test_eight_processes_share_a_cache(cache):
    # The module alone, without torch, starts quickly enough for the eight to collide.
    script = (
        "import runpy, sys; module = runpy.run_path(sys.argv[1]); Variant = module['Variant'];"
        f"print(flush=True); input(); sys.stdout.buffer.write(module['build']({VARIANT!r}))"
    )
    command, pipe = [sys.executable, "-c", script, compiler.__file__], subprocess.PIPE
    processes = [subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0) for _ in range(8)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.write(b"\n")
    binaries = {process.communicate(timeout=120)[0] for process in processes}
    assert binaries == {compiler.compile_variant(VARIANT)[0]}
    assert len(list(cache.iterdir())) == 1


def test_a_failure_shows_the_compilers_message(cache):
    with pytest.raises(RuntimeError, match='"Int3" is undefined'):
        compiler.build(compiler.Variant.of("expand", "sm_80", format="Int3"))
