"""stepper: a debugger for tensor graphs."""

from stepper import errors as errors
from stepper import testing as testing
from stepper import train as train
from stepper.analysis.filters import has_inf_or_nan as has_inf_or_nan
from stepper.analysis.report import Report as Report
from stepper.api import NodeStepper as NodeStepper
from stepper.api import check as check
from stepper.api import debug as debug
from stepper.api import diff as diff
from stepper.api import load as load
from stepper.api import why as why
from stepper.build import *  # noqa: F403
from stepper.graph import Graph as Graph
from stepper.graph import get_default_graph as get_default_graph
from stepper.graph import reset_default_graph as reset_default_graph
from stepper.programs.wrappers import LocalCLIDebugHook as LocalCLIDebugHook
from stepper.programs.wrappers import LocalCLIDebugWrapperSession as LocalCLIDebugWrapperSession
from stepper.programs.wrappers import (
    TensorBoardDebugWrapperSession as TensorBoardDebugWrapperSession,
)
from stepper.session import RunMetadata as RunMetadata
from stepper.session import Session as Session
from stepper.session import get_default_session as get_default_session
