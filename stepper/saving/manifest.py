"""The names in a saved call's folder, and `call.json`, which lists them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

from stepper.text import abridged

VERSION = 2

MANIFEST, REPORT = "call.json", "report.json"
INPUTS, VARIABLES = "inputs.npz", "variables.npz"
#: For an input of which `inputs.npz` has only some rows, a flag for each row of the whole.
ROWS = "rows.npz"
ACTUAL, EXPECTED = "actual.npz", "expected.npz"
#: The folder, within that of a comparison, that is the other side's saved call.
REFERENCE = "reference"

Limit = Annotated[float, Meta(ge=0)] | None


class Versioned(Struct):
    """All that is read of a manifest before it is known to be one that this stepper can read."""

    version: Annotated[int, Meta(ge=1)]


class Manifest(Versioned, omit_defaults=True, forbid_unknown_fields=True):
    framework: str
    libraries: dict[str, str]
    #: The SHA-256 of each file, but for this one and the report.
    files: dict[str, str]
    #: The nodes that give the results that they had, since their ops cannot travel.
    stored: list[str]
    #: The inputs and constants that have zeros wherever the call does not read them.
    partial: tuple[str, ...] = ()
    #: What the report answers, if there is one. `whole_run` is `diff` of one model.
    question: Literal["check", "diff", "whole_run"] | None = None
    rtol: Limit = None
    atol: Limit = None


def partial_note(names: Sequence[str]) -> str:
    """What to tell whoever saves or opens a call that has such inputs."""
    return f"It has only the elements of {abridged([*names])} that the call reads. The rest are 0."
