"""Every policy of a run: stopping, logging, saving, updating and steering."""

from .checkpoint import CheckpointHandler
from .early_stopping import EarlyStoppingHandler
from .gradient_update import GradientUpdateHandler
from .logging import LoggingHandler
from .metric import MetricHandler
from .signal import SignalHandler
from .stopping import StoppingHandler
from .validation import ValidationHandler

__all__ = [
    "CheckpointHandler",
    "EarlyStoppingHandler",
    "GradientUpdateHandler",
    "LoggingHandler",
    "MetricHandler",
    "SignalHandler",
    "StoppingHandler",
    "ValidationHandler",
]
