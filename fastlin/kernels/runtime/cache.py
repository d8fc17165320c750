"""A disk cache for compiled kernels. If it is corrupt or I/O fails, they are recompiled.

Numba's own cache raises on a truncated file or a full disk, and would run corrupted machine code.
It also ignores a read-only directory, and imports the whole compiler before it reads.
"""

import contextlib
import hashlib
import pickle
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from numba.core import caching, compiler, config, serialize
from numba.misc.appdirs import user_cache_dir

from fastlin import kernels

_CHECKSUM_BYTES = hashlib.sha256().digest_size


class KernelCache(caching.NullCache):
    """The cache for a function with one signature: one file, with a checksum and then the code."""

    def __init__(self, name: str, routines: Mapping[str, Callable[[], None]]) -> None:
        """`name` is unique to this build. `routines` maps symbols to functions that link them."""
        self._name, self._routines = name, routines
        self.path: Path | None = None
        """The file that holds the code, once there is one."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Return the code from the first directory that has a copy with a valid checksum."""
        for path in self._list_paths():
            try:
                content = path.read_bytes()
            except OSError:
                continue
            checksum, code = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
            if checksum == self._compute_checksum(code):
                for symbol, link_symbol in list(self._routines.items()):
                    if symbol.encode() in code:
                        link_symbol()
                self._record_access(path, "loaded from")
                return compiler.CompileResult._rebuild(context, *pickle.loads(code))
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        """Save the code in the first writable directory."""
        code = serialize.dumps(compiled._reduce())
        for path in self._list_paths():
            # Other processes must not read a partially written file.
            temporary_path = path.with_suffix(f".{uuid.uuid4().hex}")
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                temporary_path.write_bytes(self._compute_checksum(code) + code)
                return self._record_access(temporary_path.replace(path), "saved to")
            except OSError:
                with contextlib.suppress(OSError):
                    temporary_path.unlink()
        return None

    def _list_paths(self) -> list[Path]:
        package_cache = Path(kernels.__file__).with_name("__pycache__")
        directories = [package_cache, Path(user_cache_dir("fastlin", False))]
        if config.CACHE_DIR:
            directories = [Path(config.CACHE_DIR, "fastlin")]
        return [directory / f"{self._name}.nbc" for directory in directories]

    def _record_access(self, path: Path, action: str) -> None:
        self.path = path
        caching._cache_log("[cache] data %s %r", action, str(path))

    def _compute_checksum(self, code: bytes) -> bytes:
        """Hash the name with the code, so that a renamed file fails the check."""
        return hashlib.sha256(self._name.encode() + code).digest()
