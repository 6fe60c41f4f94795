"""The store of computed values, which keeps them within a memory limit."""

from __future__ import annotations

import itertools
import os
import tempfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO, NamedTuple, Protocol

from stepper.errors import StepperError
from stepper.graph import Node, Role, Tensor, Value
from stepper.values.arrays import size_of

# A value is spilled when computing it again would take longer than this. The rate is well under a
# disk's, since disk space is worth something too.
_SPILL_SECONDS = 1e-3
_SPILL_SECONDS_PER_BYTE = 1e-8


@cache
def default_memory_limit() -> int:
    """A quarter of the machine's or container's memory. Windows does not say, and gets 4 GiB."""
    if not hasattr(os, "sysconf"):
        return 4 << 30
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *cgroup_limits(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))]) // 4


def cgroup_limits(membership: Path, mount: Path) -> Iterator[int]:
    """The memory limits of a process's control group and of those above it, in version 1 or 2."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            top, name = mount, "memory.max"
        elif "memory" in controllers.split(","):
            top, name = mount / "memory", "memory.limit_in_bytes"
        else:
            continue
        # A container may be told the host's name for its group, and find that group at the top.
        inner = Path(group.lstrip("/"))
        for folder in (inner, *inner.parents):
            # A missing file and the word "max" both mean no limit.
            with suppress(OSError, ValueError):
                yield int((top / folder / name).read_text())


class Spiller(Protocol):
    """The part of a backend that writes a value to a file and reads it back."""

    def spill(self, value: Value, file: IO[bytes]) -> None: ...

    def unspill(self, file: IO[bytes]) -> Value: ...


class SpillFolder:
    """A private temporary folder for values that exceed the memory limit, made on first use."""

    def __init__(self, backend: Spiller, parent: str | None = None) -> None:
        self._backend = backend
        self._parent = parent
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._numbers = itertools.count()

    def write(self, value: Value) -> Path:
        """Put a value in a new file, and return its path."""
        path = None
        try:
            if self._folder is None:
                self._folder = tempfile.TemporaryDirectory(prefix="stepper-", dir=self._parent)
            path = Path(self._folder.name, str(next(self._numbers)))
            with path.open("wb") as file:
                self._backend.spill(value, file)
        except OSError as error:
            if path is not None:
                path.unlink(missing_ok=True)
            raise StepperError(
                f"Cannot spill a value to {self._parent or tempfile.gettempdir()}: "
                f"{error.strerror}. Free some space, set TMPDIR, or raise the memory limit."
            ) from error
        return path

    def read(self, path: Path) -> Value:
        """The value that `write` put in a file."""
        with path.open("rb") as file:
            return self._backend.unspill(file)

    def close(self) -> None:
        """Remove the folder with all that is in it."""
        if self._folder is not None:
            self._folder.cleanup()
            self._folder = None


class Evicted(NamedTuple):
    """The size of a value that was evicted from memory, and the cost of getting it back."""

    size: int
    #: The time to compute it again from the values that are still held.
    seconds: float


class Handles:
    """The computed values of one frame, kept within a memory limit.

    Past the limit the oldest are evicted. A value that is slow or impossible to compute again is
    spilled to disk, and any other is dropped.
    """

    def __init__(self, limit: int, folder: SpillFolder, seconds: Mapping[Node, float]) -> None:
        """`seconds` has the time that each node took, once it has run."""
        self.limit = limit
        self.size = 0
        #: Every value in memory. Only those passed to `count` count towards the limit.
        self.held: dict[Tensor, Value] = {}
        self.spilled: dict[Tensor, Path] = {}
        self.evicted: dict[Tensor, Evicted] = {}
        #: The values that were put in a computed one's place, and so cannot be computed again.
        self.substituted: set[Tensor] = set()
        self.folder = folder
        self._seconds = seconds
        self._counted: OrderedDict[Tensor, int] = OrderedDict()

    def count(self, tensor: Tensor) -> None:
        """Count a held value towards the limit. Weights and variables are never evicted."""
        if tensor.node.role is Role.OP and (size := size_of(self.held[tensor])):
            self._counted[tensor] = size
            self.size += size

    def shrink(self, limit: int, can_recompute: bool) -> None:
        """Evict the oldest values until the rest fit."""
        while self.size > limit and self._counted:
            tensor, size = next(iter(self._counted.items()))
            node = tensor.node
            behind = (self.evicted[t].seconds for t in node.inputs if t in self.evicted)
            seconds = self._seconds[node] + sum(behind)
            # An update can outlive its inputs, and a body's values may have been substituted.
            is_unique = node.updates or node.bodies or tensor in self.substituted
            if (
                is_unique
                or not can_recompute
                or seconds > _SPILL_SECONDS + size * _SPILL_SECONDS_PER_BYTE
            ):
                path = self.folder.write(self.held[tensor])
                self.drop(tensor)
                self.spilled[tensor], seconds = path, 0.0
            else:
                self.drop(tensor)
            self.evicted[tensor] = Evicted(size, seconds)

    def load(self, tensor: Tensor) -> Value:
        """Read a spilled value from its file, where it stays."""
        return self.folder.read(self.spilled[tensor])

    def drop(self, tensor: Tensor) -> None:
        """Forget a value, in memory and on disk."""
        self.size -= self._counted.pop(tensor, 0)
        self.held.pop(tensor, None)
        self.substituted.discard(tensor)
        self.evicted.pop(tensor, None)
        if path := self.spilled.pop(tensor, None):
            path.unlink(missing_ok=True)

    def discard_files(self) -> None:
        """Forget every spilled value, and remove its file."""
        for tensor in list(self.spilled):
            self.drop(tensor)
