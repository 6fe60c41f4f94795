"""`stepper help`: the command line's help, or that of a command of the prompt."""

from __future__ import annotations

import shutil
from collections.abc import Sequence

from stepper.cli.options import parsers
from stepper.errors import StepperError, suggestion


def help_command(topics: Sequence[str]) -> int:
    """Print the help on a topic, or on the command line as a whole."""
    verbs = parsers()
    general = verbs.pop("step")
    topic = " ".join(topics)
    if topic in ("", "-h", "--help") or topic in verbs:
        verbs.get(topic, general).print_help()
        return 0
    # Imported here, since cmd2 is slow to import.
    from stepper.prompt.commands import syntaxes

    groups = syntaxes().values()
    commands = {name: s for group in groups for s in group for name in (s.name, *s.aliases)}
    if topic not in commands:
        raise StepperError(f"There is no help on {topic}.{suggestion(topic, [*verbs, *commands])}")
    print(commands[topic].help(shutil.get_terminal_size().columns - 1))
    return 0
