"""Registering models with skl2onnx, whether it is imported before or after them.

Its converters for `GridSearchCV` and the ensembles accept only registered types. Importing it takes
about a second, so registration waits until the program does that.
"""

import sys
from types import ModuleType
from typing import Any

_pending_types: list[type] = []


def register_with_skl2onnx(model_type: type) -> None:
    """Register a converter for `model_type` now, or else once skl2onnx is imported."""
    _pending_types.append(model_type)
    if sys.modules.get("skl2onnx"):
        _register_pending_types()


def _register_pending_types() -> None:
    from fastlin.export.onnx import register_converter

    while _pending_types:
        register_converter(_pending_types.pop())


class _PostImportHook:
    """A finder that registers the pending types after skl2onnx's own code has run."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        finders = sys.meta_path[sys.meta_path.index(self) + 1 :] if name == "skl2onnx" else []
        spec: Any = next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)
        if not (spec and spec.loader):
            return None

        def execute_and_register(module: ModuleType) -> None:
            del spec.loader.exec_module  # Other modules may share the loader.
            spec.loader.exec_module(module)
            _register_pending_types()

        spec.loader.exec_module = execute_and_register
        return spec


sys.meta_path.insert(0, _PostImportHook())
