"""The decorators that compile kernels and cache them.

Compiled code never allocates: it writes into arrays that the caller provides. That avoids Numba's
reference counting, which costs compile time and atomic operations.

By default, Numba optimises each function three times and generates machine code, and repeats that
inside every caller. Here a helper is not optimised separately, and a kernel is optimised once.
"""

import contextlib
import functools
import gc
import hashlib
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, ParamSpec, TypeVar, cast, get_args

import llvmlite.binding
import numba
import numpy as np
from numba import types
from numba.core import cgutils, codegen, compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.typing import templates
from numba.extending import lower_builtin
from numpy.typing import NDArray

from fastlin import kernels
from fastlin.kernels.runtime.cache import KernelCache

P = ParamSpec("P")
R = TypeVar("R")

# A kernel's annotations are its only Numba signature. The digit counts dimensions,
# arrays are C-contiguous, and only the `Out` types are writable.
Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Floats1 = Annotated[Floats, types.Array(types.float64, 1, "C", readonly=True)]
Floats2 = Annotated[Floats, types.Array(types.float64, 2, "C", readonly=True)]
Floats3 = Annotated[Floats, types.Array(types.float64, 3, "C", readonly=True)]
Ints1 = Annotated[Ints, types.Array(types.int64, 1, "C", readonly=True)]
Ints2 = Annotated[Ints, types.Array(types.int64, 2, "C", readonly=True)]
Out1 = Annotated[Floats, types.float64[::1]]
Out2 = Annotated[Floats, types.float64[:, ::1]]
Out3 = Annotated[Floats, types.float64[:, :, ::1]]
Out4 = Annotated[Floats, types.float64[:, :, :, ::1]]
Out5 = Annotated[Floats, types.float64[:, :, :, :, ::1]]
OutInts1 = Annotated[Ints, types.int64[::1]]
OutInts2 = Annotated[Ints, types.int64[:, ::1]]
_SCALAR_TYPES = {int: types.int64, float: types.float64, bool: types.boolean, None: types.void}

TARGET: tuple[str, str, str] = cpu_target.target_context.codegen().magic_tuple()
"""The triple, processor name and features that Numba compiles for."""

# Numba compiles a helper again for each integer literal argument. `as_int64(3)` avoids that.
as_int64 = cast(Callable[[int], int], np.int64)

_OPTIONS = {"fastmath": False, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

_kernels: list[Callable[[], Any]] = []
_routines: dict[str, Callable[[], None]] = {}  # Keyed by the symbol that kernels call.


def kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Compile an entry point on its first call. It releases the GIL and is cached on disk."""
    compile_once = functools.cache(lambda: _compile(function, nogil=True))

    @functools.cache
    def get_dispatcher() -> Callable[P, R]:
        with global_compiler_lock:  # Concurrent callers must not each compile it.
            return cast(Callable[P, R], compile_once())

    _kernels.append(get_dispatcher)

    @functools.wraps(function)
    def call_kernel(*args: P.args, **kwargs: P.kwargs) -> R:
        return get_dispatcher()(*args, **kwargs)

    return call_kernel


def helper(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a function that only other compiled code calls. Each kernel gets a copy."""
    decorate = numba.njit(no_cpython_wrapper=True, pipeline_class=_HelperCompiler, **_OPTIONS)
    return cast(Callable[P, R], decorate(function))


def routine(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a large helper once, to be shared. Like a kernel, it is typed and cached on disk."""
    symbol = f"<{function.__module__}.{function.__name__}>"
    signature = _to_numba_type(function.__annotations__["return"])(*_get_arg_types(function))

    @functools.cache
    def link_symbol() -> None:
        (code,) = _compile(function, no_cpython_wrapper=True).overloads.values()
        address = code.library.get_pointer_to_function(code.fndesc.llvm_func_name)
        llvmlite.binding.add_symbol(symbol, address)

    def emit_call(context: Any, builder: Any, _: Any, args: Any) -> Any:
        link_symbol()
        convention, prototype = context.call_conv, (signature.return_type, signature.args)
        function_type = convention.get_function_type(*prototype)
        callee = cgutils.get_or_insert_function(builder.module, function_type, symbol)
        status, result = convention.call_function(builder, callee, *prototype, args)
        with cgutils.if_unlikely(builder, status.is_error):
            convention.return_status_propagate(builder, status)
        return result

    _routines[symbol] = link_symbol
    template = templates.make_concrete_template(symbol, function, [signature])
    templates.infer_global(function, types.Function(template))
    lower_builtin(function, *signature.args)(emit_call)
    return function


def compile_all() -> list[Path | None]:
    """Compile or load every kernel. Return their files in the cache, or None where that failed."""
    for module in pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}."):
        importlib.import_module(module.name)
    return [get_dispatcher()._cache.path for get_dispatcher in _kernels]


def _compile(function: Callable[..., Any], **options: bool) -> Any:
    dispatcher = numba.njit(pipeline_class=_KernelCompiler, **options, **_OPTIONS)(function)
    name = f"{function.__module__}.{function.__name__}-{_build_digest(inspect.getfile(function))}"
    dispatcher._cache = KernelCache(name, _routines)
    dispatcher.compile(_get_arg_types(function))
    dispatcher.disable_compile()
    return dispatcher


def _get_arg_types(function: Callable[..., Any]) -> tuple[types.Type, ...]:
    parameters = inspect.signature(function).parameters.values()
    return tuple(_to_numba_type(parameter.annotation) for parameter in parameters)


def _to_numba_type(annotation: Any) -> types.Type:
    return _SCALAR_TYPES.get(annotation) or get_args(annotation)[1]


@functools.cache
def _build_digest(defining_file: str) -> str:
    versions = sys.implementation.cache_tag, getattr(sys, "abiflags", ""), numba.__version__
    digest = hashlib.sha256(repr((versions, TARGET, numba.config.BOUNDSCHECK)).encode())
    for source in Path(defining_file), *sorted(Path(kernels.__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:12]


class _KernelLibrary(codegen.JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            if function.linkage.name == "linkonce_odr":  # A helper, to be dropped once inlined.
                function.linkage = "internal"
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)


class _HelperLibrary(_KernelLibrary):
    """Code that is only ever copied into kernels."""

    @property
    def codegen(self) -> "_HelperLibrary":
        return self  # Numba reads this only to call `set_env`.

    def set_env(self, name: str, environment: Any) -> None:
        """Do nothing: a helper has no machine code that would need its Python environment."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _KernelCompiler(compiler.Compiler):
    """Generates machine code."""

    library_class = _KernelLibrary

    def compile_extra(self, function: Any) -> Any:
        """Compile a Python function."""
        self.state.library = self.library_class(self.state.targetctx.codegen(), function.__name__)
        self.state.library.enable_object_caching()
        with global_compiler_lock, _pause_garbage_collector():
            return super().compile_extra(function)


class _HelperCompiler(_KernelCompiler):
    """Generates LLVM IR for kernels to inline."""

    library_class = _HelperLibrary


@contextlib.contextmanager
def _pause_garbage_collector() -> Iterator[None]:
    """Pause the garbage collector, which would take a tenth of the compiler's time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
