"""A module and an exported program, seen alike: named variables, named inputs, and a call."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from enum import Enum
from functools import partial
from operator import attrgetter
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, InputSpec, OutputKind
from torch.fx.traceback import preserve_node_meta

from stepper.errors import StepperError
from stepper.graph import Graph, State, Tensor, Value
from stepper.importers.torch import private
from stepper.importers.torch.isolation import attributes_preserved, generators_preserved
from stepper.importers.torch.kernels import GeneratorStore, VariableStore
from stepper.importers.torch.nodes import NodeFactory
from stepper.importers.torch.private import pytree
from stepper.sources import positional_names

Arguments: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]

VARIABLE_KINDS = (InputKind.PARAMETER, InputKind.BUFFER)
#: By name, since torch 2.8 has only the first.
UPDATE_KINDS = [
    kind for kind in OutputKind if kind.name in ("BUFFER_MUTATION", "PARAMETER_MUTATION")
]
RESULT_KINDS = (OutputKind.USER_OUTPUT, OutputKind.LOSS_OUTPUT)
GRADIENT_KINDS = (OutputKind.GRADIENT_TO_PARAMETER, OutputKind.GRADIENT_TO_USER_INPUT)

_RESULTS = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, int, float, str)
_ARGUMENTS = (*_RESULTS, type(None), Enum, torch.dtype, torch.device)


class ModelGraph(NamedTuple):
    """A model's graph, with what its backend needs to know of it."""

    graph: Graph
    stores: Mapping[State, VariableStore | GeneratorStore]
    #: As `NodeFactory.examples`.
    examples: Mapping[Tensor, Any]
    variables: Mapping[str, State]


class TorchModel(ABC):
    """What `st.load` opens: named variables, named example inputs, and a way to call them."""

    def __init__(
        self, name: str, tensors: Iterable[tuple[str, torch.Tensor]], inputs: Mapping[str, Value]
    ) -> None:
        self.name = name
        #: A private copy of each input's example, or None where there is none.
        self.inputs = {name: private_copy(example) for name, example in inputs.items()}
        #: For each path to a parameter or buffer, its variable. Tied weights share the first.
        self.variable_at: dict[str, str] = {}
        first: dict[Hashable, str] = {}
        for path, tensor in tensors:
            if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise StepperError(f"{path} has no value yet. Initialize or load {name} first.")
            self.variable_at[path] = first.setdefault(_identity(tensor), path)
        self.variables = list(first.values())
        #: The path of each submodule, by its id.
        self.module_paths: dict[int, str] = {}
        #: The objects that it returns and that are no part of its results, such as a cache.
        self.left_out: set[str] = set()
        self._autocast = {
            device: torch.get_autocast_dtype(device)
            for device in private.autocast_devices()
            if torch.is_autocast_enabled(device)
        }

    @abstractmethod
    def tensor(self, variable: str) -> torch.Tensor:
        """The user's own parameter or buffer."""

    def module_of(self, variable: str) -> str:
        """The path of the module that owns a variable."""
        return variable.rpartition(".")[0]

    def export(self) -> ExportedProgram:
        """The model as torch exports it. One that cannot be is recorded instead."""
        raise StepperError("it has no exported form.")

    @abstractmethod
    def call(self, variables: dict[str, torch.Tensor], inputs: Sequence[Value]) -> list[Value]:
        """The flat results. A variable is updated in place, or replaced in `variables`."""

    def kind_of(self, variable: str) -> Literal["parameter", "buffer"]:
        return "parameter" if isinstance(self.tensor(variable), torch.nn.Parameter) else "buffer"

    def with_graph(
        self, graph: Graph, nodes: NodeFactory, variables: Mapping[str, State]
    ) -> ModelGraph:
        """Tie a finished graph's variables, given by name, to the model's own tensors."""
        updated = {state for node in graph.nodes.values() for state in node.updates}
        stores: dict[State, Any] = {state: store for store, state in nodes.generators.items()}
        for name, state in variables.items():
            stores[state] = VariableStore(partial(self.tensor, name), state in updated)
        return ModelGraph(graph, stores, nodes.examples, variables)

    @property
    def autocasts(self) -> bool:
        """Whether the model was opened under `torch.autocast`, which then belongs to its call."""
        return bool(self._autocast)

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """A place to trace or call the model as when it was opened, with no lasting effect."""
        with ExitStack() as stack:
            stack.enter_context(generators_preserved())
            stack.enter_context(private.without_autocast())
            for device, dtype in self._autocast.items():
                stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
            yield


