"""What a source's files show, but its batches do not: their order, column types and stored index.

A pyarrow dataset and a DuckDB relation convert every file to the column types of the first, and a
dataset fills a column that a file lacks with nulls. All readers sort file names as text.
"""

import contextlib
import glob
import io
import itertools
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from fastlin.inputs.dask import iter_file_tables
from fastlin.inputs.frame import list_column_labels, list_index_columns

_SQL_STRING = r"'(?:[^']|'')*'"
_SQL_SCAN = re.compile(
    rf"\b(?:from|join|(?P<function>read_\w+|\w+_scan)\s*\()\s*(?:\w*\.?list_value\(|\[)?\s*"
    rf"(?P<paths>(?:{_SQL_STRING}\s*,?\s*)+)"
    rf"(?(function)(?P<options>(?:{_SQL_STRING}|\([^()]*\)|[^'()])*)\)?)",
    re.IGNORECASE,
)
_CSV_DIALECT_OPTION = re.compile(
    r"\b(?:delim|sep|quote|escape|comment|skip|header|nullstr|encoding|compression|normalize_names)"
    rf"\s*(?::=|=>?)\s*(?:{_SQL_STRING}|\[[^]]*]|\w+\b(?!\s*\())",
    re.IGNORECASE,
)
_SQL_INTEGER_SUFFIXES = "INT", "INTEGER"
_CSV_PATH = re.compile(r"\.[ct]sv(\.gz|\.zst)?$", re.IGNORECASE)
_CODECS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2", ".lz4": "lz4"}
_POLARS_PATHS = re.compile(r'"Paths":(\[.*?}])')
_HASH_OR_NUMBER = re.compile(r"[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}|[\da-f]{32,}|(\d+)")
_SORT_NODE = re.compile(r"SORT BY|(?i:ORDER[ _]BY)")
_TYPED_FORMATS = "ParquetFileFormat", "IpcFileFormat", "FeatherFileFormat", "OrcFileFormat"


def is_dataset(source: Any) -> bool:
    """Return whether `source` is a pyarrow dataset."""
    datasets = sys.modules.get("pyarrow.dataset")
    return datasets is not None and isinstance(source, datasets.Dataset)


def widen_dataset(dataset: Any, names: list[str] | None, required: list[str] | None) -> Any:
    """Return the dataset with the columns of all its files, and types that hold all their values.

    Only `names` are read, where None means all columns. Raise if a file lacks one of them or, if
    `required` is given, one of those.
    """
    fragments, schema = [*_iter_fragments(dataset)], dataset.schema
    # The types of a text file are not stored, and inferring them would parse it twice.
    typed = [f for f in fragments if type(getattr(f, "format", None)).__name__ in _TYPED_FORMATS]
    for file in typed:
        require_file_columns(dataset, file, names if required is None else required)
    by_schema = _deduplicate_schemas((file.physical_schema, file) for file in typed)
    others = [other for other, _ in by_schema]
    if not (names and {*names} <= {*schema.names}):
        others += _infer_text_schemas(fragments)
    if all(other == schema for other in others):
        return dataset
    # pyarrow infers the schema from this file. Where they differ, the user declared the schema.
    first = next(dataset._get_fragments(None))
    is_inferred = {*first.physical_schema.names} <= {*schema.names}
    for other in others:
        used = {*names} if names else {*other.names} - _list_index_columns(other)
        for field in other if names or is_inferred else ():
            if field.name in used and field.name not in schema.names:
                if required is None:
                    raise _make_missing_column_error(first, field.name)
                schema = schema.append(field.with_nullable(True))
    for name, dtype in _find_wider_types([schema, *(other for other, _ in by_schema)]).items():
        index = schema.get_field_index(name)
        if index >= 0 and _get_type(first.physical_schema, name) in (None, schema.types[index]):
            schema = schema.set(index, schema.field(index).with_type(dtype))
    return dataset if schema == dataset.schema else _rebuild_dataset(dataset, schema, sort=False)


def require_file_columns(dataset: Any, file: Any, names: list[str] | None) -> None:
    """Raise if a fragment with rows lacks a column in `names` or in the dataset's filter."""
    keys = sys.modules["pyarrow.dataset"].get_partition_keys(file.partition_expression)
    if absent := {*dataset.schema.names} - {*file.physical_schema.names, *keys}:
        used = absent - _list_index_columns(dataset.schema) if names is None else names
        expression = "" if _get_filter(dataset) is None else str(_get_filter(dataset))
        missing = [name for name in absent if name in used or _contains_word(expression, name)]
        if missing and file.count_rows():
            raise _make_missing_column_error(file, min(missing))


