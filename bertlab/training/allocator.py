"""Two changes to glibc's allocator, which hands out every activation on a CPU.

Both change the whole process, so the commands make them and the Python API does not.
"""

import ctypes
import os
import platform
import sys

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # From glibc's malloc.h.
_NO_THREAD_CACHE = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the system, and each step would fault them in again page by page."""
    if _has_glibc():
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def restart_without_thread_cache() -> None:
    """Aligning a tensor leaves scraps beside it, which glibc caches instead of merging.

    Freed tensors then cannot merge either, and with batches of ever different sizes the heap grows by half
    over a run. glibc reads this setting only when a process starts. Users' own settings and debuggers win.
    """
    is_debugged = sys.gettrace() or sys.getprofile() or "debugpy" in sys.modules
    if _has_glibc() and "GLIBC_TUNABLES" not in os.environ and not is_debugged:
        environment = os.environ | {"GLIBC_TUNABLES": _NO_THREAD_CACHE}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"
