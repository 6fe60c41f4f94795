"""Commands about the prompt itself."""

from __future__ import annotations

from argparse import Namespace

from stepper.errors import StepperError, suggestion
from stepper.prompt.commands.base import Commands
from stepper.prompt.render.tables import columns
from stepper.prompt.syntax import argument, command


class Prompting(Commands):
    """The commands about the prompt itself, such as `help` and `set`."""

    DEFAULT_CATEGORY = "The prompt"

    @command(
        argument("name", nargs="?", metavar="COMMAND", help="a command or an alias"),
        aliases=("h",),
        example="help cont",
    )
    def do_help(self, args: Namespace) -> None:
        """List the commands, or explain one."""
        repl = self.repl
        if args.name is None:
            table = []
            for category, syntaxes in repl.syntaxes.items():
                table += [[f"{category}:"]]
                table += [
                    [
                        f"  {', '.join([s.name, *s.aliases[:1]])}",
                        s.description.split("\n")[0].split(". ")[0].rstrip("."),
                    ]
                    for s in syntaxes
                ]
            repl.page([*columns(table), "", "help COMMAND says more, with an example."])
            return
        name = repl.aliases.get(args.name, args.name)
        known = repl.syntax_of
        if name not in known:
            raise StepperError(
                f"{name} is not a command.{suggestion(name, [*known, *repl.aliases])}"
            )
        repl.say(known[name].parser.format_help().rstrip())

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
