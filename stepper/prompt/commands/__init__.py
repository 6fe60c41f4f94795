"""The prompt's commands, one `CommandSet` for each group, in the order that help lists them."""

from stepper.prompt.commands.base import Commands
from stepper.prompt.commands.breaking import Breaking
from stepper.prompt.commands.changing import Changing
from stepper.prompt.commands.finding import Finding
from stepper.prompt.commands.listing import Listing
from stepper.prompt.commands.looking import Looking
from stepper.prompt.commands.moving import Moving
from stepper.prompt.commands.prompting import Prompting, not_a_command
from stepper.prompt.commands.running import Running
from stepper.prompt.commands.stack import Stack
from stepper.prompt.commands.structure import Structure
from stepper.prompt.syntax import Syntax

__all__ = ["GROUPS", "not_a_command", "syntaxes"]

GROUPS: tuple[type[Commands], ...] = (
    Finding,
    Moving,
    Breaking,
    Stack,
    Looking,
    Changing,
    Listing,
    Structure,
    Running,
    Prompting,
)


def syntaxes() -> dict[str, list[Syntax]]:
    """Every command's syntax, by category."""
    return {
        group.DEFAULT_CATEGORY: [m.syntax for m in vars(group).values() if hasattr(m, "syntax")]
        for group in GROUPS
    }
