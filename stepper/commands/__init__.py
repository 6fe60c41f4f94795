"""The prompt's commands, one `CommandSet` for each group, in the order that help lists them."""

from stepper.commands.base import Commands
from stepper.commands.breaking import Breaking
from stepper.commands.changing import Changing
from stepper.commands.finding import Finding
from stepper.commands.listing import Listing
from stepper.commands.looking import Looking
from stepper.commands.moving import Moving
from stepper.commands.prompting import Prompting
from stepper.commands.running import Running
from stepper.commands.structure import Structure
from stepper.commands.syntax import Syntax

GROUPS: tuple[type[Commands], ...] = (
    Finding,
    Moving,
    Breaking,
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
