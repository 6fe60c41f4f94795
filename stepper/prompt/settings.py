"""What `set` changes, and the JSON file that keeps it."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from stepper.errors import StepperError, suggestion
from stepper.values.files import replacing

_KNOWN: dict[str, tuple[int | bool, str]] = {
    "precision": (8, "most digits after the point in arrays"),
    "edge_items": (3, "elements shown at each end of a long axis"),
    "line_width": (100, "where the lines of an array are broken"),
    "echo": (False, "repeat commands that come from -c, a file or a pipe"),
    "debug": (False, "show the traceback of an error"),
}
_TRUTHS = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}


class Settings:
    """The prompt's settings, which are kept in a file if one is given."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._path = Path(path).expanduser() if path else None
        #: All that the file holds, so that saving loses nothing else that is in it.
        self._stored: dict[str, Any] = {}
        if self._path is not None and self._path.exists():
            try:
                self._stored = {**json.loads(self._path.read_bytes().strip() or b"{}")}
                for name, value in self._stored.items():
                    # A name that is nothing like a setting's may be another program's.
                    if suggestion(name, _KNOWN):
                        self._stored[name] = _parse(_known(name), str(value))
            except (OSError, ValueError, TypeError) as error:
                raise StepperError(f"Cannot read the settings in {path}: {error}") from error

    def __getitem__(self, name: str) -> Any:
        return self._stored.get(name, _KNOWN[name][0])

    def change(self, name: str, text: str) -> None:
        """Set one from the text that was typed, and save them all."""
        stored = {**self._stored, _known(name): _parse(name, text)}
        if self._path is not None:
            with replacing(self._path) as file:
                file.write(json.dumps(stored, indent=2).encode() + b"\n")
        self._stored = stored

    def rows(self, name: str | None = None) -> list[list[str]]:
        """The name, value and meaning of one setting, or of each."""
        names = _KNOWN if name is None else [_known(name)]
        return [[each, str(self[each]).lower(), _KNOWN[each][1]] for each in names]


def _known(name: str) -> str:
    if name not in _KNOWN:
        raise StepperError(f"There is no setting named {name}.{suggestion(name, _KNOWN)}")
    return name


def _parse(name: str, text: str) -> int | bool:
    if isinstance(_KNOWN[name][0], bool):
        if text.lower() not in _TRUTHS:
            raise StepperError(f"{name} is true or false, not {text}.")
        return _TRUTHS[text.lower()]
    if not text.isdecimal() or not 0 < int(text) <= 10_000:
        raise StepperError(f"{name} is a whole number from 1 to 10,000, not {text}.")
    return int(text)
