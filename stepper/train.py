"""TensorFlow 1's `tf.train`: optimizers, and sessions with hooks."""

from stepper.build.optimizers import AdamOptimizer, GradientDescentOptimizer, MomentumOptimizer
from stepper.programs.monitored_session import (
    MonitoredSession,
    SessionRunArgs,
    SessionRunContext,
    SessionRunHook,
    SessionRunValues,
)

__all__ = [
    "AdamOptimizer",
    "GradientDescentOptimizer",
    "MomentumOptimizer",
    "MonitoredSession",
    "SessionRunArgs",
    "SessionRunContext",
    "SessionRunHook",
    "SessionRunValues",
]
