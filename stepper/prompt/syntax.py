"""How a command declares its arguments, and how a typed line is split into them."""

from __future__ import annotations

import argparse
import functools
import inspect
import operator
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from stepper.errors import StepperError, suggestion

_TIME = r"\s*((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*(us|ms|s|)\s*"
_PER_SECOND = {"": 1e6, "us": 1e6, "ms": 1e3, "s": 1.0}
_TESTS = {
    **dict.fromkeys((">", "("), operator.gt),
    **dict.fromkeys((">=", "["), operator.ge),
    **dict.fromkeys(("<", ")"), operator.lt),
    **dict.fromkeys(("<=", "]"), operator.le),
}


class CommandArgument(NamedTuple):
    """One argument of a command, as argparse's `add_argument` takes it."""

    names: tuple[str, ...]
    settings: dict[str, Any]


def argument(*names: str, **settings: Any) -> CommandArgument:
    """Declare an argument of a command."""
    return CommandArgument(names, settings)


def flag(*names: str, help: str) -> CommandArgument:
    """Declare an option that takes no value."""
    return argument(*names, action="store_true", help=help)


def positive(text: str) -> int:
    """The argparse type of a whole number above 0."""
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


def from_zero(text: str) -> int:
    """The argparse type of a whole number that may be 0."""
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text} is not a whole number of 0 or more")
    return int(text)


def duration_filter(text: str) -> Callable[[float], bool]:
    """A test of whether a number of seconds is in a range such as `>1ms` or `[100us, 2ms)`.

    A time with no unit is in microseconds.
    """
    if one := re.fullmatch(rf"([<>]=?){_TIME}", text):
        bounds = [one.group(1, 2, 3)]
    elif two := re.fullmatch(rf"([\[(]){_TIME},{_TIME}([\])])", text):
        bounds = [two.group(1, 2, 3), two.group(6, 4, 5)]
    else:
        raise StepperError(f"Bad range of time {text}. Write >1ms, <50us or [100us, 2s].")
    limits = [(_TESTS[sign], float(size) / _PER_SECOND[unit]) for sign, size, unit in bounds]
    if limits[0][1] > limits[-1][1]:
        raise StepperError(f"Bad range of time {text}: it ends before it starts.")
    return lambda seconds: all(test(seconds, limit) for test, limit in limits)


class Word(NamedTuple):
    """A word of a typed line, and where in the line it starts."""

    text: str
    start: int


def words(line: str) -> Iterator[Word]:
    """Split a line at spaces outside brackets and quotes, up to a comment, and remove quotes."""
    position = 0
    while match := re.compile(r"\S").search(line, position):
        start = position = match.start()
        depth = 0
        while position < len(line) and (depth > 0 or not line[position].isspace()):
            character = line[position]
            if character in "\"'`" and (depth or position == start):
                position = max(position, line.find(character, position + 1))
            elif line[position - 1 : position] != "\\":
                depth += (character in "[({") - (character in "])}")
            position += 1
        text = line[start:position]
        if text == "#":
            return
        quoted = re.fullmatch(r"""(["'`])(.*?)\1(\[.*\])?""", text)
        yield Word(quoted[2] + (quoted[3] or "") if quoted else text, start)


class _CommandParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StepperError(f"{self.prog}: {message}. See: help {self.prog}")


class _Paragraphs(argparse.HelpFormatter):
    """Fills each paragraph of a description on its own."""

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        return "\n\n".join(textwrap.fill(each, width) for each in text.split("\n\n"))


