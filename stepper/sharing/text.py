"""Removes absolute paths, script arguments, environment variables and private source from text."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from dataclasses import fields, replace
from pathlib import Path, PurePath, PureWindowsPath
from typing import Any

from stepper.analysis.report import Report
from stepper.saving.saver import TextFilter
from stepper.sources import SavedLine, SourceLine, belongs_to, package_of

HIDDEN = "[hidden]"

_SHORTEST_SECRET, _SHORTEST_PART_OF_A_WORD = 4, 8
#: Such a value may be in a report by chance, so it is hidden only in an error's message.
_ORDINARY = re.compile(r"[a-z]{1,10}|[A-Z]{1,5}|True|False|[-+.\de]{1,6}|(b?float|u?int|cuda:)\d+")
_SEPARATORS = ("/", "\\")
_STEP = r"""[/\\][^\s/\\'"`<>:,;()\[\]]+"""
_PATH = re.compile(rf"(?:(?<![\w.)\]/\\])|(?<=://))(?:[A-Za-z]:|~|\\)?(?:{_STEP}){{2,}}")
_SPACED = re.compile(r"""(?<![\w/])/[^\n'"]{1,200} [^\n'"]{0,200}/""")
#: A line of source as a report quotes it, and as a traceback does.
_QUOTED_LINE = re.compile(r"(?P<place>(?P<file>\S*(?:\.py|>)):(?P<line>\d+)): (?P<code>.*)")
_TRACEBACK_LINE = re.compile(
    r'(?P<place>File "(?P<file>.*)", line (?P<line>\d+), in .*)\n +(?!File )(?P<code>\S.*)'
)
# What a script dies with can hold anything, in any form, so only the error's type is kept.
_SCRIPT_ERROR = re.compile(r"(\b(?:fail(?:s|ed)|died)\b[^\n]*? with [\w.<>]+): .*", re.DOTALL)
_SCRIPT_EXIT = re.compile(r"(\bexit(?:s|ed) with )(?!-?\d+\b).*", re.DOTALL)


class Redactor(TextFilter):
    """Redacts the text of one graph and its report.

    `lines` are all the source lines in the graph. The user's own keep their code only if they are
    among the `shown`. `names` are those of its nodes and modules, which are never redacted, even if
    they look like paths, as ONNX's do.
    """

    def __init__(
        self, lines: Collection[SourceLine], shown: Iterable[SourceLine], names: Iterable[str]
    ) -> None:
        self._shown = {line[:2] for line in shown}
        self._places = {(PureWindowsPath(file).name, str(number)) for file, number in self._shown}
        folders = {os.path.abspath(folder) for folder in ("", *map(str, sys.path))}
        self._roots = sorted((f for f in folders if Path(f).parent != Path(f)), key=len)[::-1]
        files = sorted({line.file for line in lines}, key=len, reverse=True)
        self._files = {file: short for file in files if (short := self._short(file)) != file}
        self._names = "\n".join({*names, *map(self._short, files)})
        secrets = {s for s in _secrets() if len(s) >= _SHORTEST_SECRET and s not in self._names}
        self._in_messages = _any_of(secrets)
        self._anywhere = _any_of(s for s in secrets if not _ORDINARY.fullmatch(s))

    def line(self, line: SourceLine) -> SourceLine:
        is_shown = package_of(line.file) or line[:2] in self._shown
        code = self._hide(line.code, self._anywhere) if is_shown else ""
        return SavedLine(self._short(line.file), line.line, line.function, code)

    def message(self, text: str) -> str:
        return self._hide(self._without_code(text), self._in_messages)

    def apply(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._hide(self._without_code(value), self._anywhere)
        if isinstance(value, bytes):
            text = self.apply(value.decode(errors="surrogateescape"))
            return text.encode(errors="surrogateescape")
        if type(value) is dict:
            return {self.apply(key): self.apply(item) for key, item in value.items()}
        return type(value)(map(self.apply, value)) if type(value) in (list, tuple) else value

    def report(self, report: Report) -> Report:
        """A copy of a report with all its text redacted."""
        values = {f.name: getattr(report, f.name) for f in fields(report) if f.repr}
        values["summary"], *values["unseen"] = map(_without_exit, [report.summary, *report.unseen])
        if report.kind == "error" and report.cause:
            values["cause"] = self.message(report.cause)
        if failure := report.later_failure:
            values["later_failure"] = failure | {"reason": self.message(failure["reason"])}
        return replace(report, **{name: self.apply(value) for name, value in values.items()})

    def _without_code(self, text: str) -> str:
        """Text without the code of any quoted source line that may not be shown."""

        def quoted(found: re.Match[str]) -> str:
            is_shown = (PureWindowsPath(found["file"]).name, found["line"]) in self._places
            return found[0] if is_shown or package_of(found["file"]) else found["place"]

        return _TRACEBACK_LINE.sub(quoted, _QUOTED_LINE.sub(quoted, text))

    def _hide(self, text: str, secrets: re.Pattern[str]) -> str:
        """Text with its secrets hidden and its absolute paths shortened."""
        for file, short in self._files.items() if "/" in text or "\\" in text else ():
            text = text.replace(file, short)
        # Paths come first, since one with a hidden user name in it would no longer look like one.
        text = _SPACED.sub(_without_spaces_in_folder, secrets.sub(_hide_if_path_like, text))
        return secrets.sub(HIDDEN, _PATH.sub(self._shorten, text))

    def _shorten(self, found: re.Match[str]) -> str:
        text = found[0]
        top = "/".join(text.split("/")[:2])
        is_path = text[0] != "/" or os.path.isdir(top) or re.search(r"\.[a-z]\w{0,10}\.?$", text)
        return self._short(text) if is_path and text.rstrip(".") not in self._names else text

    def _short(self, file: str) -> str:
        """A file's path from where Python would import it, or else its name alone."""
        if package_of(file):
            return re.sub(r".*[/\\](?=(?:site|dist)-packages[/\\])", "", file)
        path = PureWindowsPath(file)
        if not (path.anchor or file.startswith(("~", ".."))):
            return file
        whole = PurePath(os.path.normpath(file))
        root = next(filter(whole.is_relative_to, self._roots), None)
        return path.name if root is None else whole.relative_to(root).as_posix()


def _hide_if_path_like(found: re.Match[str]) -> str:
    """Hide a secret that shortening could cut in two, unless it is only a part of a longer path."""
    secret, before, after = found[0], found.string[: found.start()], found.string[found.end() :]
    is_inside = before.endswith(_SEPARATORS) and not before.endswith("://")
    is_start = os.path.isabs(secret) and (
        secret.endswith(_SEPARATORS) or after.startswith(_SEPARATORS)
    )
    has_separator = any(separator in secret for separator in _SEPARATORS)
    return HIDDEN if has_separator and not (is_inside or is_start) else secret


def _without_spaces_in_folder(found: re.Match[str]) -> str:
    """Replace the spaces in the path of a real folder, so that `_PATH` matches all of it."""
    text = found[0]
    ends = (end for end in range(len(text) - 1, -1, -1) if text[end] == "/")
    end = next((end for end in ends if os.path.isdir(text[:end])), 0) + 1
    return text[:end].replace(" ", "_") + _SPACED.sub(_without_spaces_in_folder, text[end:])


def _without_exit(text: str) -> str:
    """Text without the message that a script failed or exited with."""
    return _SCRIPT_EXIT.sub(r"\1a message.", _SCRIPT_ERROR.sub(r"\1.", text))


def _secrets() -> Iterator[str]:
    """The environment's values and the script's arguments. A path is shortened like any other."""
    yield from (value for value in os.environ.values() if not os.path.isabs(value))
    program = sys.argv[0] if sys.argv else ""
    is_stepper = Path(program).stem == "stepper" or belongs_to(program, "stepper")
    arguments = [] if is_stepper else sys.argv[1:]
    for words in (sys.argv, sys.orig_argv):
        arguments += words[words.index("--") + 1 :] if "--" in words else []
    for argument in arguments:
        yield from (argument, argument.partition("=")[2])


def _any_of(secrets: Iterable[str]) -> re.Pattern[str]:
    patterns = (
        re.escape(each)
        if len(each) >= _SHORTEST_PART_OF_A_WORD
        else rf"(?<!\w){re.escape(each)}(?!\w)"
        for each in sorted(secrets, key=len, reverse=True)
    )
    return re.compile("|".join(patterns) or "(?!)")
