"""Reads a `.pt2` file without running anything in it.

`torch.export.load` unpickles weights, constants and inputs, loads compiled libraries, imports the
modules that a call's structure names, and evaluates shapes, guards and names as Python. Here each
of those is read safely, checked first, or left out, before torch's deserializer sees the rest.
"""

from __future__ import annotations

import ast
import io
import json
import pickle
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.pt2_archive import constants

from stepper.errors import StepperError
from stepper.importers.torch import ops, private
from stepper.importers.torch.kernels import RULES
from stepper.importers.torch.private import HigherOrderOperator, OpOverload, pytree

_serde = private.Serde()
schema, serialize = _serde.schema, _serde.serialize

_MODEL = "model"
_TRUSTED = "If you trust the file, open it in Python: st.load(torch.export.load(path))."

_HIGHER_ORDER_OPS = {
    *RULES,
    *("associative_scan", "auto_functionalized", "auto_functionalized_v2", "flex_attention"),
    *("out_dtype", "with_effects", "wrap_with_autocast", "wrap_with_set_grad_enabled"),
}

_SYMBOL = re.compile(r"[a-z]+\d+|oo|int_oo|true|false|nan")
_FUNCTION = re.compile(r"[A-Z]\w*|floor|ceiling")
_NUMBER = re.compile(r"[-+\d.e]+")
_ARITHMETIC = (
    *(ast.Expression, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Tuple, ast.keyword),
    *(ast.operator, ast.unaryop, ast.cmpop, ast.Load),
)


def read_archive(path: Path) -> tuple[ExportedProgram, list[Any] | None]:
    """The program, taking and giving flat tuples, and its flat example inputs if it has any."""
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise StepperError("it is cut off, or was not written by torch.export.save.")
        names = {name.partition("/")[2] for name in zipfile.ZipFile(file).namelist()}
        program_file = constants.MODELS_FILENAME_FORMAT.format(_MODEL)
        if program_file not in names:
            raise StepperError("it holds no program from torch.export.save of torch 2.8 or later.")
        file.seek(0)
        reader = _serde.archive_reader(file)
        version = reader.read_string(constants.ARCHIVE_VERSION_PATH)
        if version != constants.ARCHIVE_VERSION_VALUE:
            raise StepperError(f"its archive version {version!r:.20} is not this torch's.")
        described = json.loads(reader.read_bytes(program_file), object_hook=_checked)
        weights = _tensors(reader, constants.WEIGHTS_DIR, "weights", _serde.load_weights)
        fixed = _tensors(reader, constants.CONSTANTS_DIR, "constants", _serde.load_constants)
        program = _serde.to_dataclass(schema.ExportedProgram, described)
        saved_call = reader.read_bytes(constants.SAMPLE_INPUTS_FILENAME_FORMAT.format(_MODEL))
    _flatten_call(program)
    program.guards_code = []
    # With no example inputs, torch generates no code to guard them.
    exported = serialize.ExportedProgramDeserializer().deserialize(program, weights, fixed)
    private.restore_bounds(exported)
    examples = pytree.tree_leaves(_unpickle(saved_call)) if saved_call else None
    if examples is not None and len(examples) != exported.call_spec.in_spec.num_leaves:
        raise StepperError("its example inputs do not fit its program.")
    return exported, examples


def _unsafe(what: str) -> StepperError:
    return StepperError(f"it holds {what}, which could run code. {_TRUSTED}")


def _unpickle(data: bytes) -> Any:
    try:
        # Given outright, `weights_only` is not overruled by the environment.
        return torch.load(io.BytesIO(data), weights_only=True)
    except pickle.UnpicklingError as error:
        raise _unsafe("a pickled object") from error


def _tensors(
    reader: Any, folder: str, kind: str, load: Callable[[Any, str], Any] | None
) -> dict[str, Any]:
    # torch 2.8 keeps all the tensors in one pickle.
    if (pickled := f"{folder}{_MODEL}.pt") in reader.get_file_names():
        data = reader.read_bytes(pickled)
        return dict(_unpickle(data)) if data else {}
    if load is None:
        raise StepperError(f"it was saved by a later torch than this, {torch.__version__}.")
    index = _serde.load_index(reader, f"{folder}{_MODEL}_{kind}_config.json")
    for name, entry in index.config.items():
        raw = entry.path_name.startswith(
            (constants.WEIGHT_FILENAME_PREFIX, constants.TENSOR_CONSTANT_FILENAME_PREFIX)
        )
        if entry.use_pickle or not raw:
            raise _unsafe(f"the pickled object {name!r:.60}")
        _check_path(name)
    return dict(load(reader, _MODEL))


