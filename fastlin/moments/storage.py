"""The file format of saved moments, which `docs/moments.md` describes, and atomic writes."""

import contextlib
import functools
import json
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, cast
from zipfile import ZipFile

import numpy as np

from fastlin.inputs import Schema
from fastlin.inputs.levels import Encoding, Levels
from fastlin.inputs.names import Names
from fastlin.moments.sums import CentredSums
from fastlin.serialization.labels import from_json, to_json

FORMAT, VERSION = "fastlin.Moments", 3
_UNIMPUTED_VERSION = 2  # Moments that are not imputed keep the version that older releases read.
_OWNER_ONLY_MODE = 0o600
_DEFAULT_MODE = 0o666


def save(path: str | os.PathLike[str], sums: CentredSums, schema: Schema) -> None:
    """Write the sums and the schema to `path` atomically."""
    header = {
        "format": FORMAT,
        "version": VERSION if schema.is_imputed else _UNIMPUTED_VERSION,
        "n_samples": int(sums.n_samples),
        "log_weights": sums.log_weights,
        "factors": _serialize_encoding(sums.encoding),
        "y_is_vector": schema.y_is_vector,
        "feature_names": _serialize_names(schema.feature_names),
        "target_names": _serialize_names(schema.target_names),
    }
    if sums.encoding and schema.is_imputed:
        header |= {"fill_values": sums.fill_values, "indicators": sums.encoding.indicators}
    arrays: dict[str, Any] = {"header": np.array(json.dumps(header)), **_get_array_views(sums)}
    with open_atomic_writer(path) as file:
        np.savez(file, **arrays)


def load(path: str | os.PathLike[str]) -> tuple[CentredSums, Schema]:
    """Return the sums and the schema in a file, or raise ValueError if it is invalid."""
    with Path(path).open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                # NumPy trusts an array's header, and may stop reading before the checksum.
                if member := cast(ZipFile, archive.zip).testzip():
                    raise ValueError(f"{member} fails its checksum")
                header = json.loads(str(archive["header"]))
                if header["format"] != FORMAT:
                    raise ValueError(f"its format is {header['format']!r}, not {FORMAT!r}")
                if (version := header["version"]) in range(1, VERSION + 1):
                    return _read_archive(archive, header)
        except MemoryError:
            raise
        except Exception as error:  # Each parser and decompressor has its own exception types.
            raise ValueError(
                f"{path} is damaged, or is not a file from Moments.save ({error})."
            ) from None
    raise ValueError(
        f"{path} has format version {version}, but this fastlin reads up to version "
        f"{VERSION}. Upgrade it."
    )


def _serialize_names(names: Names) -> Names:
    return names if names and {*map(type, names)} <= {str, int} else None


def _deserialize_names(header: dict[str, Any], key: str, count: int) -> Names:
    names = header[key] and tuple(name if type(name) is int else str(name) for name in header[key])
    if names is not None and len(names) != count:
        raise ValueError(f"{key} has length {len(names)}, not {count}")
    return names


def _serialize_encoding(encoding: Encoding | None) -> list[dict[str, Any]]:
    factors: list[dict[str, Any]] = []
    for j, levels in (encoding.levels if encoding else {}).items():
        labels = [*map(to_json, levels.labels)]
        factors.append({"position": j, "declared": levels.is_declared, "levels": labels})
        if superset := levels.declared_superset:
            factors[-1]["order"] = [*map(to_json, superset.labels)]
    return factors


def _deserialize_encoding(header: dict[str, Any], n_features: int) -> Encoding | None:
    levels = {}
    for item in header.get("factors", []):
        order = [*map(from_json, item.get("order", ()))] or bool(item["declared"])
        levels[int(item["position"])] = Levels.deserialize(map(from_json, item["levels"]), order)
    fill_values = tuple(map(float, header.get("fill_values", ())))
    indicators = tuple(map(int, header.get("indicators", ())))
    n_inputs = n_features - len(indicators) - sum(len(factor) - 1 for factor in levels.values())
    if not all(0 <= j < n_inputs for j in levels):
        raise ValueError(f"factor positions {[*levels]} do not fit {n_inputs} columns")
    if [*indicators] != sorted({*indicators} & {*range(len(fill_values))} - {*levels}):
        raise ValueError(f"indicators {indicators} must be ascending indices of numeric columns")
    if len(fill_values) not in (0, n_inputs) or not np.isfinite(fill_values).all():
        raise ValueError(f"fill_values must be {n_inputs} finite numbers")
    return Encoding(n_inputs, levels, b"", fill_values, indicators).or_none()


