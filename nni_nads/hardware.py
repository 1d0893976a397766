"""What this machine offers."""

import torch


def device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def has_bfloat16() -> bool:
    """Whether it is native. Emulated, it can be ten times slower than float32."""
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def uses_bfloat16(precision: str) -> bool:
    return precision == "bfloat16" and has_bfloat16()


def memory() -> int:
    """The bytes that training may fill: the GPU's, or the main memory within any limit on it."""
    import psutil

    if torch.cuda.is_available():
        return torch.cuda.get_device_properties(0).total_memory
    limits = psutil.Process().rlimit(psutil.RLIMIT_DATA) if psutil.LINUX else ()
    return min([psutil.virtual_memory().total, *(limit for limit in limits if limit > 0)])
