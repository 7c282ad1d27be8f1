"""A bad argument, or a function that could not be called, is refused before the first step."""

import math

import numpy as np
import pytest

from estimator import constraints as c
from estimator import handlers as h

from support import build, call, loader, ours

V = "validation loss"


class TakesNoBatch(ours.BatchEnd):
    def batch_end(self, est):
        pass


def with_priority(priority):
    return call("epoch_end", print, priority=priority)


BAD = [
    ("patience", lambda _: h.EarlyStoppingHandler(V, patience="3")),
    ("patience", lambda _: h.EarlyStoppingHandler(V, patience=None)),
    ("baseline", lambda _: h.EarlyStoppingHandler(V, baseline="0.5")),
    ("min_delta", lambda _: h.EarlyStoppingHandler(V, min_delta=math.nan)),
    ("restore_best", lambda _: h.EarlyStoppingHandler(V, restore_best="false")),
    ("stop_at_floor", lambda _: h.ReduceLROnPlateauHandler(V, stop_at_floor="no")),
    ("verbose", lambda folder: h.CheckpointHandler(folder, verbose=None)),
    ("model_dir", lambda _: h.CheckpointHandler(None)),
    ("model_prefix", lambda folder: h.CheckpointHandler(folder, 3)),
    ("resume_from", lambda folder: h.CheckpointHandler(folder, resume_from_checkpoint="False")),
    ("skip_nonfinite", lambda _: h.GradientUpdateHandler(skip_nonfinite="0")),
    ("clip_norm", lambda _: h.GradientUpdateHandler(clip_norm=math.nan)),
    ("missing.*'loss'", lambda _: h.on("epoch_end")(lambda est, loss: None)),
    ("missing.*'lost'", lambda _: h.on("batch_end")(lambda est, lost: None)),
    ("name", lambda _: h.on("epoch_end", name=3)),
    ("decorates a function", lambda _: h.on("epoch_end")(3)),
    ("eval_fn takes", lambda _: h.ValidationHandler(loader(), lambda data: None)),
    ("schedule takes", lambda _: h.ScheduleHandler("wd", lambda epoch, rate: rate)),
    ("no attribute", lambda _: h.ScheduleHandler(["wd"], float)),
    ("constraint takes", lambda _: h.ConstraintHandler(lambda: 0)),
    ("mask of shape", lambda _: h.ConstraintHandler(c.Mask(np.ones(5)), "1.bias")),
    ("axis", lambda _: c.MaxNorm(1, "0")),
    ("low", lambda _: c.Clip("0", "1")),
    ("debias", lambda _: h.WeightAveragingHandler(eta=1, debias=True)),
    ("csv", lambda _: h.HistoryHandler(csv=True)),
    ("log_dir", lambda _: h.TensorBoardHandler(None)),
    ("file", lambda _: h.ProgressHandler(file="out.txt")),
    ("not a signal", lambda _: h.SignalHandler(None)),
    ("match", lambda _: h.WarmStartHandler("w.npz", match="names")),
    ("gradients", lambda _: h.StatisticsHandler(gradients="false")),
    ("priority", lambda _: with_priority("1")),
    ("priority", lambda _: with_priority(math.nan)),
    (r"TakesNoBatch.batch_end takes \(est\)", lambda _: TakesNoBatch()),
]


@pytest.mark.parametrize(("message", "make"), BAD, ids=[message for message, _ in BAD])
def test_it_is_refused_by_name_before_a_step(tmp_path, message, make):
    est = build()
    est.predict(loader())  # so that every shape is known
    with pytest.raises(ValueError, match=message):
        est.fit(loader(), loader(), 1, [make(tmp_path)])
    assert est.trainer.optimizer.num_update == 0
