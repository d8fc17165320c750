"""One R process for the whole run. It holds the data, so that only R's own work is timed."""

import atexit
import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

_LIST_VERSIONS = (
    'x <- installed.packages(); cat(paste(x[, "Package"], x[, "Version"]), sep = "\\n")'
)
# R too keeps freed memory, and faults some in at the start: see `timing.reserve_heap`.
_MALLOC_VARIABLES = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
_SERVER = """
local({
    numeric(1e8)
    commands <- file("stdin", "r")
    while (length(command <- readLines(commands, 1))) {
        result <- try(eval(parse(text = command), globalenv()), silent = TRUE)
        failed <- inherits(result, "try-error")
        cat(if (failed) gsub("\\n", " ", result) else "done", "\\n", sep = "")
        flush(stdout())
    }
})
"""


@functools.cache
def read_versions() -> dict[str, str]:
    """Return the version of each R package, or nothing if `Rscript` is not on the PATH."""
    if not shutil.which("Rscript"):
        return {}
    listing = subprocess.run(["Rscript", "-e", _LIST_VERSIONS], capture_output=True, text=True)
    return dict(line.split() for line in listing.stdout.splitlines())


def load_data(package: str, **arrays: Any) -> None:
    """If `package` is installed, attach it, and replace R's variables with `arrays`."""
    if package not in read_versions():
        return
    run_code(f"rm(list = ls()); invisible(gc()); suppressMessages(library({package}))")
    path = _start_process()[1]
    for name, values in arrays.items():
        np.asarray(values, float).T.tofile(path)
        run_code(f'{name} <- readBin("{path}", "double", {values.size})')
        if values.ndim == 2:
            run_code(f"dim({name}) <- c{values.shape}")
        if values.dtype.kind == "i":
            run_code(f'storage.mode({name}) <- "integer"')


def run_code(code: str) -> None:
    """Run one line of R, and wait for it."""
    process = _start_process()[0]
    print(code, file=process.stdin, flush=True)
    if not (reply := process.stdout.readline()):
        _start_process.cache_clear()  # So that later benchmarks get a new process.
    if reply != "done\n":
        raise RuntimeError(f"R failed on code={code!r}: {reply or 'Rscript exited'}")


def evaluate_expression(expression: str) -> np.ndarray:
    """Return the numbers of an R expression, in column-major order."""
    path = _start_process()[1]
    run_code(f'writeBin(as.vector(as.matrix({expression})), "{path}")')
    return np.fromfile(path)


@functools.cache
def _start_process() -> tuple[Any, str]:
    """Return the process, and the path of the file through which arrays pass."""
    directory = Path(tempfile.mkdtemp())
    (script := directory / "server.R").write_text(_SERVER)
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen(
        ["Rscript", script], text=True, env=os.environ | _MALLOC_VARIABLES, **pipes
    )
    atexit.register(shutil.rmtree, directory)
    atexit.register(process.communicate)
    return process, (directory / "values").as_posix()
