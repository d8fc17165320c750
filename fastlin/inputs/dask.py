"""Row alignment across Dask collections, and the files that they read.

Dask optimises each collection separately, so two columns of one shuffled frame become two
shuffles, which may order the rows differently. Without optimisation, they share one shuffle.
`persist` removes the shuffles from a graph, so then only the index labels can show the order.
"""

import collections
import contextlib
import copy
import itertools
import math
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from fastlin.inputs.indexes import IndexOrder

_SHUFFLE_PREFIXES = "diskshuffle", "taskshuffle", "simpleshuffle", "p2pshuffle", "hashjoinp2p"
# A fused task's name starts with its first step. No shuffle comes before these.
_READER_PREFIXES = "read_", "read-", "readparquet", "frompandas", "array-", "original-"
_CSV_CHUNK_ROWS = 1 << 16


def is_dask(*arguments: Any) -> bool:
    """Return whether any argument is a Dask collection. An xarray is one only if it holds one."""
    if dask := sys.modules.get("dask"):
        for argument in arguments:
            if hasattr(type(argument), "__dask_graph__") and dask.is_dask_collection(argument):
                return True
    return False


def require_in_memory(data: Any, argument: str) -> None:
    """Raise for a dataset, a lazy frame, a relation or a generator, naming the method to use."""
    lazy_methods = "count_rows", "collect_batches", "sql_query", "read_next_batch", "__next__"
    if any(hasattr(type(data), method) for method in lazy_methods):
        raise ValueError(
            f"{argument} is a {type(data).__name__}, which is lazy and is read in batches. Use "
            "fit_batches(source, target=...) or predict_batches(source), or collect it first."
        )


def unwrap_xarray(argument: Any) -> Any:
    """Return the Dask array inside an xarray, and any other argument unchanged."""
    return argument.data if is_dask(argument) and hasattr(type(argument), "dims") else argument


def has_rows(argument: Any) -> bool:
    """Return whether an argument is neither None nor a scalar."""
    return not (argument is None or np.isscalar(argument) or getattr(argument, "ndim", None) == 0)


class Shuffles(NamedTuple):
    """The shuffles in a task graph, identified by task name, which determine its row order."""

    names: frozenset[str]
    on_disk: frozenset[str]
    """These order the rows differently in each run."""
    n_sources: int
    """The number of partitions that feed the shuffles. The order of the rows may depend on it."""
    persisted: dict[Any, Any]
    """Persisted partitions of frames or of their `.values`, by key. A shuffle may precede them.

    A partition of `.values` is None, since it has no index to inspect.
    """
    has_computed_data: bool
    """Whether the graph holds those, or other persisted blocks of unknown origin."""

    @classmethod
    def from_collection(cls, collection: Any) -> "Shuffles":
        """Inspect a collection's unoptimised graph. Any other argument has no shuffles."""
        from dask.optimization import cull

        graph = dict(collection.__dask_graph__()) if is_dask(collection) else {}
        outputs = [key for key in graph if _get_task_name(key).startswith(_SHUFFLE_PREFIXES)]
        names = frozenset(map(_get_task_name, outputs))
        dependencies = cull(graph, outputs)[1] if outputs else {}
        computed = {
            key: value
            for key, value in graph.items()
            if type(value).__name__ in ("DataFrame", "Series", "ndarray", "Future")
            and not _get_task_name(key).startswith(_READER_PREFIXES)
        }
        return cls(
            names,
            frozenset(name for name in names if name.startswith("diskshuffle")),
            sum(
                not inputs and "shuffle" not in _get_task_name(key)
                for key, inputs in dependencies.items()
            ),
            _find_persisted_partitions(collection, graph, computed),
            bool(computed),
        )


