"""Limiting BLAS and LAPACK to one thread, since their rounding depends on their thread count.

Some builds, such as those in NumPy's and SciPy's wheels, have one count for the whole process.
While the limit is set, code on another thread could save it, mistake it for the user's setting, and
restore it after the limit ends. BLAS would then be left on one thread, and threadpoolctl does not
prevent that. So a process-wide count is changed only while the caller is the program's only thread.
"""

import contextlib
import functools
import threading
from typing import Any

from threadpoolctl import ThreadpoolController

from fastlin.parallel import pool

_MAX_UNTHREADED_ELEMENTS = 256  # Setting the limit takes far longer than factoring such a matrix.

# The modules of threads that serve a program or a notebook, and run none of the user's code.
_SERVICE_MODULES = {
    pool.__name__,
    "tqdm._monitor",
    "IPython.core.history",
    "ipykernel.control",
    "ipykernel.heartbeat",
    "ipykernel.iostream",
    "ipykernel.parentpoller",
    "ipykernel.shellchannel",
}


class _SerialBlas(threading.local):
    """A context in which BLAS uses one thread. It can be nested, and is local to each thread."""

    _depth = 0

    def __enter__(self) -> None:
        if not self._depth:
            all_libraries, per_thread = _find_libraries()
            libraries = all_libraries if _is_only_thread() else per_thread
            self._limit = libraries.limit(limits=1).__enter__()
        self._depth += 1

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._limit.__exit__(*exception)


serial_blas = _SerialBlas()


def serial_blas_if_large(size: int) -> contextlib.AbstractContextManager[None]:
    """Return `serial_blas`, or a null context if BLAS would not thread on `size` elements."""
    return serial_blas if size > _MAX_UNTHREADED_ELEMENTS else contextlib.nullcontext()


def _is_only_thread() -> bool:
    caller = threading.current_thread()
    return all(thread is caller or _is_service_thread(thread) for thread in threading.enumerate())


def _is_service_thread(thread: threading.Thread) -> bool:
    code = getattr(thread, "_target", None) or thread  # A function, or else a subclass.
    return getattr(code, "__module__", None) in _SERVICE_MODULES


@functools.cache
def _find_libraries() -> tuple[ThreadpoolController, ThreadpoolController]:
    """Return all BLAS libraries, and those that keep a count for each thread."""
    import scipy.linalg  # noqa: F401 - the controller sees only libraries that are loaded

    libraries = ThreadpoolController().select(user_api="blas")
    paths = [info["filepath"] for info in libraries.info() if _has_per_thread_count(info)]
    return libraries, libraries.select(filepath=paths)


def _has_per_thread_count(library: dict[str, Any]) -> bool:
    api, layer = library["internal_api"], library.get("threading_layer")
    return api == "mkl" or (api, layer) == ("openblas", "openmp")
