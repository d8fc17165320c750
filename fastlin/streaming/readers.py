"""Opening the sources that users pass as `batches`, and reading them in bounded memory.

Arrow's scanner decodes an entire Parquet row group, often a million rows, before it yields a batch.
`ParquetFile` decodes one batch at a time, so it is used wherever it gives the same values.
"""

import copy
import itertools
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from fastlin.inputs.dask import is_dask
from fastlin.streaming.files import (
    is_dataset,
    require_consistent_scans,
    require_file_columns,
    widen_dataset,
)

_SCAN_NODES = re.compile(r"PARQUET|IPC|SEQ_SCAN|\bDF\b", re.IGNORECASE)
_EXPENSIVE_NODES = re.compile(
    r"CSV|JSON|PYTHON|ARROW|PANDAS|JOIN|GROUP|AGGREGATE|UNIQUE|SAMPLE|SORT|ORDER"
)
_MAX_BATCH_ELEMENTS = 1 << 21  # 16 MB of float64, which amortises a batch's fixed cost.
_MAX_GROUPED_BATCH_ELEMENTS = 1 << 24  # With group labels, that cost is paid for each label.
_BUFFER_BYTES = 1 << 16  # Pages are then decoded as they are read, while still in the cache.

Reader = Callable[[], Iterable[Any]]


def open_readers(
    source: Any, names: list[str] | None, required: list[str] | None
) -> tuple[Iterable[Reader], bool]:
    """Return a reader for each part, and whether a batch is unchanged while the next is read.

    A part is a Parquet row group, which is decoded only if its reader is called, or else a batch.
    Only the columns in `names` need be read. If `required` is given, a file may lack any others,
    which are then null. A generator may overwrite the buffers of a batch that it has yielded, even
    if that is an Arrow table.
    """
    if is_dataset(source):
        source = _prepare_dataset(source, names, required)
        if readers := _make_readers(source, names, _MAX_BATCH_ELEMENTS, use_threads=True):
            return readers, True
        scan = _scan_dataset(source, names, names if required is None else required)
        return wrap_batches(_wrap_scan_errors(scan, "A file")), True
    batches, is_immutable = _open_tables(source, names)
    return wrap_batches(batches), is_immutable


def wrap_batches(batches: Iterable[Any]) -> Iterator[Reader]:
    """Return a reader for each batch."""
    return (partial(iter, [batch]) for batch in batches)


def _open_tables(source: Any, names: list[str] | None) -> tuple[Iterable[Any], bool]:
    if is_dask(source):
        raise ValueError("Pass Dask collections to fit or predict, not as batches.")
    if hasattr(source, "collect_batches"):
        if names:  # Select by index, since Polars takes names such as "^x$" as patterns.
            require_columns(present := source.collect_schema().names(), names)
            source = source.select(sys.modules["polars"].nth([*map(present.index, names)]))
        return source.collect_batches(), True
    require_consistent_scans(source, names)
    if names and hasattr(source, "sql_query") and {*names} <= {*source.columns}:
        source = source.project(", ".join('"' + name.replace('"', '""') + '"' for name in names))
    if _is_frame(source):
        return [source], True
    if hasattr(source, "to_reader"):
        return source.to_reader(), True
    if hasattr(source, "__arrow_c_stream__"):
        try:
            import pyarrow
        except ImportError as error:
            raise ImportError(
                'Arrow streams need fastlin\'s arrow extra: pip install ".[arrow]" in a clone.'
            ) from error
        return pyarrow.RecordBatchReader.from_stream(source), True
    if not isinstance(source, Iterable) or isinstance(source, str):
        raise ValueError(
            f"A {type(source).__name__} is not a source of batches. For files, pass a pyarrow "
            "dataset, and for DuckDB, the relation that sql() returns."
        )
    return source, isinstance(source, list | tuple)


def count_rows(source: Any) -> int | None:
    """Return the number of rows, if that is known or is in the files' metadata."""
    if isinstance(source, list | tuple):
        return sum(get_length(b[0] if isinstance(b, list | tuple) and b else b) for b in source)
    if _is_frame(source) or hasattr(source, "num_rows"):
        return len(source)
    if is_dataset(source):
        kind = type(getattr(source, "format", None)).__name__
        return None if kind.startswith(("Csv", "Json")) else source.count_rows()
    if hasattr(source, "collect_batches") and _is_simple_scan(source.explain()):
        return source.select(sys.modules["polars"].len()).collect().item()
    if hasattr(source, "sql_query") and _is_simple_scan(source.explain()):
        return len(source)
    return None


def has_fixed_parts(source: Any) -> bool:
    """Return whether every read of `source` gives the same rows in the same parts."""
    is_table = _is_frame(source) or hasattr(source, "num_rows")
    return isinstance(source, list | tuple) or is_table or is_dataset(source)


def get_length(values: Any) -> int:
    """Return the number of rows of an array or a table, and zero for anything else."""
    shape = getattr(values, "shape", None)
    return int(shape[0]) if shape else len(values) if hasattr(values, "__len__") else 0


def _is_simple_scan(plan: str) -> bool:
    """Return whether a Polars or DuckDB query can be counted quickly, and then run again."""
    return bool(_SCAN_NODES.search(plan)) and not _EXPENSIVE_NODES.search(
        plan.replace("Csv", "CSV")
    )


def _is_frame(source: Any) -> bool:
    """Return whether `source` is a pandas or a Polars frame."""
    return hasattr(type(source), "iloc") or hasattr(type(source), "iter_slices")


