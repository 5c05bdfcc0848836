"""Settings of the whole process for work on a CPU. The commands make them, and the Python API does not."""

import ctypes
import gc
import os
import platform
import sys
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # From glibc's malloc.h.
_NO_THREAD_CACHE = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
# An idle thread spins before it sleeps: by default for milliseconds, with these for a tenth of one or less.
_BRIEF_SPINS = {"GOMP_SPINCOUNT": "2000", "OPENBLAS_THREAD_TIMEOUT": "18"}
_USUAL_COLLECTION = gc.get_threshold()


def restart_without_thread_cache() -> None:
    """Aligning a tensor leaves scraps beside it, which glibc caches instead of merging.

    Freed tensors then cannot merge either, and with batches of ever different sizes the heap grows by half
    over a run. glibc reads this setting only when a process starts. Users' own settings and debuggers win.
    """
    is_debugged = sys.gettrace() or sys.getprofile() or "debugpy" in sys.modules
    if _has_glibc() and "GLIBC_TUNABLES" not in os.environ and not is_debugged:
        environment = os.environ | {"GLIBC_TUNABLES": _NO_THREAD_CACHE}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def tune_before_imports() -> None:
    # The libraries make a million objects that live for good, which the collector would search many times.
    gc.set_threshold(100_000)
    # OpenBLAS beats MKL on AMD's processors. Its threads share the cores with PyTorch's, which costs more
    # than it gains unless idle ones soon sleep. Both libraries read that setting when they are imported.
    if os.environ.setdefault("BERTLAB_BLAS", "numpy" if _is_amd() else "torch") == "numpy":
        os.environ.update(_BRIEF_SPINS | dict(os.environ))


def tune_for_work() -> None:
    """Call after the imports, once PyTorch's number of threads is final."""
    from bertlab.training.products import use_products_of

    use_products_of(blas())
    if gc.get_threshold() != _USUAL_COLLECTION:
        gc.freeze()
        gc.set_threshold(*_USUAL_COLLECTION)
    if _has_glibc():  # It hands large blocks back to the system, and each step would fault them in again.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def blas() -> str:
    return os.environ.get("BERTLAB_BLAS", "torch")


def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def _is_amd() -> bool:
    return sys.platform == "linux" and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
