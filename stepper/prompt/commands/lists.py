"""Commands that list the nodes, the tensors and their costs."""

from __future__ import annotations

import json
import re
from argparse import Namespace
from collections.abc import Callable
from operator import attrgetter
from pathlib import Path
from typing import Any

from stepper.analysis import profile
from stepper.analysis.modules.health import ModuleOverview
from stepper.engine.frame import Frame
from stepper.errors import StepperError, suggestion
from stepper.graph import Node, Tensor
from stepper.prompt.commands.base import Commands
from stepper.prompt.names import in_module, modules_of, node_filter, regex
from stepper.prompt.render import listings, modules, nodes
from stepper.prompt.syntax import (
    BY_MODULE,
    BY_NAME,
    BY_OP,
    REVERSE,
    argument,
    command,
    duration_filter,
    flag,
    positive,
)
from stepper.text import abridged, one_line
from stepper.values.files import replacing

#: A longer list is cut, unless the user gives its bounds.
MOST_ROWS = 2000

_ORDERS: dict[str, Callable[[Frame, Node], Any]] = {
    "timestamp": lambda frame, node: 0,
    "tensor_name": lambda frame, node: node.name,
    "name": lambda frame, node: node.name,
    "op_type": lambda frame, node: node.op,
    "dump_size": lambda frame, node: sum(map(frame.size_of, node.outputs)),
    "size": lambda frame, node: sum(map(frame.size_of, node.outputs)),
    "time": lambda frame, node: frame.done.get(node, 0.0),
}
_COSTS = {"time": "seconds", "bytes": "bytes", "node": "name", "op_type": "op", "line": "source"}
_COSTS |= {"size": "bytes", "name": "name", "op_time": "seconds", "exec_time": "seconds"}
_SELECTION = (
    argument("-f", "--tensor_filter", metavar="FILTER", help="only tensors that pass a filter"),
    BY_NAME,
    BY_OP,
    BY_MODULE,
    argument(
        "-s", "--sort_by", choices=_ORDERS, metavar="KEY", help=f"one of {', '.join(_ORDERS)}"
    ),
    REVERSE,
)