def require_columns(present: list[str], names: list[str], hint: str = "") -> None:
    """Raise unless all columns in `names` are in `present`."""
    if missing := sorted({*names} - {*present}):
        raise ValueError(f"There is no column {missing[0]!r} among {present}.{hint}")


def require_dataset_columns(dataset: Any, names: list[str]) -> None:
    """Raise unless the dataset's schema has all columns in `names`."""
    if missing := {*names} - {*dataset.schema.names}:
        hint = ' For partition directories, open the dataset with partitioning="hive".'
        is_key = any(f"{min(missing)}=" in path for path in getattr(dataset, "files", [])[:1])
        require_columns(dataset.schema.names, names, hint * is_key)


def _prepare_dataset(dataset: Any, names: list[str] | None, required: list[str] | None) -> Any:
    dataset = widen_dataset(dataset, names, required)
    require_dataset_columns(dataset, names or [])
    return dataset


def _scan_dataset(
    dataset: Any, names: list[str] | None, required: list[str] | None
) -> Iterator[Any]:
    for batch, file in dataset.scanner(columns=names, **_get_scan_options(dataset)).scan_batches():
        # A text file's columns are inspected only now, if one may have been filled with nulls.
        if any(column.null_count == len(batch) for column in batch.columns):
            require_file_columns(dataset, file, required)
        yield batch


def open_row_groups(
    source: Any, names: list[str] | None, required: list[str] | None, has_labels: bool
) -> Iterator[Reader] | None:
    """Return a reader for each row group of a Parquet dataset, to run on any thread.

    Return None for any other source, or if there are fewer than two row groups.
    """
    max_elements = _MAX_GROUPED_BATCH_ELEMENTS if has_labels else _MAX_BATCH_ELEMENTS
    if not (is_dataset(source) and _is_parquet(source)):
        return None
    dataset = _prepare_dataset(source, names, required)
    if not (readers := _make_readers(dataset, names, max_elements, use_threads=False)):
        return None
    first_two = list(itertools.islice(readers, 2))
    return itertools.chain(first_two, readers) if len(first_two) == 2 else None


def _make_readers(
    dataset: Any, names: list[str] | None, max_elements: int, use_threads: bool
) -> Iterator[Reader] | None:
    names = names or dataset.schema.names
    if not _is_parquet(dataset):
        return None
    try:
        files = dataset.get_fragments()
    except ValueError:  # A filtered dataset does not expose its fragments.
        return None
    options = _get_scan_options(dataset) | {"use_threads": use_threads}
    return (
        partial(_read_row_group, dataset, file, group.id, names, max_elements, options)
        for file in files
        for group in file.row_groups
    )


def _read_row_group(
    dataset: Any,
    file: Any,
    index: int,
    names: list[str],
    max_elements: int,
    options: dict[str, Any],
) -> Iterator[Any]:
    import pyarrow.dataset
    import pyarrow.parquet

    schema = pyarrow.schema(map(dataset.schema.field, names), dataset.schema.metadata)
    partition_keys = pyarrow.dataset.get_partition_keys(file.partition_expression)
    stored = [name for name in names if name not in partition_keys]
    with file.open() as stream:
        reader = pyarrow.parquet.ParquetFile(
            stream,
            metadata=file.metadata,
            buffer_size=_BUFFER_BYTES,
            pre_buffer=False,
            page_checksum_verification=options["fragment_scan_options"].page_checksum_verification,
        )
        types = {field.name: field.type for field in reader.schema_arrow}
        if not stored or any(types.get(name) != schema.field(name).type for name in stored):
            # The scanner converts types, and fills in an index column that a file lacks.
            row_group = file.subset(row_group_ids=[index])
            batches = row_group.to_batches(dataset.schema, names, **options)
            yield from _wrap_scan_errors(batches, file.path)
            return
        batch_size = max_elements // len(names)
        for batch in reader.iter_batches(batch_size, [index], stored, options["use_threads"]):
            columns = [
                pyarrow.repeat(pyarrow.scalar(partition_keys[field.name], field.type), len(batch))
                if field.name in partition_keys
                else batch[field.name]
                for field in schema
            ]
            yield pyarrow.RecordBatch.from_arrays(columns, schema=schema)


def _wrap_scan_errors(batches: Iterable[Any], subject: str) -> Iterator[Any]:
    arrow = sys.modules["pyarrow"]
    try:
        yield from batches
    except (arrow.ArrowInvalid, arrow.ArrowNotImplementedError) as error:
        raise ValueError(
            f"{subject} could not be read: {error}. If the files' column types differ, open the "
            "dataset with a schema= that is valid for all of them."
        ) from error


def _is_parquet(dataset: Any) -> bool:
    parquet = sys.modules["pyarrow.dataset"].ParquetFileFormat
    return isinstance(getattr(dataset, "format", None), parquet)


def _get_scan_options(dataset: Any) -> dict[str, Any]:
    """Return the dataset's scan options with small buffers, since the defaults hold whole files."""
    options: dict[str, Any] = {"batch_readahead": 2, "fragment_readahead": 1}
    if _is_parquet(dataset):
        parquet = copy.copy(dataset.format.default_fragment_scan_options)
        parquet.pre_buffer, parquet.use_buffered_stream = False, True
        parquet.buffer_size = _BUFFER_BYTES
        options["fragment_scan_options"] = parquet
    return options