def require_same_shuffles(arguments: Mapping[str, Any]) -> frozenset[str]:
    """Raise if shuffles may order the arguments' rows differently. Return the shuffles' names."""
    by_argument = {
        name: Shuffles.from_collection(a) for name, a in arguments.items() if has_rows(a)
    }
    for (first_name, first), (name, second) in itertools.combinations(by_argument.items(), 2):
        subject = f"The rows of {first_name} and {name} cannot be paired"
        if second.on_disk != first.on_disk:
            raise ValueError(
                f"{subject}: they do not share one shuffle "
                "(as in set_index, sort_values or merge), and Dask's disk shuffle orders rows "
                "differently each time. Call dask.config.set({'dataframe.shuffle.method': "
                "'tasks'}) before you build them, or take both from a frame after its persist()."
            )
        if second.names and first.names and second.n_sources != first.n_sources:
            raise ValueError(
                f"{subject}: each has a separate shuffle, of partitions that Dask has merged "
                "differently. Call dask.config.set({'optimization.tune.active': False}) before you "
                "build them, or pass columns of one Dask frame rather than their .values."
            )
        if (first.persisted or second.persisted) and not _have_same_order(first, second):
            raise ValueError(
                f"{subject}: persist() computed them separately, so a shuffle (as in set_index, "
                "sort_values or merge) may have ordered their rows differently, and they have no "
                "unique index labels that show the same order. Call persist() once on the frame "
                "or array that both come from, and not on each of them."
            )
    return frozenset().union(*(shuffles.names for shuffles in by_argument.values()))


def _find_persisted_partitions(
    collection: Any, graph: dict[Any, Any], computed: dict[Any, Any]
) -> dict[Any, Any]:
    # A persisted frame's graph has an alias for each partition, which is data or a future.
    aliased = {task.target for task in graph.values() if type(task).__name__ == "Alias"}
    # An array of unknown length nearly always comes from a frame, whatever its tasks are named.
    is_unsized = hasattr(type(collection), "chunks") and computed and math.isnan(collection.size)
    persisted: dict[Any, Any] = {}
    for key, value in computed.items():
        name = _get_task_name(key)
        if re.search(r"\bvalues-[\da-f]{32}$", name) or (is_unsized and name == collection.name):
            persisted[key] = None
        elif key in aliased and not isinstance(value, np.ndarray):
            persisted[key] = value
    return persisted


def _have_same_order(first: Shuffles, second: Shuffles) -> bool:
    """Return False if persisted partitions may hide that two arguments have separate shuffles."""
    import dask

    may_be_shuffled = all(s.names or s.has_computed_data for s in (first, second))
    if not may_be_shuffled or first.persisted.keys() & second.persisted.keys():
        return True
    inspect = dask.delayed(IndexOrder.from_partition)
    tasks = [
        [inspect(dask.delayed(persisted[key], traverse=False)) for key in sorted(persisted)]
        for persisted in (first.persisted, second.persisted)
    ]
    return IndexOrder.are_equal(*dask.compute(*tasks))


def list_csv_paths(collection: Any) -> list[str]:
    """Return the CSV files, in order, from which an unshuffled Dask frame takes its partitions."""
    for node in _find_readers([collection], "read-csv"):
        if not Shuffles.from_collection(collection).names:
            return [file.path for file in _list_csv_blocks(node)]
    return []


def require_consistent_csv_files(*arguments: Any) -> None:
    """Raise if Dask would misread a CSV file, using the first file's header or boolean dtypes."""
    for node in _find_readers(arguments, "read-csv"):
        booleans = _list_used_booleans(node, arguments)
        block_counts = collections.Counter(file.path for file in _list_csv_blocks(node))
        if not booleans and not 1 < len(block_counts) < block_counts.total():
            continue
        first = None
        for path, head in _read_csv_files(node, has_rows=bool(booleans)):
            first = first or [*head]
            if block_counts[path] > 1 and [*head] != first:
                raise ValueError(
                    f"{path!r} has the columns {[*head]}, but Dask reads its later blocks with the "
                    f"first file's header, {first}. Pass blocksize=None to read_csv."
                )
            for name in booleans:
                if name in head and not head[name].isin([True, False, 0, 1]).all():
                    raise ValueError(
                        f"Dask converts column {name!r} to bool, but {path!r} has other values or "
                        f"missing ones. Pass read_csv a dtype for it, such as 'boolean' or 'float'."
                    )


def iter_file_tables(frame: Any) -> Iterator[Iterator[tuple[str, Any]]]:
    """Yield `(path, empty table)` for the files of each reader whose columns `frame` all has."""
    for node in _find_readers([frame], ("read-csv", "read_parquet")):
        if not {*node.columns} <= {*frame.columns}:
            continue
        if node._name.startswith("read-csv"):
            yield _read_csv_files(node, has_rows=False)
        elif node.operand("columns") is None:
            info = getattr(node, "_dataset_info", {})  # It is internal, and has two layouts.
            wrapped = (wrapper.fragment for wrapper in info.get("fragments", ()))
            files = info["ds"].get_fragments() if "ds" in info else wrapped
            yield ((file.path, file.physical_schema.empty_table()) for file in files)


