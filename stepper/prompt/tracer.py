"""`trace` and `--trace`: prints each matching tensor as it is computed."""

from __future__ import annotations

import math
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

import numpy as np

from stepper.analysis.statistics import chunks, statistics
from stepper.engine.frame import Frame
from stepper.errors import StepperError
from stepper.graph import Node, Value
from stepper.prompt.names import names_of, regex
from stepper.prompt.render.tensors import ArrayFormat, preview, value_text
from stepper.text import one_line, printable
from stepper.values.arrays import describe, is_opaque
from stepper.values.files import replacing

MODES = ("full", "part", "norm", "max-abs", "nan-inf")


class TensorTracer:
    """Prints tensors as they are computed, to the screen or to a file."""

    def __init__(self, pattern: str, mode: str, path: Path | None, brief: bool) -> None:
        self._matches = regex(pattern).search
        self._mode = mode
        self._brief = brief
        self._numbers: dict[str, int] = {}
        self._has_seen_a_node = False
        self._closing = ExitStack()
        self._file = None if path is None else self._open(path.expanduser())

    def _open(self, path: Path) -> IO[bytes]:
        if path.is_file():
            return self._closing.enter_context(replacing(path))
        # With no old file to protect, write directly, so that entries survive a crash.
        try:
            return self._closing.enter_context(path.open("wb"))
        except OSError as error:
            raise StepperError(f"Cannot write {path}: {error.strerror}.") from error

    def trace(self, call: int, frame: Frame, node: Node) -> None:
        """Write an entry for each output of a node that has just run, if its name matches."""
        self._has_seen_a_node = True
        if not any(map(self._matches, names_of(node))):
            return
        for tensor in filter(frame.has_value, node.outputs):
            name, value = one_line(tensor.name), frame.context.backend.to_numpy(frame.value(tensor))
            if self._brief:
                if name not in self._numbers:
                    self._numbers[name] = len(self._numbers)
                    self._write(f"{self._numbers[name]} = {name}")
                name = str(self._numbers[name])
            where = "".join(f" in {place}" for place in frame.path)
            self._write(f"{name}  {describe(value)}  run #{call}{where}: {self._text(value)}")

    def _text(self, value: Value) -> str:
        if self._mode == "full" or is_opaque(value):
            return value_text(value, ArrayFormat(), everything=True)
        if self._mode == "part":
            return preview(value) or value_text(value, ArrayFormat())
        if self._mode == "nan-inf":
            found = statistics(value)
            return f"{found.nans} NaN, {found.infs} Inf" if found.nans or found.infs else "finite"
        sizes = (np.abs(chunk.astype(np.float64)) for chunk in chunks(value))
        if self._mode == "norm":
            return f"norm {math.hypot(*(np.linalg.norm(chunk) for chunk in sizes)):.7g}"
        return f"max-abs {np.max([0, *(chunk.max() for chunk in sizes)]):.7g}"

    def _write(self, entry: str) -> None:
        if self._file is None:
            print(printable(entry))
        else:
            self._file.write(f"{printable(entry)}\n".encode(errors="backslashreplace"))
            self._file.flush()

    def close(self) -> None:
        """Close the trace file. It replaces an older file only if some node has run."""
        with suppress(_NothingRan), self._closing:
            if not self._has_seen_a_node:
                raise _NothingRan


class _NothingRan(Exception):
    """Raised to leave the `with` block of a trace file without replacing the older file."""
