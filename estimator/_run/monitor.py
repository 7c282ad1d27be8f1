"""Answers "has it improved?" for every handler that watches a value."""

from __future__ import annotations

import math
import numbers
import re
import warnings
from typing import Any

from .. import metrics as compiled
from .._mxnet import mx_metric
from ..history import no_such_name, plain
from .state import Ending, RunState, run_of
from .tracker import has_data, read, tracker_for


def _kinds(names: str) -> tuple[type, ...]:
    modules = (mx_metric, compiled)
    return tuple(getattr(m, name) for name in names.split() for m in modules if hasattr(m, name))


_LOWER_IS_BETTER = _kinds(
    "Loss MAE MSE RMSE Perplexity CrossEntropy NegativeLogLikelihood MeanPairwiseDistance"
)
_HIGHER_IS_BETTER = _kinds(
    "Accuracy TopKAccuracy BinaryAccuracy F1 Fbeta MCC PCC Precision Recall AUC R2 "
    "PearsonCorrelation MeanCosineSimilarity"
)


def _words(anywhere: str, whole: str) -> re.Pattern[str]:
    return re.compile(f"{anywhere}|(?<![a-z])({whole})(?![a-z])", re.IGNORECASE)


_LOWER_WORDS = _words("loss|error|entropy|perplexity|distance", "err|mae|r?mse|mape|nll|ppl|[wc]er")
_HIGHER_WORDS = _words(
    "accuracy|precision|recall|pearson|correlation|similarity",
    "acc|f1|fbeta|auc|mcc|pcc|r2|m?iou|m?ap|bleu|dice|psnr|ssim",
)


def _direction(name: str, metric: Any) -> str | None:
    by_type = None
    if isinstance(metric, _LOWER_IS_BETTER + _HIGHER_IS_BETTER):
        by_type = "min" if isinstance(metric, _LOWER_IS_BETTER) else "max"
        if type(metric).__module__ in (mx_metric.__name__, compiled.__name__):
            return by_type
    # A subclass may have turned an accuracy into an error rate, so its name comes first.
    return "min" if _LOWER_WORDS.search(name) else "max" if _HIGHER_WORDS.search(name) else by_type