class ModuleModel(TorchModel):
    """An `nn.Module`, with the arguments that it is to be called with."""

    def __init__(self, module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]):
        self._module = module
        name = type(module).__name__
        found, self._structure = pytree.tree_flatten_with_path((tuple(args), dict(kwargs)))
        positional = positional_names(module.forward, len(args))
        inputs: dict[str, torch.Tensor] = {}
        for (_, *keys), leaf in found:
            words = [str(key).strip(".[]'") for key in keys]
            if isinstance(keys[0], pytree.SequenceKey):
                words[0] = positional[keys[0].idx]
            label = "_".join(words)
            if not isinstance(leaf, _ARGUMENTS):
                raise StepperError(
                    f"Cannot export {name}: its argument {label} is a {type(leaf).__name__}. "
                    "Give tensors, numbers and text, in lists, tuples and dicts. "
                    "A transformers model is called without its cache."
                )
            if isinstance(leaf, torch.Tensor):
                while label in inputs:
                    label += "_"
                inputs[label] = leaf
        #: The arguments that are not tensors, with `...` in the place of each tensor.
        self._fixed = [... if isinstance(leaf, torch.Tensor) else leaf for _, leaf in found]
        parameters = module.named_parameters(remove_duplicate=False)
        super().__init__(name, [*parameters, *module.named_buffers(remove_duplicate=False)], inputs)
        self.module_paths = {id(child): path for path, child in module.named_modules()}

    def tensor(self, variable: str) -> torch.Tensor:
        # Looked up each time, because a native call or `module.to` may replace a buffer.
        tensor: torch.Tensor = attrgetter(variable)(self._module)
        return tensor

    def export(self) -> ExportedProgram:
        with self._module.register_forward_hook(lambda module, args, output: self._results(output)):
            return torch.export.export(self._module, *self._arguments(self.inputs.values()))

    def call(self, variables: dict[str, torch.Tensor], inputs: Sequence[Value]) -> list[Value]:
        args, kwargs = self._arguments(inputs)
        # A tensor that is a plain attribute is copied, in case the call alters it.
        swapped = variables | {
            f"{path}.{name}".lstrip("."): value.clone()
            for path, child in self._module.named_modules()
            for name, value in vars(child).items()
            if isinstance(value, torch.Tensor)
        }
        output = torch.func.functional_call(self._module, swapped, args, kwargs)
        variables.update({name: swapped[name] for name in variables})
        return self._results(output)

    def _results(self, output: Any) -> list[Value]:
        """The tensors and numbers in what the module returns. Other objects are left out."""
        results = []
        for leaf in pytree.tree_leaves(output):
            if isinstance(leaf, _RESULTS):
                results.append(leaf)
            elif dataclasses.is_dataclass(leaf):
                results += self._results([getattr(leaf, f.name) for f in dataclasses.fields(leaf)])
            elif leaf is not None:
                self.left_out.add(f"the {type(leaf).__name__} that st.load leaves out")
        return results

    @contextmanager
    def isolated(self) -> Iterator[None]:
        with super().isolated(), attributes_preserved(self._module):
            yield

    def _arguments(self, inputs: Iterable[Value]) -> Arguments:
        given = iter(inputs)
        leaves = [next(given) if leaf is ... else leaf for leaf in self._fixed]
        call: Arguments = pytree.tree_unflatten(leaves, self._structure)
        return call