def sort_files(source: Any) -> Any:
    """Return the source with its files in natural order (2 before 10), for consecutive folds.

    Raise for a query that reads them in another order, since it cannot be rewritten.
    """
    if is_dataset(source):
        paths = [getattr(file, "path", "") for file in _iter_fragments(source)]
        needs_sort = hasattr(source, "children") or _sort_naturally(paths) != paths
        return _rebuild_dataset(source, source.schema, sort=True) if needs_sort else source
    if (scans := _list_scans(source)) and not _SORT_NODE.search(plan := source.explain()):
        for paths in scans + [[*itertools.chain(*scans)]] * ("UNION" in plan.upper()):
            require_natural_order(paths)
    return source


def require_natural_order(paths: list[str]) -> None:
    """Raise if numbered files are read in the order of their names as text."""
    for actual, expected in zip(paths, _sort_naturally(paths), strict=True):
        if actual != expected:
            raise ValueError(
                f"{actual!r} is read before {expected!r}, so the folds of cv would not be "
                "consecutive. Pass the reader a list of the files in numeric order, sort the "
                "rows, or pass a pyarrow dataset to fit_batches."
            )


def find_stored_indexes(source: Any) -> list[str]:
    """Return the columns of a Polars or DuckDB query that its files store as a pandas index."""
    names, first_paths = [], [paths[0] for paths in _list_scans(source)]
    for path in filter(os.path.isfile, first_paths):
        names += json.loads(_read_pandas_metadata(source, path)).get("index_columns", [])
    return [name for name in names if isinstance(name, str)]  # A RangeIndex is not a column.


def require_no_omitted_columns(frame: Any) -> None:
    """Raise if a Dask frame has all columns of its first file, but a later file has more."""
    for files in iter_file_tables(frame):
        _require_no_extra_columns(
            (path, [*{*list_column_labels(table)} - {*list_index_columns(table), *frame.columns}])
            for path, table in files
        )


def require_consistent_scans(source: Any, names: list[str] | None) -> None:
    """Raise if DuckDB would round values, omit a column, or match CSV columns by position."""
    if not _is_relation(source):
        return
    sql = _expand_views(source)
    query = _SQL_SCAN.sub(" ", sql)
    used = {*(names or source.columns), *re.findall(r"\w+", query), *query.split('"')}
    has_star = re.search(r"(select|[,.])\s*\*|^(?!.*select)", query, re.IGNORECASE | re.DOTALL)
    for scan in _SQL_SCAN.finditer(sql):
        if not (paths := _list_paths(scan)):
            continue
        if "csv" in (scan["function"] or "").lower() or _CSV_PATH.search(paths[0]):
            files = _check_csv_scan(scan, paths, used)
        elif len(paths) > 1 and _is_parquet_file(paths[0]) and not _is_union_by_name(scan):
            files = _check_parquet_scan(paths, used)
        else:
            continue
        if not files or names or not has_star or _is_union_by_name(scan):
            continue
        if {*files[0][1]} <= {*source.columns} or _contains_word(query.lower(), "exclude"):
            _require_no_extra_columns(files)


def _require_no_extra_columns(files: Iterable[tuple[str, list[str]]]) -> None:
    """Raise if a later `(path, columns)` has a column that the first lacks."""
    first = None
    for path, columns in files:
        first = first or (path, columns)
        if extra := {*columns} - {*first[1]}:
            raise ValueError(
                f"{first[0]!r} has no column {min(extra)!r}, but {path!r} has, and the reader "
                "takes the first file's columns. Add the column to that file, omit the file, or "
                "do not use the column. Estimators can count it as missing there, given a pyarrow "
                'dataset of the files and missing="impute".'
            )


def _is_union_by_name(scan: re.Match[str]) -> bool:
    return bool(re.search(r"union_by_name\W+(true|1|cast\('t')", scan[0], re.IGNORECASE))


