"""Compiles and caches the C++ kernel. Without a compiler, flows run in plain torch."""

import ctypes
import hashlib
import logging
import os
import platform
import subprocess
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from ...common.files import cache_folder, draft_of

_SOURCES = Path(__file__).with_name("kernel")
_COMMON = ["-std=c++17", "-O3", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
_COMMON += ["-fvisibility=hidden"]  # or the two precisions would share their inline functions
_BY_CAPABILITY = {
    "AVX512": ["-DLANES=16", "-mavx512f", "-mavx512dq", "-mfma"],
    "AVX2": ["-DLANES=8", "-mavx2", "-mfma"],
}
_BFLOAT16 = ["-DBFLOAT16", "-mavx512bf16", "-mavx512bw"]
_building = threading.Lock()


@cache
def kernel(bfloat16: bool = False) -> ctypes.CDLL | None:
    """Return the compiled library, or None if it is switched off or cannot be built.

    With `bfloat16`, matrix products round their operands to it, on CPUs that support it natively.
    """
    if os.environ.get("NADS_KERNEL") == "0":
        return None
    capability = torch.backends.cpu.get_cpu_capability()
    bfloat16 = bfloat16 and capability == "AVX512" and torch.cpu._is_avx512_bf16_supported()
    try:
        return build(capability, bfloat16)
    except (OSError, subprocess.CalledProcessError) as error:
        logging.getLogger(__name__).warning(
            "The CPU kernel could not be built, so flows run several times slower. It needs a "
            "C++ compiler with OpenMP; NADS_KERNEL=0 silences this. (%s)",
            error,
        )
        return None


def build_ahead() -> None:
    """Start compiling the kernel on another core, so that its first use waits less."""

    def attempt() -> None:
        with suppress(OSError, subprocess.CalledProcessError):  # `kernel` will say why
            build(torch.backends.cpu.get_cpu_capability())

    if os.environ.get("NADS_KERNEL") != "0":
        threading.Thread(target=attempt).start()


def build(capability: str, bfloat16: bool = False) -> ctypes.CDLL:
    flags = _COMMON + _BY_CAPABILITY.get(capability, ["-DLANES=4"]) + _BFLOAT16 * bfloat16
    sources = b"".join(path.read_bytes() for path in sorted(_SOURCES.iterdir()))
    key = hashlib.sha256(sources + repr((flags, platform.machine())).encode())
    library = cache_folder() / f"kernel-{key.hexdigest()[:16]}.so"
    checksum = library.with_suffix(".sha256")  # loading a truncated library kills the process
    with _building:
        if not (library.exists() and checksum.exists() and checksum.read_bytes() == _hash(library)):
            _compile(flags, library, checksum)
    loaded = ctypes.CDLL(str(library))
    loaded.cell_tape.restype = loaded.steps_tape.restype = ctypes.c_long
    return loaded


def _compile(flags: list[str], library: Path, checksum: Path) -> None:
    with draft_of(library) as folder:  # trials may build at once
        folder.mkdir()
        draft = folder / library.name
        command = [os.environ.get("CXX", "c++"), *flags, str(_SOURCES / "entries.cpp")]
        subprocess.run([*command, "-o", str(draft)], check=True, capture_output=True)
        draft.with_suffix(checksum.suffix).write_bytes(_hash(draft))
        draft.replace(library)
        draft.with_suffix(checksum.suffix).replace(checksum)


def _hash(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()
