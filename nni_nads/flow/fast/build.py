"""Compile cell.cpp for this machine, once. Without a compiler, torch does the same work."""

import ctypes
import hashlib
import logging
import os
import platform
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch

_SOURCE = Path(__file__).with_name("cell.cpp")
_COMMON = ["-std=c++17", "-O3", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
_BY_CAPABILITY = {
    "AVX512": ["-DLANES=16", "-mavx512f", "-mavx512dq", "-mfma"],
    "AVX2": ["-DLANES=8", "-mavx2", "-mfma"],
}


@cache
def kernel() -> ctypes.CDLL | None:
    if os.environ.get("NADS_KERNEL") == "0":
        return None
    try:
        return build(torch.backends.cpu.get_cpu_capability())
    except (OSError, subprocess.CalledProcessError) as error:
        logging.getLogger(__name__).warning(
            "The CPU kernel could not be built, so flows run several times slower. It needs a "
            "C++ compiler with OpenMP; NADS_KERNEL=0 silences this. (%s)",
            error,
        )
        return None


def build(capability: str) -> ctypes.CDLL:
    flags = _COMMON + _BY_CAPABILITY.get(capability, ["-DLANES=4"])
    key = hashlib.sha256(_SOURCE.read_bytes() + repr((flags, platform.machine())).encode())
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nni-nads"
    library = folder / f"cell-{key.hexdigest()[:16]}.so"
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as own:  # trials may build side by side
            draft = Path(own) / library.name
            command = [os.environ.get("CXX", "c++"), *flags, str(_SOURCE), "-o", str(draft)]
            subprocess.run(command, check=True, capture_output=True)
            draft.replace(library)
    return ctypes.CDLL(str(library))