def _check_parquet_scan(paths: list[str], used: set[str]) -> list[tuple[str, list[str]]]:
    """Raise if DuckDB would narrow a used column. Return a path and columns for each schema."""
    from pyarrow.parquet import read_schema

    files = _deduplicate_schemas((read_schema(p), p) for p in paths if _is_parquet_file(p))
    for name, dtype in _find_wider_types([schema for schema, _ in files]).items():
        first_type = _get_type(files[0][0], name) or dtype
        if name in used and first_type not in (dtype, "double") and "string" not in str(first_type):
            raise ValueError(
                f"Column {name!r} is {first_type} in {paths[0]!r}, but other files need "
                f"{dtype}, and DuckDB converts them to the first file's type. Pass "
                "union_by_name=True to read_parquet."
            )
    return [(path, [*{*schema.names} - _list_index_columns(schema)]) for schema, path in files]


def _check_csv_scan(
    scan: re.Match[str], paths: list[str], used: set[str]
) -> list[tuple[str, list[str]]]:
    """Raise if DuckDB would misread a used column. Return a path and columns for each header."""
    duckdb, options = sys.modules["duckdb"], scan["options"] or ""
    dialect = "".join(f", {option}" for option in _CSV_DIALECT_OPTION.findall(options))
    reader = f"read_csv($paths, ignore_errors=true, sample_size=2048{dialect}"
    skip_rows = int(skip[1]) if (skip := re.search(r"\bskip\W+(\d+)", dialect.lower())) else 0
    is_positional = re.search(r"\b(columns|names)\s*:?=", options, re.IGNORECASE)
    files: list[tuple[str, list[str]]] = []
    # If the scan is valid only on the user's connection, it cannot be checked.
    with duckdb.connect() as connection, contextlib.suppress(duckdb.Error):
        # Sniffing many files is slow, so that is done only to confirm an error.
        call = scan[0] if scan["function"] else f"read_csv([{scan['paths']}])"
        first_path = (
            "'" + paths[0].replace("'", "''") + "'" + "," * scan["paths"].rstrip().endswith(",")
        )
        types = _sniff_types(connection, call.replace(scan["paths"], first_path, 1))
        groups = _group_by_header(paths, skip_rows, [*types])
        for group in groups:
            columns = [*types]
            if len(groups) > 1:
                rows = connection.execute(f"describe from {reader})", {"paths": group[:1]})
                files.append((group[0], header := [row[0] for row in rows.fetchall()]))
                if not is_positional or _is_union_by_name(scan):
                    columns = header
                elif str(header).lower() != str(files[0][1]).lower():
                    raise ValueError(
                        f"{group[0]!r} has the columns {header}, but DuckDB matches them by "
                        f"position to {files[0][1]}. Pass union_by_name=True to read_csv."
                    )
            integers = {
                name: f"try_cast(#{index + 1} as double)"
                for index, name in enumerate(columns)
                if name in used and types.get(name, "").endswith(_SQL_INTEGER_SUFFIXES)
            }
            if not integers:
                continue
            tests = ", ".join(f"bool_or(isfinite({x}) and {x} % 1 != 0)" for x in integers.values())
            select = f"select {tests} from {reader}, all_varchar=true)"
            has_decimals = connection.execute(select, {"paths": group}).fetchone()
            for name in itertools.compress(integers, has_decimals):
                if not (types := _sniff_types(connection, call))[name].endswith(
                    _SQL_INTEGER_SUFFIXES
                ):
                    continue
                raise ValueError(
                    f"Column {name!r} has decimals in {group[0]!r}"
                    f"{' or a later file' * (len(group) > 1)}, but DuckDB rounds them to "
                    f"{types[name]}. Pass dtype={{{name!r}: 'DOUBLE'}} to read_csv (types= in SQL)."
                )
    return files


def _sniff_types(connection: Any, call: str) -> dict[str, str]:
    relation = connection.sql(f"from {call}")
    return dict(zip(relation.columns, map(str, relation.types), strict=True))


def _group_by_header(paths: list[str], skip_rows: int, columns: list[str]) -> list[list[str]]:
    """Group CSV files by header. They are one group unless `columns` come from the first header."""
    groups: dict[bytes, list[str]] = {}
    for path in paths:
        with open(path, "rb") as stream:
            header = _read_header_line(stream, path, skip_rows)
        text = "" if groups else header.decode(errors="replace")
        if not groups and not any(_contains_word(text, name) for name in columns):
            return [paths]
        groups.setdefault(header, []).append(path)
    return [*groups.values()]


