"""Prints the command reference: python -m docs.write_commands > docs/commands.md"""

import argparse
from functools import partial

from stepper.cli import parsers
from stepper.prompt.commands import syntaxes

INTRODUCTION = """\
# Commands

This page is generated from the parsers by `docs/write_commands.py`.

- A `NAME` is a tensor, or a node with one output. Give its whole name, any unique end or part of
  it, or its row number. A whole name always wins, and `#7` is always row 7. In a part, `.` and `/`
  are alike, and `*` or `…` stands for any text. Put a name that holds a space in quotes.
- Without a `NAME`, a command is about the current node: the one that the last move pointed at.
- In a terminal, an empty line repeats `step`, `next`, `back`, `up`, `down` or `list`, and rows are
  shortened to fit. A file or a pipe gets whole names.
- An `EXPRESSION` is the rest of the line: Python with `np`, and tensors in backticks.
- For `-n` and `-t`, an `RE` is matched from the start of a name. If that picks nothing it is
  searched for anywhere, and then tried as a glob.
- `-c` commands run first, and then standard input is read. Where that is not a terminal, the exit
  status is 1 if a command failed. A wrong call or an unreadable file gives status 2.
- A row is `-->(5 / 7)  [  H   ] c`. Its six columns are `P` placeholder, `U` cannot be injected,
  `H` holds a handle (it was asked for), `I` holds an intermediate, `O` overridden, `D` dirty.
- A list of more than 2,000 rows is cut, unless `lt -a` asks for all or `lt -u` gives its end.
"""


def page() -> str:
    parts = [INTRODUCTION, "## The command line\n"]
    for parser in parsers():
        parser.formatter_class = partial(argparse.HelpFormatter, width=96, max_help_position=34)
        parts.append(f"```text\n{parser.format_help()}```\n")
    for category, group in syntaxes().items():
        parts.append(f"## {category}\n")
        parts += [f"### {each.name}\n\n```text\n{each.help(96)}\n```\n" for each in group]
    return "\n".join(parts)


if __name__ == "__main__":
    print(page(), end="")
