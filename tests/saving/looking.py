"""Looks for marked numbers and marked text in all that stepper has written."""

import base64
import json
import re
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np

#: The top half of each marked float32's bits. The bottom half is its position.
_MARK = 0x4C5B


def marked(*shape):
    """An array whose every element is known again by its bits."""
    return (np.arange(np.prod(shape), dtype="<u4") | _MARK << 16).view("<f4").reshape(shape)


def positions(values):
    return {*(np.asarray(values, "<f4").ravel().view("<u4") & 0xFFFF).tolist()}


def contents(*paths):
    """Each file's bytes, each archive's entries unpacked, and what JSON holds in base64 or hex."""
    for path in map(Path, paths):
        assert path.exists()
        for file in filter(Path.is_file, [path, *path.rglob("*")]):
            if file.suffix == ".npz":
                with zipfile.ZipFile(file) as archive:
                    yield from map(archive.read, archive.namelist())
                continue
            yield (data := file.read_bytes())
            if file.name == "graph.json":
                for word in re.findall(r'"([\w+/=]{8,})"', json.dumps(json.loads(data))):
                    for decode in (base64.b64decode, bytes.fromhex):
                        with suppress(ValueError):
                            yield decode(word)


def marks_in(*paths):
    """The positions of the marked numbers that these files hold, however they are aligned."""
    found = set()
    for data in contents(*paths):
        for start in range(min(4, len(data))):
            words = np.frombuffer(data[start:][: (len(data) - start) // 4 * 4], "<u4")
            found.update((words[words >> 16 == _MARK] & 0xFFFF).tolist())
    return found


def holds(text, *paths):
    """Whether these files have some text, in Python's encoding or in numpy's."""
    forms = [str(text).encode(encoding) for encoding in ("utf-8", "utf-32-le")]
    return any(form in data for data in contents(*paths) for form in forms)