def _read_header_line(stream: Any, path: str, skip_rows: int) -> bytes:
    """Return a CSV file's first line. Comparing these is much faster than inferring schemas."""
    if codec := _CODECS.get(os.path.splitext(path)[1]):
        import pyarrow

        stream = pyarrow.CompressedInputStream(stream, codec)
    return stream.read(1 << 16).lstrip().split(b"\n", skip_rows + 1)[: skip_rows + 1][-1]


def _infer_text_schemas(fragments: list[Any]) -> list[Any]:
    """Return the schema of a CSV file for each distinct header, and of the last JSON file."""
    by_header: dict[bytes | None, Any] = {}
    for file in fragments:
        kind = type(getattr(file, "format", None)).__name__
        if kind == "CsvFileFormat":
            options = file.format.default_fragment_scan_options.read_options
            if not (options.column_names or options.autogenerate_column_names):
                with file.open() as stream:
                    by_header[_read_header_line(stream, file.path, options.skip_rows)] = file
        elif kind == "JsonFileFormat":
            by_header[None] = file
    schemas = []
    for file in by_header.values() if len(by_header) > 1 or None in by_header else ():
        with contextlib.suppress(ValueError):  # The scanner then raises, or skips the file.
            schemas.append(file.physical_schema)
    return schemas


def _list_index_columns(schema: Any) -> set[str]:
    return {*list_index_columns(schema.empty_table())}


def _get_filter(dataset: Any) -> Any:
    # pyarrow has no public access to a dataset's filter, or to the fragments that it selects.
    return dataset._scan_options.get("filter")


def _iter_fragments(dataset: Any) -> Iterator[Any]:
    """Yield the fragments of a dataset, except partitions that its filter excludes."""
    return dataset._get_fragments(_get_filter(dataset))


def _rebuild_dataset(dataset: Any, schema: Any, sort: bool) -> Any:
    datasets = sys.modules["pyarrow.dataset"]
    if hasattr(dataset, "children"):
        children = [_rebuild_dataset(child, schema, sort) for child in dataset.children]
        result = datasets.UnionDataset(schema, children)
    elif hasattr(dataset, "files"):
        files = [*_iter_fragments(dataset)]
        if sort and _sort_naturally(paths := [file.path for file in files]) != paths:
            files.sort(key=lambda file: _pad_numbers(file.path))
        result = datasets.FileSystemDataset(files, schema, dataset.format)
    else:
        result = datasets.InMemoryDataset(dataset.to_table().cast(schema))
    return result if (expression := _get_filter(dataset)) is None else result.filter(expression)