class Monitor:
    """A metric or a name in the history, which way is better, and whether its value is new."""

    def __init__(self, target: Any, mode: str = "auto") -> None:
        if isinstance(target, mx_metric.CompositeEvalMetric):
            raise ValueError(
                "CompositeEvalMetric is not supported as a monitor. Give one of its metrics."
            )
        if not isinstance(target, (str, mx_metric.EvalMetric)):
            raise ValueError(
                f"monitor is {target!r}, but must be a name such as 'validation accuracy', or one "
                "of the metric objects from estimator.train_metrics and estimator.val_metrics."
            )
        if mode not in ("auto", "min", "max"):
            warnings.warn(
                f"mode {mode!r} is unknown, fallback to auto mode. Use 'min', 'max' or 'auto'.",
                RuntimeWarning,
                stacklevel=3,
            )
            mode = "auto"
        self.target = target
        self._mode = None if mode == "auto" else mode
        self._metric = None if isinstance(target, str) else target
        self.name: str = target if isinstance(target, str) else str(target.name)
        self._run = RunState()
        self._tracked = self._live = self._scheduled = False
        self._seen = (0, "")
        self._measured = False
        if self._metric is not None:
            self._settle_direction()

    @property
    def minimises(self) -> bool:
        return (self._mode or _direction(self.name, self._metric)) == "min"

    @property
    def identity(self) -> str:
        return f"{'min' if self.minimises else 'max'} {self.name}"

    @property
    def worst(self) -> float:
        return math.inf if self.minimises else -math.inf

    def improves(self, value: float, best: float, by: float = 0.0) -> bool:
        """NaN is never an improvement."""
        return value + by < best if self.minimises else value - by > best

    def reaches(self, value: float, target: float) -> bool:
        return value == target or self.improves(value, target)

    def bind(self, estimator: Any) -> None:
        """Find the target in this run. A misspelt name fails now, and not after an epoch."""
        run = self._run = run_of(estimator)
        if estimator is None:  # a loop of the user's own
            return
        training = (run.tracker or tracker_for(estimator, "training")).names()
        known = {**training, **tracker_for(estimator, "validation").names()}
        patterns: list[str] = []
        for handler in run.handlers:
            known.update(getattr(handler, "_recorded_names", lambda _: {})(estimator))
            patterns += getattr(handler, "_recorded_prefixes", ())
        if isinstance(self.target, str):
            self._metric = known.get(self.target)
            open_ended = any(f"{self.target}.".startswith(f"{each}.") for each in patterns)
            if self.target not in known and not open_ended:
                raise ValueError(no_such_name(self.target, [*known, *patterns]))
        else:
            names = [name for name, metric in known.items() if metric is self.target]
            self.name = names[0] if names else str(self.target.name)
        tracked = known.get(self.name) is self._metric
        self._live = tracked and self.name in training
        self._scheduled = tracked and (
            self._metric is None
            or self._metric not in estimator.val_metrics
            or any(getattr(handler, "_validates_on_schedule", False) for handler in run.handlers)
        )
        self._tracked = tracked
        self._settle_direction()
        self._measured = False
        self._seen = self._mark()
        run.at("finishing", self._warn_if_never_measured)

    def fresh_value(self) -> float | None:
        """The value, if it has been measured since the last call."""
        previous, self._seen = self._seen, self._mark()
        series = self._run.history.get(self.name) if self._tracked else None
        if self._live:
            value = self._now() if self._seen != previous or not self._run.active else None
        elif series and self._seen[0] != previous[0]:
            value = series[-1]
        elif series or (self._scheduled and self._run.active):
            # The loop has not measured it, but the user's own code may have.
            value = self._now() if self._seen[1] != previous[1] else None
        else:
            value = self._now()
            if value is None:
                self._warn()
        if value is None:
            return None
        if not isinstance(value, numbers.Real):
            raise ValueError(f"{self.name!r} is not one number, so it cannot be monitored.")
        self._measured = True
        return float(value)

    def state_dict(self) -> dict[str, Any]:
        return {"watches": self.identity, "seen": self._seen, "measured": self._measured}

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """False if the state is that of another monitor, whose best value means nothing here."""
        if state["watches"] != self.identity:
            return False
        self._seen, self._measured = state["seen"], state["measured"]
        return True

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_run": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _run=RunState())

    def _mark(self) -> tuple[int, str]:
        """Something that changes whenever the value has been measured again."""
        if self._live:
            return self._run.position.batch, ""
        counts = [plain(getattr(self._metric, name, None)) for name in ("num_inst", "sum_metric")]
        return len(self._run.history.get(self.name, ())), repr(counts)

    def _now(self) -> Any:
        if self._metric is None:
            return None
        readings = read(self._metric)
        if not readings:
            return None
        value = plain(dict(readings).get(self.name, readings[0][1]))
        return value if has_data(self._metric, value) else None

    def _settle_direction(self) -> None:
        self._mode = self._mode or _direction(self.name, self._metric)
        if self._mode is None:
            self._mode = "max"
            warnings.warn(
                f"`greater` operator will be used to determine if {self.name} has improved, as "
                "its kind is unknown: it is maximised. Set mode='min' or mode='max' to choose.",
                stacklevel=4,
            )

    def _warn_if_never_measured(self) -> None:
        if self._run.ends_as(Ending.PAUSE):  # its first measurement may be yet to come
            return
        if self._scheduled and not (self._measured or self._run.history.get(self.name)):
            self._warn()

    def _warn(self) -> None:
        warnings.warn(
            f"{self.name} is not updated, so it cannot be monitored. Monitor one of "
            "estimator.train_metrics, or one of estimator.val_metrics with validation data.",
            RuntimeWarning,
            stacklevel=3,
        )
