"""Opens PyTorch's modules, exported programs and `.pt2` files."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from stepper.errors import StepperError
from stepper.importers.torch.archive import read_archive
from stepper.importers.torch.backend import TorchBackend
from stepper.importers.torch.export import export_model
from stepper.importers.torch.gradients import record_model
from stepper.importers.torch.isolation import explained, refusing_unrecorded_changes
from stepper.importers.torch.models import ExportedModel, ModuleModel, TorchModel
from stepper.importers.torch.origins import recording_origins
from stepper.importers.torch.structures import as_call


def load(
    model: Any, args: Any = None, kwargs: Mapping[str, Any] | None = None, *, backward: bool = False
) -> TorchBackend:
    """A module or an exported program. What it is called with becomes its default feeds."""
    if isinstance(model, ExportedProgram):
        call = model.example_inputs if args is None and kwargs is None else as_call(args, kwargs)
        return _open(ExportedModel.called_with(model, call), backward)
    if isinstance(model, torch.nn.Module):
        return _open(ModuleModel(model, *as_call(args, kwargs)), backward)
    raise StepperError(
        f"Cannot step a {type(model).__name__}. Give a torch.nn.Module or an ExportedProgram."
    )


def load_file(path: str | Path, *, backward: bool = False) -> TorchBackend:
    """A `.pt2` file. Its saved example inputs become its default feeds."""
    with explained(f"Cannot open {path}"):
        exported, examples = read_archive(Path(path))
    return _open(ExportedModel(exported, examples, Path(path).stem), backward)


def _open(model: TorchModel, backward: bool) -> TorchBackend:
    failure = f"Cannot {'record' if backward else 'export'} {model.name}"
    with explained(failure), model.isolated(), refusing_unrecorded_changes():
        if backward:
            built = record_model(model, backward=True)
        else:
            with recording_origins(model.module_paths):
                built = export_model(model)
    built.graph.opaque = sorted(model.left_out)
    return TorchBackend(model, built, backward)