def _deduplicate_schemas(files: Iterable[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """Return the first `(schema, file)` for each distinct schema."""
    distinct: list[tuple[Any, Any]] = []
    for schema, file in files:
        if not any(schema == other for other, _ in distinct):
            distinct.append((schema, file))
    return distinct


def _get_type(schema: Any, name: str) -> Any:
    index = schema.get_field_index(name)
    return schema.field(index).type if index >= 0 else None


def _find_wider_types(schemas: list[Any]) -> dict[str, Any]:
    """Return a common type for each column whose types differ, if it has one."""
    arrow, result = sys.modules["pyarrow"], {}
    # Arrow does not promote these types, but it does cast to them, with loss.
    promotions = {arrow.bool_(): arrow.uint8(), arrow.date32(): arrow.timestamp("s")}
    for name in dict.fromkeys(name for schema in schemas[1:] for name in schema.names):
        types = {_get_type(schema, name) for schema in schemas} - {None}
        if len(types) < 2:
            continue
        if len(types - {arrow.null()}) > 1:
            types = {promotions.get(dtype, dtype) for dtype in types}
        if any(map(arrow.types.is_decimal, types)) and any(map(arrow.types.is_floating, types)):
            types.add(arrow.float64())
        with contextlib.suppress(arrow.ArrowException):  # The scanner then converts, or raises.
            columns = [arrow.schema({name: dtype}) for dtype in types]
            result[name] = arrow.unify_schemas(columns, promote_options="permissive").types[0]
    return result


def _make_missing_column_error(file: Any, name: str) -> ValueError:
    return ValueError(
        f"{getattr(file, 'path', 'A table of batches')} has no column {name!r}: its columns are "
        f"{file.physical_schema.names}. Add the column to that file, omit the file from the "
        'dataset, or do not use the column. Estimators with missing="impute" count a feature that '
        "a file lacks as missing there."
    )


def _contains_word(text: str, word: str) -> bool:
    return bool(re.search(rf"(?<!\w){re.escape(word)}(?!\w)", text))


def _pad_numbers(path: str) -> str:
    return _HASH_OR_NUMBER.sub(lambda match: match[0].zfill(31) if match[1] else match[0], path)


def _sort_naturally(paths: list[str]) -> list[str]:
    """Sort paths by their numbers, if they are sorted as text. Any other order is the user's."""
    is_sorted = paths in (sorted(paths), sorted(paths, key=lambda path: path.split("/")))
    return sorted(paths, key=_pad_numbers) if is_sorted else paths


def _is_relation(source: Any) -> bool:
    return hasattr(type(source), "sql_query")


def _list_scans(source: Any) -> list[list[str]]:
    """Return the paths, in order, for each scan of files that a Polars or DuckDB query shows."""
    scans: list[list[str]] = []
    if _is_relation(source):
        scans = [*map(_list_paths, _SQL_SCAN.finditer(_expand_views(source)))]
    elif hasattr(type(source), "collect_batches"):
        # `explain` shows only the first path. This interface is the one for Polars' GPU engine.
        with contextlib.suppress(AttributeError):
            visitor = source._ldf.visit()
            nodes = [visitor.get_node()]
            while nodes:
                visitor.set_node(nodes.pop())
                nodes += reversed(visitor.get_inputs())
                try:
                    scans.append([*map(str, getattr(visitor.view_current_node(), "paths", ()))])
                except NotImplementedError as error:
                    if "ipc" in str(error):
                        return _list_serialised_scans(source)
    return [*filter(None, scans)]


def _list_serialised_scans(query: Any) -> list[list[str]]:
    """Return the scans of a Polars query that reads Arrow files, which its visitor cannot show."""
    query._ldf.serialize_json(plan := io.BytesIO())
    scans = map(json.loads, _POLARS_PATHS.findall(plan.getvalue().decode()))
    expanded = (
        [path for each in scan for path in _expand_pattern(*each.values())] for scan in scans
    )
    return [*filter(None, expanded)]


def _expand_views(relation: Any) -> str:
    """Return the SQL of a DuckDB relation, followed by that of the views that it reads."""
    sql = relation.sql_query()
    reads_name = re.search(r'\b(from|join)\s+("|\w+\b(?!\s*\())', sql, re.IGNORECASE)
    if not (reads_name and re.search("PARQUET|CSV", relation.explain().upper())):
        return sql
    # A subquery is the only access to the relation's connection that does not create a view.
    subquery = "(select list([view_name, sql]) from duckdb_views() where not internal)"
    views = dict(relation.limit(0).aggregate(f"count(*), {subquery}").fetchall()[0][1] or ())
    while found := [v for v in views if _contains_word(_SQL_SCAN.sub("", sql).lower(), v.lower())]:
        for name in found:  # DuckDB stores a path that follows FROM as an identifier.
            sql += "\n" + re.sub(r'(FROM|JOIN) "([^"]*\.\w[^"]*)"', r"\1 '\2'", views.pop(name))
    return sql


def _list_paths(scan: re.Match[str]) -> list[str]:
    patterns = [text[1:-1].replace("''", "'") for text in re.findall(_SQL_STRING, scan["paths"])]
    return [path for pattern in patterns for path in _expand_pattern(pattern)]


def _expand_pattern(pattern: str) -> list[str]:
    pattern = os.path.expanduser(pattern)
    pattern = os.path.join(pattern, "**") if os.path.isdir(pattern) else pattern
    paths = filter(os.path.isfile, glob.glob(pattern, recursive=True))
    return sorted(path for path in paths if os.path.getsize(path))


def _is_parquet_file(path: str) -> bool:
    return _read_magic_bytes(path) == b"PAR1"


def _read_magic_bytes(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(4)


def _read_pandas_metadata(source: Any, path: str) -> str | bytes:
    magic = _read_magic_bytes(path)
    if magic == b"PAR1" and not _is_relation(source):  # Polars does not need pyarrow.
        return sys.modules["polars"].read_parquet_metadata(path).get("pandas", "{}")
    if magic in (b"PAR1", b"ARRO"):
        with contextlib.suppress(ImportError, ValueError):  # A CSV header may start with "ARRO".
            import pyarrow.parquet

            is_parquet = magic == b"PAR1"
            schema = (
                pyarrow.parquet.read_schema(path)
                if is_parquet
                else pyarrow.ipc.open_file(path).schema
            )
            return (schema.metadata or {}).get(b"pandas", "{}")
    return "{}"
