"""Pickling public objects as built-in values, with the schema version and the release."""

import warnings
from typing import Any, ClassVar, TypeVar

import fastlin
from fastlin.serialization import schema

Definition = TypeVar("Definition")


def public(definition: Definition) -> Definition:
    """Make pickles refer to a class or function as `fastlin.<name>`, wherever it is defined."""
    definition.__module__ = "fastlin"
    return definition


class Versioned:
    """A public object whose pickle refers to no private class or function."""

    _record: ClassVar[schema.Record]

    def __getstate__(self) -> dict[str, Any]:
        stored = self._record.to_dict(self._serialize_state(self.__dict__.copy()))
        versions = {schema.VERSION_KEY: schema.VERSION, schema.RELEASE_KEY: fastlin.__version__}
        return stored | versions

    def __setstate__(self, stored: dict[str, Any]) -> None:
        stored, name = stored.copy(), type(self).__name__
        release = stored.pop(schema.RELEASE_KEY, None)
        # Release 0.1.0 stored neither key, and 0.2.0 only the release.
        version = stored.pop(schema.VERSION_KEY, 1 if release is None else 2)
        if version > schema.VERSION:
            raise ValueError(
                f"This {name} was pickled by fastlin {release} with schema version {version}, but "
                f"fastlin {fastlin.__version__} reads up to version {schema.VERSION}. Upgrade it."
            )
        if version == 1:
            from fastlin.serialization import (
                migrations,  # It imports NumPy, which `public` need not.
            )

            stored = migrations.migrate_version_1(stored)
        elif _parse_release(release) > _parse_release(fastlin.__version__):
            warnings.warn(
                f"This {name} was pickled by fastlin {release}, and may not work "
                f"in {fastlin.__version__}. Upgrade it.",
                stacklevel=2,
            )
        self.__dict__.update(self._deserialize_state(self._record.from_dict(stored)))

    def _serialize_state(self, state: dict[str, Any]) -> dict[str, Any]:
        """Replace private objects in a copy of `__dict__` with arrays and built-in values."""
        return state

    def _deserialize_state(self, state: dict[str, Any]) -> dict[str, Any]:
        """Invert `_serialize_state`."""
        return state


def _parse_release(release: str) -> list[int]:
    """Return the major and minor version numbers."""
    return [int(number) for number in release.split(".")[:2]]