def _flatten_call(program: Any) -> None:
    """Forget how the arguments and results nest. Their classes need not even be installed."""
    signature = program.graph_module.signature
    inputs = [s.value for s in signature.input_specs if s.type in ("user_input", "constant_input")]
    outputs = [s for s in signature.output_specs if s.type in ("user_output", "loss_output")]
    root = program.graph_module.module_call_graph[0]
    own_names = (root.signature and root.signature.forward_arg_names) or []
    spelling = {name.lower(): name for name in own_names if name.isidentifier()}
    names = [_input_name(each) for each in inputs]
    flat = schema.ModuleCallSignature(
        inputs=[],
        outputs=[],
        in_spec=pytree.treespec_dumps(pytree.tree_structure(((0,) * len(inputs), {}))),
        out_spec=pytree.treespec_dumps(pytree.tree_structure((0,) * len(outputs))),
        forward_arg_names=[spelling.get(name, name) or f"arg{i}" for i, name in enumerate(names)],
    )
    program.graph_module.module_call_graph = [schema.ModuleCallEntry("", flat)]


def _input_name(spec: Any) -> str:
    argument = spec.arg.value if isinstance(spec, schema.UserInputSpec) else spec
    if isinstance(argument, schema.SymIntArgument):
        return str(argument.as_name)
    return str(getattr(argument, "name", ""))


def _checked(fields: dict[str, Any]) -> dict[str, Any]:
    """Check each string that torch would evaluate, or write into the code that it generates."""
    for key, text in fields.items():
        if not isinstance(text, str):
            continue
        if key in ("target", "as_operator"):
            _check_operator(text)
        elif key == "expr_str":
            if not _is_arithmetic(ast.parse(text, mode="eval")):
                raise _unsafe(f"the size {text!r:.60}")
        elif key in ("name", "as_name"):
            if text and not text.isidentifier():
                raise _unsafe(f"the name {text!r:.60}")
        elif key.endswith("_name"):
            _check_path(text)
    return fields


def _check_path(path: str) -> None:
    if not path.isprintable() or any(mark in path for mark in "\"'\\"):
        raise _unsafe(f"the name {path!r:.60}")


def _check_operator(name: str) -> None:
    op = serialize.GraphModuleDeserializer().deserialize_operator(name)
    if isinstance(op, str):
        raise StepperError(
            f"its op {name!r:.80} is unknown. Import the library that defines it, "
            "then open the file in Python with st.load(path)."
        )
    if isinstance(op, OpOverload):
        harmless = ops.bare_name(op) not in ops.FILE_OPS
    elif isinstance(op, HigherOrderOperator):
        harmless = ops.bare_name(op) in _HIGHER_ORDER_OPS
    else:
        sets_mode = name.rpartition(".")[0] in private.MODE_MODULES
        harmless = sets_mode or op in _serde.size_ops or name == "_operator.getitem"
    if not harmless:
        raise _unsafe(f"a call of {name!r:.60}")


def _is_arithmetic(tree: ast.AST) -> bool:
    children = list(ast.iter_child_nodes(tree))
    match tree:
        case ast.Call(func=ast.Name(id=function)):
            allowed, children = bool(_FUNCTION.fullmatch(function)), children[1:]
        case ast.Name(id=symbol):
            allowed = bool(_SYMBOL.fullmatch(symbol))
        # sympy evaluates the strings that its functions are given.
        case ast.Constant(value=str(text)):
            allowed = bool(_SYMBOL.fullmatch(text) or _NUMBER.fullmatch(text))
        case ast.Constant(value=value):
            allowed = isinstance(value, int | float)
        case _:
            allowed = isinstance(tree, _ARITHMETIC)
    return allowed and all(map(_is_arithmetic, children))