@dataclass
class Syntax:
    """A command's names, arguments and help."""

    name: str
    description: str
    aliases: Sequence[str]
    arguments: Sequence[CommandArgument]
    example: str
    #: Finds the word at which an expression begins. From there the line is taken as it is.
    expression_at: Callable[[Sequence[str]], int] | None

    @functools.cached_property
    def parser(self) -> argparse.ArgumentParser:
        """The command's argparse parser, which raises an error instead of exiting."""
        aliases = f"\n\nAliases: {', '.join(self.aliases)}" if self.aliases else ""
        parser = _CommandParser(
            self.name,
            description=self.description + aliases,
            epilog=f"Example: {self.example}",
            add_help=False,
        )
        # From Python 3.14 argparse has colours of its own.
        vars(parser)["color"] = False
        for names, settings in self.arguments:
            parser.add_argument(*names, **settings)
        return parser

    def help(self, width: int) -> str:
        """The command's help, wrapped to a width."""
        self.parser.formatter_class = functools.partial(
            _Paragraphs, width=width, max_help_position=30
        )
        return self.parser.format_help().rstrip()

    def parse(self, line: str) -> argparse.Namespace:
        """The arguments in what was typed after the command's name."""
        found = list(words(line))
        texts = [word.text for word in found]
        if self.expression_at is not None and (cut := self.expression_at(texts)) < len(texts):
            end = self._last_options_at(texts, cut)
            expression = line[found[cut].start : found[end].start if found[end:] else None]
            # A space in front keeps argparse from taking `-1e-3` for an option.
            texts = [*texts[end:], *texts[:cut], " " + expression]
        args, unknown = self.parser.parse_known_args(texts)
        if unknown:
            raise StepperError(self._about_unknown(unknown))
        return args

    def _about_unknown(self, unknown: Sequence[str]) -> str:
        see = f"See: help {self.name}"
        if option := next((word for word in unknown if re.match(r"--?[A-Za-z]", word)), None):
            known = [name for each in self.arguments for name in each.names if name[:2] == "--"]
            return f"{self.name} has no option {option}. {see}{suggestion(option, known)}"
        takes_names = any(not each.names[0].startswith("-") for each in self.arguments)
        hint = " A name with a space goes in quotes." * takes_names
        return f"{self.name}: unrecognized arguments: {' '.join(unknown)}.{hint} {see}"

    def _last_options_at(self, texts: Sequence[str], start: int) -> int:
        """Where the options after an expression begin, as in `ev np.eye(40) -a`."""
        sizes = {
            name: 1 if "action" in settings else 2
            for names, settings in self.arguments
            for name in names
            if name.startswith("-")
        }
        end = len(texts)
        while taken := [n for n in (1, 2) if end - n > start and sizes.get(texts[end - n]) == n]:
            end -= taken[0]
        return end


def command(
    *arguments: CommandArgument,
    example: str,
    aliases: Sequence[str] = (),
    expression_at: Callable[[Sequence[str]], int] | None = None,
) -> Callable[
    [Callable[[Any, argparse.Namespace], bool | None]], Callable[[Any, Any], bool | None]
]:
    """Make a `do_` method a command that takes parsed arguments. Its docstring is its help."""

    def decorate(
        method: Callable[[Any, argparse.Namespace], bool | None],
    ) -> Callable[[Any, Any], bool | None]:
        name, description = method.__name__.removeprefix("do_"), inspect.getdoc(method) or ""
        syntax = Syntax(name, description, aliases, arguments, example, expression_at)

        @functools.wraps(method)
        def run(self: Any, statement: Any) -> bool | None:
            if statement.args.strip() in ("-h", "--help"):
                self.repl.say(syntax.help(self.repl.width or 79))
                return None
            return method(self, syntax.parse(statement.args))

        vars(run)["syntax"] = syntax
        return run

    return decorate


# The arguments that several groups of commands take.
COUNT = argument("count", nargs="?", type=positive, metavar="N", help="how many times")
TIMES = argument("-t", "--times", type=positive, default=1, metavar="N", help="the same as N")
BY_NAME = argument("-n", "--node_name_filter", metavar="RE", help="only nodes with such a name")
BY_OP = argument("-t", "--op_type_filter", metavar="RE", help="only nodes with such an op type")
BY_MODULE = argument("-m", "--module", metavar="PATH", help="only nodes in this module")
REVERSE = flag("-r", "--reverse", help="reverse the order")
EVERYTHING = flag("-a", "--all", help="print every element")
PICTURE = argument("-w", "--write", type=Path, metavar="FILE.png", help="draw to a file instead")
