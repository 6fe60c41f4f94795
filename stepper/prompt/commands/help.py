"""Commands about the prompt itself."""

from __future__ import annotations

import textwrap
from argparse import Namespace

from stepper.errors import StepperError, suggestion
from stepper.prompt.commands.base import Commands
from stepper.prompt.prompt import Prompt
from stepper.prompt.render.tables import columns
from stepper.prompt.syntax import Syntax, argument, command, flag

_GUIDE = [
    "A NAME is a whole name, any unique end or part of one, or a row number.",
    "Left out, it is the current node. Tab completes, and Enter repeats a step.",
    "help COMMAND says more, with an example. help -a describes every command.",
]
#: What to use here for the words of gdb, pdb and the shell.
_INSTEAD = {
    "advance": "cont NAME",
    "until": "cont NAME",
    "unt": "cont NAME",
    "tbreak": "cont NAME",
    "jump": "cont NAME",
    "return": "finish",
    "clear": "delete",
    "disable": "delete",
    "info": "breaks, or ni NAME",
    "frame": "where",
    "args": "ni",
    "whatis": "ni NAME",
    "locals": "list_tensors",
    "ls": "lt",
    "ll": "list",
    "pp": "p",
    "start": "restart",
    "reverse-step": "back",
    "reverse-next": "back",
    "source": "run_script FILE",
}


def not_a_command(prompt: Prompt, word: str) -> StepperError:
    """The error for an unknown command, with what the user may have meant."""
    if prompt.call.stepper.knows(word):
        hint = f"\nTo print that tensor: p {word}"
    elif word in _INSTEAD:
        hint = f"\nThe nearest here is: {_INSTEAD[word]}"
    else:
        hint = suggestion(word, [*prompt.syntax_of, *prompt.aliases])
    return StepperError(f"{word} is not a command. Try: help{hint}")


def _with_alias(syntax: Syntax) -> str:
    shortest = min(syntax.aliases, key=len, default="")
    return f"{syntax.name} ({shortest})" if 0 < len(shortest) < len(syntax.name) else syntax.name


def _overview(syntaxes: dict[str, list[Syntax]], width: int) -> list[str]:
    """The commands' names by category, which fit one screen."""
    margin, lines = max(map(len, syntaxes)) + 2, []
    for category, group in syntaxes.items():
        # A command and its alias stay on one line.
        names = ", ".join(_with_alias(syntax).replace(" ", "\0") for syntax in group)
        first, later = f"{category}:".ljust(margin), " " * margin
        lines += textwrap.wrap(names, width, initial_indent=first, subsequent_indent=later)
    return [*(line.replace("\0", " ") for line in lines), "", *_GUIDE]


def _descriptions(syntaxes: dict[str, list[Syntax]], width: int) -> list[str]:
    """Each command with the first sentence of its help."""
    lines = []
    for category, group in syntaxes.items():
        lines.append(f"{category}:")
        for syntax in group:
            first, later = f"  {_with_alias(syntax)}  ".ljust(26), " " * 26
            sentence = syntax.description.split("\n")[0].split(". ")[0].rstrip(".")
            lines += textwrap.wrap(sentence, width, initial_indent=first, subsequent_indent=later)
    return lines


class PromptCommands(Commands):
    """The commands about the prompt itself, such as `help` and `set`."""

    DEFAULT_CATEGORY = "The prompt"

    @command(
        argument("name", nargs="?", metavar="COMMAND", help="a command or an alias"),
        flag("-a", "--all", help="describe every command"),
        aliases=("h", "?"),
        example="help cont",
    )
    def do_help(self, args: Namespace) -> None:
        """List the commands, or explain one."""
        repl, width = self.repl, self.repl.width or 79
        if args.name is None:
            repl.page((_descriptions if args.all else _overview)(repl.syntaxes, width))
            return
        name = repl.aliases.get(args.name, args.name)
        if name not in repl.syntax_of:
            raise not_a_command(repl, name)
        repl.page([repl.syntax_of[name].help(width)])

    @command(
        argument("name", nargs="?", metavar="NAME", help="by default, list the settings"),
        argument("value", nargs="?", metavar="VALUE", help="its new value"),
        example="set precision 3",
    )
    def do_set(self, args: Namespace) -> None:
        """Show or change a setting. With a settings file, the change is kept there."""
        settings = self.repl.settings
        if args.value is not None:
            settings.change(args.name, args.value)
        self.repl.say(*columns(settings.rows(args.name)))

    @command(example="history")
    def do_history(self, args: Namespace) -> None:
        """List the commands given so far. The up arrow and Ctrl-R recall them."""
        self.repl.page([f"{n:>4}  {item.raw}" for n, item in enumerate(self.repl.history, 1)])

    @command(
        argument("file", metavar="FILE", help="a text file with one command a line"),
        example="run_script commands.txt",
    )
    def do_run_script(self, args: Namespace) -> None:
        """Run the commands in a file. Blank lines and those that begin with # are skipped."""
        self.repl.queue_file(args.file)

    @command(aliases=("q", "exit"), example="quit")
    def do_quit(self, args: Namespace) -> bool:
        """Undo this call's updates and leave."""
        return True
