"""NVRTC, behind a disk cache that is keyed on content. Needs no GPU."""

import functools
import hashlib
import os
import re
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_SOURCES = Path(__file__).parent / "csrc"
_OPTIONS = (b"-std=c++17", b"-default-device", b"--ptxas-options=-v")
_DIGEST_BYTES = hashlib.sha256().digest_size


@dataclass(frozen=True)
class Variant:
    """One build of the kernel `name`, which lives in `name`.cu, in one of the folders of csrc."""

    name: str
    arch: str  # "sm_90a" gives machine code, "compute_80" PTX
    macros: tuple[tuple[str, str], ...]

    @classmethod
    def of(cls, name: str, arch: str, **macros: object) -> "Variant":
        return cls(name, arch, tuple((key.upper(), str(value)) for key, value in macros.items()))


def cache_folder() -> Path:
    if chosen := os.environ.get("FP4KIT_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "fp4kit"


@functools.cache
def nvrtc_version() -> tuple[int, int]:
    from cuda.bindings import nvrtc

    major, minor = _check(nvrtc.nvrtcVersion())
    return major, minor


def build(variant: Variant) -> bytes:
    """The variant's binary, from the cache if a whole copy is there."""
    inputs = (variant, nvrtc_version(), _OPTIONS, _sources())
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()
    path = cache_folder() / f"{variant.name}-{key[:32]}.bin"
    binary = _read(path)
    if binary is None:
        binary, _ = compile_variant(variant)
        _write(path, binary)
    return binary


def compile_variant(variant: Variant) -> tuple[bytes, str]:
    """The binary, and the compiler's report of registers and spills."""
    from cuda.bindings import nvrtc

    sources = _sources()
    macros = "".join(f"#define {key} {value}\n" for key, value in variant.macros)
    headers = [name.encode() for name in sources], [text.encode() for text in sources.values()]
    text = f'{macros}#include "{_file_of(variant.name)}"\n'.encode()
    (program,) = _check(nvrtc.nvrtcCreateProgram(text, b"variant.cu", len(sources), *headers[::-1]))
    try:
        arch = _known_arch(variant.arch)
        options = [f"-arch={arch}".encode(), *_OPTIONS]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode()
        if status:
            raise RuntimeError(f"NVRTC {nvrtc_version()} could not compile {variant}:\n{log}")
        if arch.startswith("compute"):
            return _fetch(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX), log
        return _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _known_arch(arch: str) -> str:
    """A card that is newer than NVRTC gets PTX, which its driver compiles."""
    from cuda.bindings import nvrtc

    number = int(arch.split("_")[1].rstrip("a"))
    if number in _check(nvrtc.nvrtcGetSupportedArchs())[0]:
        return arch
    return "compute_90" if number > 90 else "compute_80"  # no kernel uses anything later


def source_of(kernel: str) -> str:
    """The text of a kernel's file and of the headers that it includes."""
    files = [_file_of(kernel)]
    for file in files:
        files += set(re.findall(r'#include "(.+)"', _sources()[file])).difference(files)
    return "\n".join(_sources()[file] for file in files)


def _file_of(kernel: str) -> str:
    (file,) = (path for path in _sources() if path.endswith(f"/{kernel}.cu"))
    return file


@functools.cache
def _sources() -> dict[str, str]:
    paths = sorted(_SOURCES.glob("*/*.cu*"))
    return {path.relative_to(_SOURCES).as_posix(): path.read_text("utf-8") for path in paths}


def _check(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise RuntimeError(f"NVRTC failed with {result[0].name}")
    return result[1:]


def _fetch(program: Any, get_size: Any, get: Any) -> bytes:
    buffer = bytearray(*_check(get_size(program)))
    _check(get(program, buffer))
    return bytes(buffer)


def _read(path: Path) -> bytes | None:
    """An entry starts with its own digest, which exposes one that is cut short or damaged."""
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    digest, binary = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return binary if hashlib.sha256(binary).digest() == digest else None


def _write(path: Path, binary: bytes) -> None:
    """Write, then rename, so that other processes see a whole entry or none."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(hashlib.sha256(binary).digest() + binary)
            draft.replace(path)
    except OSError as error:
        warnings.warn(
            f"fp4kit cannot write to its kernel cache {path.parent} ({error.strerror}), so every "
            "process compiles afresh. Set FP4KIT_CACHE_DIR to a writable folder.",
            stacklevel=1,
        )
