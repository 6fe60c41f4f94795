"""The formats seam: how an importer opens its framework's models and files."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

B_co = TypeVar("B_co", covariant=True)


class Formats(Protocol[B_co]):
    """An importer's `formats` module. Each function returns a backend.

    Any keyword arguments that they add are the options of `st.load`.
    """

    def load(self, model: Any, args: Any, kwargs: Mapping[str, Any] | None) -> B_co:
        """Open one of the framework's own objects, and what it is called with."""

    def load_file(self, path: Path) -> B_co:
        """Open a file or a folder, running none of its code but a SavedModel's initializers."""


class Recorded(NamedTuple, Generic[B_co]):
    """A recording, and the error that ended it if that was not an op's."""

    backend: B_co
    error: BaseException | None


class Recorder(Protocol[B_co]):
    """The `recorder` module of an importer whose framework is eager."""

    def can_record(self, thing: Any) -> bool:
        """Whether this is something to call. A model that has a graph already is opened instead."""

    def record(
        self, function: Any, args: Any, kwargs: Mapping[str, Any] | None, undo: bool
    ) -> Recorded[B_co]:
        """Call a function once, for real. With `undo`, then put back all that it changed."""