def _find_readers(arguments: Iterable[Any], prefix: str | tuple[str, ...]) -> list[Any]:
    """Return the distinct reader expressions in Dask frames whose names start with `prefix`."""
    frames = (a for a in arguments if is_dask(a) and hasattr(a, "map_partitions"))
    nodes = {node._name: node for frame in frames for node in frame.expr.walk()}
    # A persisted or fused expression keeps the reader's name, but not its parameters.
    return [
        n for name, n in nodes.items() if name.startswith(prefix) and "columns" in n._parameters
    ]


def _list_csv_blocks(node: Any) -> list[Any]:
    """Return the unopened file of each partition of a CSV reader."""
    with contextlib.suppress(AttributeError, LookupError):  # These operands are internal.
        return [task.args[0] for task in node.iterables[0]]
    return []


def _list_used_booleans(node: Any, arguments: Iterable[Any]) -> list[str]:
    """Return the bool columns of a CSV reader that the arguments depend on."""
    meta = node._meta if node.ndim == 2 else node._meta.to_frame()
    if not (booleans := [name for name, dtype in meta.dtypes.items() if dtype == "bool"]):
        return []
    frames = [a.simplify() for a in arguments if _find_readers([a], node._name)]
    used = {name for reader in _find_readers(frames, "read-csv") for name in reader.columns}
    return [name for name in booleans if name in used]


def _read_csv_files(node: Any, has_rows: bool) -> Iterator[tuple[str, Any]]:
    """Yield `(path, table)` for each file's header or chunks, parsed with the user's options."""
    keywords = getattr(node.func, "keywords", {})
    if not {"reader", "kwargs", "header"} <= {*keywords}:
        return
    options, header = keywords["kwargs"] | {"skipfooter": 0}, keywords["header"]
    options |= {"chunksize": _CSV_CHUNK_ROWS} if has_rows else {"nrows": 0}
    if options.get("engine") == "pyarrow":  # It supports neither nrows nor chunksize.
        options["engine"] = "c"
    for index, file in enumerate({file.path: file for file in _list_csv_blocks(node)}.values()):
        if index and not has_rows:
            with copy.copy(file) as stream:
                if stream.read(len(header)) == header:  # It has the first file's columns.
                    continue
        with copy.copy(file) as stream, contextlib.suppress(ValueError):  # Dask reports it.
            result = keywords["reader"](stream, **options)
            yield from ((file.path, table) for table in (result if has_rows else [result]))


def collect_dask(**arguments: Any) -> Iterable[Any]:
    """Return the arguments in order, with any Dask collections computed together into memory.

    Each keyword is the argument's name in error messages.
    """
    if not is_dask(*arguments.values()):
        return arguments.values()
    import dask

    lazy = {name: unwrap_xarray(value) for name, value in arguments.items() if is_dask(value)}
    require_consistent_csv_files(*lazy.values())
    has_shuffle = bool(require_same_shuffles(arguments | lazy))
    # Dask warns if frames and arrays are computed in one call.
    if has_shuffle or len({hasattr(value, "chunks") for value in lazy.values()}) > 1:
        delayed = [_delay_collection(value, not has_shuffle) for value in lazy.values()]
        computed = dask.delayed(delayed).compute()
    else:
        computed = dask.compute(*lazy.values())
    return (arguments | dict(zip(lazy, computed, strict=True))).values()


def _delay_collection(collection: Any, optimise_frame: bool) -> Any:
    """Return a collection as one delayed value, which Dask's optimiser rewrites no further."""
    import dask
    import dask.dataframe.dispatch

    if not has_rows(collection):
        return dask.delayed(collection.compute())
    blocks = collection.to_delayed(
        optimize_graph=optimise_frame and not hasattr(collection, "chunks")
    )
    if isinstance(blocks, np.ndarray):
        return dask.delayed(np.block)(blocks.tolist())
    return dask.delayed(dask.dataframe.dispatch.concat)(blocks)


def _get_task_name(key: Any) -> str:
    return str(key[0] if isinstance(key, tuple) else key)
