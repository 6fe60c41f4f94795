"""The prompt's commands, one `CommandSet` for each group, in the order that help lists them."""

from stepper.prompt.commands.base import Commands
from stepper.prompt.commands.breakpoints import BreakpointCommands
from stepper.prompt.commands.faults import FaultCommands
from stepper.prompt.commands.help import PromptCommands, not_a_command
from stepper.prompt.commands.lists import ListCommands
from stepper.prompt.commands.moves import MoveCommands
from stepper.prompt.commands.program import ProgramCommands
from stepper.prompt.commands.structure import GraphCommands, StackCommands
from stepper.prompt.commands.values import InjectionCommands, ValueCommands
from stepper.prompt.syntax import Syntax

__all__ = ["GROUPS", "not_a_command", "syntaxes"]

GROUPS: tuple[type[Commands], ...] = (
    FaultCommands,
    MoveCommands,
    BreakpointCommands,
    StackCommands,
    ValueCommands,
    InjectionCommands,
    ListCommands,
    GraphCommands,
    ProgramCommands,
    PromptCommands,
)


def syntaxes() -> dict[str, list[Syntax]]:
    """Every command's syntax, by category."""
    return {
        group.DEFAULT_CATEGORY: [m.syntax for m in vars(group).values() if hasattr(m, "syntax")]
        for group in GROUPS
    }
