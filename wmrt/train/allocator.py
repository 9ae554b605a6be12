"""Keeping freed memory, so that a training step does not get its tensors from the kernel page by page."""

import ctypes
import platform
from collections.abc import Generator
from contextlib import contextmanager

# glibc's malloc.h: each setting of `mallopt`, with its value while training and then afterwards.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4
SETTINGS = {
    M_TRIM_THRESHOLD: (-1, 64 << 20),
    M_MMAP_THRESHOLD: (32 << 20, 32 << 20),  # the most to which glibc would raise it by itself
    M_MMAP_MAX: (0, 65536),
}


@contextmanager
def keeping_memory() -> Generator[None]:
    """glibc returns every large block when it is freed, and faulting it in again can take half of a step."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for setting, (training, _) in SETTINGS.items():
        libc.mallopt(setting, training)
    try:
        yield
    finally:
        for setting, (_, afterwards) in SETTINGS.items():
            libc.mallopt(setting, afterwards)
        libc.malloc_trim(0)