class ExportedModel(TorchModel):
    """An `ExportedProgram`, from `torch.export` or from a `.pt2` file."""

    def __init__(self, exported: ExportedProgram, leaves: Sequence[Any] | None, name: str) -> None:
        """`leaves` has an example for each of the program's flat arguments."""
        self._exported = exported
        specs = exported.graph_signature.input_specs
        arguments = [spec.arg for spec in specs if spec.kind is InputKind.USER_INPUT]
        # torch names an input after its argument, in lower case.
        signature = exported.module_call_graph[0].signature
        spelling = {own.lower(): own for own in (signature and signature.forward_arg_names) or ()}
        inputs = {}
        for position, argument in enumerate(arguments):
            example = None if leaves is None else leaves[position]
            if not isinstance(argument, ConstantArgument):
                inputs[spelling.get(argument.name, argument.name)] = example
            elif leaves is not None and repr(example) != repr(argument.value):
                raise StepperError(
                    f"{name} was exported for {argument.name}={argument.value!r}, "
                    f"not {example!r:.60}."
                )
        paths = [str(spec.target) for spec in specs if spec.kind in VARIABLE_KINDS]
        super().__init__(name, [(path, self.tensor(path)) for path in paths], inputs)

    @classmethod
    def called_with(cls, exported: ExportedProgram, call: Arguments | None) -> ExportedModel:
        name = "the program"
        if call is None:
            return cls(exported, None, name)
        args, kwargs = call
        structure = exported.call_spec.in_spec
        # Any order of keywords will do, but the leaves follow that of the export.
        _, keywords = structure.unflatten([...] * structure.num_leaves)
        order = [key for key in keywords if key in kwargs]
        leaves, given = pytree.tree_flatten((args, dict.fromkeys(order) | kwargs))
        if given != structure:
            wanted, got = (spec.unflatten([...] * spec.num_leaves) for spec in (structure, given))
            problem = f"The program takes (args, kwargs) nested as {wanted}, not {got}."
            raise StepperError(problem.replace("Ellipsis", "*"))
        return cls(exported, leaves, name)

    def tensor(self, variable: str) -> torch.Tensor:
        # A buffer that is not persistent is kept among the constants.
        state, constants = self._exported.state_dict, self._exported.constants
        tensor: torch.Tensor = state[variable] if variable in state else constants[variable]
        return tensor

    def export(self) -> ExportedProgram:
        return self._exported

    def call(self, variables: dict[str, torch.Tensor], inputs: Sequence[Value]) -> list[Value]:
        exported, given = self._exported, iter(inputs)

        def argument(spec: InputSpec) -> Value:
            if spec.kind in VARIABLE_KINDS:
                return variables[self.variable_at[str(spec.target)]]
            return next(given) if is_input(spec) else fixed_value(exported, spec)

        interpreter = fx.Interpreter(exported.graph_module)
        interpreter.extra_traceback = False
        with preserve_node_meta():
            values = interpreter.run(*map(argument, exported.graph_signature.input_specs))
        results = []
        for spec, value in zip(exported.graph_signature.output_specs, values, strict=True):
            if spec.kind in UPDATE_KINDS:
                variables[self.variable_at[str(spec.target)]] = value
            elif spec.kind in RESULT_KINDS + GRADIENT_KINDS and value is not None:
                results.append(value)
        return results


def is_input(spec: InputSpec) -> bool:
    """Whether a placeholder of an exported program is one that can be fed."""
    return spec.kind is InputKind.USER_INPUT and not isinstance(spec.arg, ConstantArgument)


def fixed_value(exported: ExportedProgram, spec: InputSpec) -> Value:
    """The value of a placeholder that is neither a variable nor an input."""
    if isinstance(spec.arg, ConstantArgument):
        return spec.arg.value
    return torch.zeros(0) if spec.kind is InputKind.TOKEN else exported.constants[str(spec.target)]


def private_copy(value: Value) -> Value:
    """A copy that a call may alter. It requires a gradient if the original does."""
    if not isinstance(value, torch.Tensor):
        return value
    return value.detach().clone().requires_grad_(value.requires_grad)


def _identity(tensor: torch.Tensor) -> Hashable:
    """The same for tied weights, which a file gives back as separate views of one storage."""
    if tensor.layout is not torch.strided or not tensor.data_ptr():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
