"""stepper: a debugger for tensor graphs."""

from stepper import errors as errors
from stepper.api import NodeStepper as NodeStepper
from stepper.api import load as load
from stepper.graph import Graph as Graph
from stepper.graph import get_default_graph as get_default_graph
from stepper.graph import reset_default_graph as reset_default_graph
from stepper.session import RunMetadata as RunMetadata
from stepper.session import Session as Session