def _get_array_views(sums: CentredSums) -> dict[str, np.ndarray]:
    """Return views of the sums, by their names in the file."""
    return {
        "weight": sums.weight_double_double,
        "means": sums.means,
        "squares": sums.squares,
        "products": sums.products,
        "rounding": sums.rounding,
        "resolution": sums.resolution,
        "exponents": sums.get_exponents(),
    }


def _read_archive(archive: Any, header: dict[str, Any]) -> tuple[CentredSums, Schema]:
    products = archive["products"]
    _, p, q = products.shape
    exponents = np.zeros(q + 1, np.int64)
    n_samples = int(header["n_samples"])
    sums = CentredSums(np.zeros((2, p + 2, q + 1)), np.zeros(q), np.zeros(q), n_samples)
    for name, view in _get_array_views(sums._replace(exponents=exponents)).items():
        if name == "resolution" and header["version"] == 1:
            continue
        values = products if name == "products" else archive[name]
        if values.shape != view.shape or not np.isfinite(values).all():
            raise ValueError(f"{name} must have shape {view.shape} and finite values")
        np.copyto(view, values, casting="equiv")
    encoding = _deserialize_encoding(header, p)
    n_inputs = encoding.n_inputs if encoding else p
    feature_names = _deserialize_names(header, "feature_names", n_inputs)
    target_names = _deserialize_names(header, "target_names", q - p)
    if not (0 < p < q and sums.weight > 0 and sums.n_samples > 0):
        raise ValueError("it has no rows, features or targets")
    if header["version"] == 1:
        sums = sums.with_bounded_resolution()
    sums = sums._replace(
        exponents=exponents if exponents.any() else None,
        log_weights=float(header["log_weights"]),
        encoding=encoding,
    )
    return sums, sums.build_schema(feature_names, target_names, bool(header["y_is_vector"]))


@contextlib.contextmanager
def open_atomic_writer(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Yield a temporary file that, on success, replaces `path` or the file that it links to.

    No user gains read access who lacked it before.
    """
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"The directory of {path} does not exist.")
    # A rename ignores the file's own permissions, and would even replace a pipe or a device.
    exists = target.exists()
    if exists and not target.is_file():
        raise FileExistsError(f"{path} is not a regular file. Save to another path.")
    if exists and not os.access(target, os.W_OK):
        raise PermissionError(f"{path} is read-only. Make it writable, or save to another path.")
    temporary_path = target.with_name(f".{uuid.uuid4().hex}.tmp")
    opener = functools.partial(os.open, mode=_OWNER_ONLY_MODE if exists else _DEFAULT_MODE)
    try:
        with open(temporary_path, "xb", opener=opener) as file:
            if exists:
                with contextlib.suppress(OSError):  # Some file systems have no permissions.
                    _copy_permissions(target, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def _copy_permissions(old: Path, new: Path) -> None:
    """Give `new` the owner, group and permissions of `old`, as far as this user may."""
    status = old.stat()
    if sys.platform != "win32":
        for owner, group in (-1, status.st_gid), (status.st_uid, -1):
            with contextlib.suppress(OSError):
                os.chown(new, owner, group)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # Drop any ACL inherited from the directory.
            os.removexattr(new, "system.posix_acl_access")
    if new.stat().st_gid == status.st_gid:
        shutil.copystat(old, new)  # Copies any ACL, and the mtime, which the write then updates.
    else:
        # The group differs, so grant only the permissions that both the old group and others had.
        common_bits = status.st_mode & (status.st_mode >> 3) & 0o7
        new.chmod(_OWNER_ONLY_MODE | common_bits << 3 | common_bits)