class ListCommands(Commands):
    """The commands that list nodes, tensors and their costs."""

    DEFAULT_CATEGORY = "List"

    @command(
        argument("node", nargs="?", metavar="NAME", help="show a screenful around this node"),
        flag("-a", "--all", help="list every row, in a terminal too"),
        argument(
            "-l", "--lower_bound", type=positive, metavar="FIRST", help="the first row, from 1"
        ),
        argument("-u", "--upper_bound", type=positive, metavar="LAST", help="the last row"),
        *_SELECTION,
        aliases=("lt", "lsn"),
        example="lt -l 3 -u 7",
    )
    def do_list_sorted_nodes(self, args: Namespace) -> None:
        """List the nodes in order, with an arrow at the next to run.

        In a terminal it shows a screenful around the current node. In a loop, branch or function
        it lists that body.
        """
        repl, frame = self.repl, self.repl.call.frame
        order, centre = frame.closure.order, None
        if order or args.node is not None:
            frame, centre = self.node_or_here(args.node)
            order = frame.closure.order
        chosen = order[(args.lower_bound or 1) - 1 : args.upper_bound]
        picks = node_filter(chosen, args.node_name_filter, args.op_type_filter, args.module)
        if args.node_name_filter or args.op_type_filter or args.module:
            chosen = list(filter(picks, chosen))
        if args.tensor_filter:
            passes = self._passes(args.tensor_filter)
            chosen = [n for n in chosen if any(passes(frame, tensor) for tensor in n.outputs)]
        if args.sort_by:
            chosen.sort(key=lambda node: _ORDERS[args.sort_by](frame, node))
        shown = chosen[::-1] if args.reverse else chosen
        is_bounded = args.all or args.lower_bound or args.upper_bound
        if args.node is not None and (is_bounded or shown != order):
            raise StepperError("lt NAME shows the rows around a node, so it takes no options.")
        if shown == order and not is_bounded and (args.node is not None or repl.fancy):
            shown = list(nodes.around(frame, centre, max(repl.screen.lines - 8, 5)))
        elif len(shown) > MOST_ROWS and args.upper_bound is None and not args.all:
            shown = list(nodes.around(frame, centre, MOST_ROWS) if shown == order else shown)
            del shown[MOST_ROWS:]
        current = repl.call.current.node if order and frame is repl.call.frame else None
        lines = listings.order_lines(self.stepper, frame, shown, len(chosen), repl.width, current)
        if args.module and not any(in_module(node, args.module) for node in order):
            near = suggestion(args.module, set(modules_of(order)))
            lines = [f"No node is in a module {args.module}.{near}"]
        repl.page(lines)

    def _passes(self, name: str) -> Callable[[Frame, Tensor], bool]:
        test, to_numpy = self.repl.filters.test(name), self.stepper.run.backend.to_numpy

        def passes(frame: Frame, tensor: Tensor) -> bool:
            computed = tensor.node in frame.done and frame.has_value(tensor)
            return computed and test(tensor, to_numpy(frame.value(tensor)))

        return passes

    @command(*_SELECTION, example="list_tensors -f has_inf_or_nan")
    def do_list_tensors(self, args: Namespace) -> None:
        """List the values computed so far, with their size and health."""
        found = [each for each in self.stepper.computed() if self.repl.call.is_listed(*each)]
        picks = node_filter(
            (t.node for _, t in found), args.node_name_filter, args.op_type_filter, args.module
        )
        found = [(frame, tensor) for frame, tensor in found if picks(tensor.node)]
        if args.tensor_filter:
            passes = self._passes(args.tensor_filter)
            found = [each for each in found if passes(*each)]
        if args.sort_by:
            found.sort(key=lambda each: _ORDERS[args.sort_by](each[0], each[1].node))
        found = found[::-1] if args.reverse else found
        self.repl.page(
            listings.tensor_table(
                found[:MOST_ROWS], len(found), self.repl.call.flow, self.repl.width
            )
        )

    @command(
        argument("path", nargs="?", default="", metavar="PATH", help="a module, or its path's end"),
        example="modules",
    )
    def do_modules(self, args: Namespace) -> None:
        """Sum up each module: its size, time, outputs, gradients and health.

        Outputs are the floats that leave it. |Grad| is the largest element of its weights'
        gradients or, if it trains none, of its inputs'. Zero is the share of zeros in each.
        It is dead if it gives only zeros and no gradient gets through. Its gradient has vanished if
        it is 0, unless that is the doing of a layer that starts at zero and is learning. That of
        its weights has also if it is under 1e-12, or under both 1e-6 and a millionth of the call's
        largest. It has no grad if the call trains, and leaves one of its trainable weights out.
        Only what has run counts, and nothing more is run.
        """
        flow = self.repl.call.flow
        found = flow.tree.find(args.path)
        if not found:
            paths = [module.path for module in flow.tree.walk()]
            raise StepperError(f"There is no module {args.path}.{suggestion(args.path, paths)}")
        if len(found) > 1:
            paths = [f"  {one_line(module.path)}" for module in found]
            raise StepperError(
                f"{args.path} is the end of several paths:\n" + abridged(paths, "\n", 16)
            )
        survey = ModuleOverview(self.stepper.run, flow)
        self.repl.page(modules.overview_lines(survey, found[0], self.repl.width))

    @command(
        BY_NAME,
        BY_OP,
        argument("-d", "--device_name_filter", metavar="RE", help="only on a device, as in cuda:0"),
        argument(
            "-e",
            "--execution_time",
            "-o",
            metavar="RANGE",
            help="only nodes that took so long, as in >1ms or [10us, 2s]",
        ),
        argument(
            "-s",
            "--sort_by",
            choices=_COSTS,
            default="time",
            metavar="KEY",
            help="time, bytes, node, op_type or line",
        ),
        REVERSE,
        argument(
            "-g", "--group_by", choices=("op_type", "line"), help="add up by op type or source line"
        ),
        argument(
            "-w",
            "--write",
            type=Path,
            metavar="FILE.json",
            help="write a Chrome trace, for Perfetto",
        ),
        aliases=("lp",),
        example="lp -g op_type",
    )
    def do_list_profile(self, args: Namespace) -> None:
        """List the time and bytes that the nodes took, the most first."""
        root = self.stepper.run.root
        rows = profile.costs(
            root, node_filter(root.done, args.node_name_filter, args.op_type_filter)
        )
        if args.execution_time:
            took_so_long = duration_filter(args.execution_time)
            rows = [row for row in rows if took_so_long(row.seconds)]
        if args.device_name_filter:
            on_device = regex(args.device_name_filter, re.IGNORECASE).search
            where = {node.name: profile.devices(root, node) for node in root.done}
            rows = [row for row in rows if any(map(on_device, where[row.name]))]
        if args.write:
            with replacing(args.write) as file:
                file.write(json.dumps(profile.chrome_trace(rows)).encode())
            self.repl.say(f"Saved to {args.write}")
            return
        key = _COSTS[args.sort_by]
        if args.group_by:
            rows = profile.totals(rows, attrgetter(_COSTS[args.group_by]))
        rows.sort(key=attrgetter(key), reverse=(key in ("seconds", "bytes")) != args.reverse)
        self.repl.page(listings.profile_table(rows, args.group_by, MOST_ROWS, self.repl.width))
