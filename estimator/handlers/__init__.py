"""Every policy of a run: stopping, logging, saving, updating, steering and watching."""

from .checkpoint import CheckpointHandler
from .checkpoint_averaging import CheckpointAveragingHandler
from .constraint import ConstraintHandler
from .early_stopping import EarlyStoppingHandler
from .function import on
from .gradient_update import GradientUpdateHandler
from .history import HistoryHandler
from .logging import LoggingHandler
from .metric import MetricHandler
from .progress import ProgressHandler
from .reduce_lr import ReduceLROnPlateauHandler
from .schedule import ScheduleHandler
from .signal import SignalHandler
from .statistics import StatisticsHandler
from .stopping import StoppingHandler
from .tensorboard import TensorBoardHandler
from .terminate_on_nan import TerminateOnNaNHandler
from .threshold import ThresholdHandler
from .time_limit import TimeLimitHandler
from .validation import ValidationHandler
from .warm_start import WarmStartHandler
from .weight_averaging import WeightAveragingHandler

__all__ = [
    "CheckpointAveragingHandler",
    "CheckpointHandler",
    "ConstraintHandler",
    "EarlyStoppingHandler",
    "GradientUpdateHandler",
    "HistoryHandler",
    "LoggingHandler",
    "MetricHandler",
    "ProgressHandler",
    "ReduceLROnPlateauHandler",
    "ScheduleHandler",
    "SignalHandler",
    "StatisticsHandler",
    "StoppingHandler",
    "TensorBoardHandler",
    "TerminateOnNaNHandler",
    "ThresholdHandler",
    "TimeLimitHandler",
    "ValidationHandler",
    "WarmStartHandler",
    "WeightAveragingHandler",
    "on",
]
