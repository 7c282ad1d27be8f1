"""TerminateOnNaNHandler, TimeLimitHandler and ThresholdHandler."""

import math
import time
from datetime import timedelta

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn

from estimator import handlers

from support import Scripted, arrays, build, call, checkpoint_names, loader, weights


def poisoned(index, value=np.nan):
    x, y = arrays()
    x[index] = value
    return loader(x, y, batch_size=2)


@pytest.mark.parametrize("contexts", [1, 2])
def test_a_nan_loss_stops_the_run_within_a_few_batches(contexts):
    est = build(contexts=contexts)
    history = est.fit(poisoned(9), epochs=5, event_handlers=handlers.TerminateOnNaNHandler())
    assert history.stop_reason == "the loss was NaN or infinite after 5 batches"
    assert history["training loss"].batches[-1] <= 9


@pytest.mark.parametrize("cause", ["loss", "weights"])
def test_no_poisoned_checkpoint_replaces_a_good_one(tmp_path, cause):
    def spoil(est, **_):
        if cause == "weights" and est.trainer.optimizer.num_update == 5:
            est.net[0].bias.data()[:] = np.inf

    saver = handlers.CheckpointHandler(tmp_path, batch_period=1, max_checkpoints=1)
    listed = [call("batch_end", spoil, priority=-1), saver, handlers.TerminateOnNaNHandler()]
    build().fit(poisoned(9, np.nan if cause == "loss" else 0), epochs=2, event_handlers=listed)
    assert checkpoint_names(tmp_path) == ["model-epoch0batch3"]
    est = build()
    est.load_checkpoint(tmp_path)
    assert all(np.isfinite(value).all() for value in weights(est).values())


def test_parameters_and_metrics_are_checked_on_request():
    spoil = call("batch_begin", lambda est, batch: est.net[0].bias.data().__setitem__(0, np.inf))
    for checked, reason in ((False, "after 4 batches"), (True, "after 1 batches")):
        watch = handlers.TerminateOnNaNHandler(parameters=checked)
        net = nn.Sequential()
        net.add(nn.Dense(3), nn.Lambda(lambda x: x.clip(-5, 5)))  # hides it from the loss
        assert build(net=net).fit(loader(), None, 2, [spoil, watch]).stop_reason.endswith(reason)
    est = build(val_metrics=Scripted([1, math.inf, 1], "score"))
    history = est.fit(loader(), loader(), 3, handlers.TerminateOnNaNHandler(metrics=True))
    assert history.stop_reason == "validation score was NaN or infinite"


@pytest.mark.parametrize("limit", [65, timedelta(minutes=1, seconds=5)])
def test_the_time_limit_is_checked_every_batch_and_counts_across_resumes(
    tmp_path, monkeypatch, limit
):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    tick = call("batch_begin", lambda est, batch: now.__setitem__(0, now[0] + 10))
    for epochs, batches in ((1, [4]), (9, [4, 7]), (9, [4, 7])):
        now[0] += 1000
        saver = handlers.CheckpointHandler(tmp_path, resume_from_checkpoint=True)
        history = build().fit(
            loader(), None, epochs, [tick, saver, handlers.TimeLimitHandler(limit)]
        )
        assert history["training loss"].batches == batches
    assert history.stop_reason == "reached the time limit of 65 seconds"


@pytest.mark.parametrize(("name", "target", "epochs"), [("loss", 2, 3), ("accuracy", 5, 2)])
def test_a_threshold_stops_the_run_when_it_is_reached(name, target, epochs):
    est = build(val_metrics=Scripted([4, 5, 2, 1], name))
    history = est.fit(
        loader(), loader(), 4, handlers.ThresholdHandler(f"validation {name}", target)
    )
    assert len(history["training loss"]) == epochs
    assert history.stop_reason == f"validation {name} reached {target}"


@pytest.mark.parametrize(
    "make",
    [
        lambda: handlers.TimeLimitHandler("1h"),
        lambda: handlers.ThresholdHandler(mx.metric.Accuracy(), math.nan),
        lambda: handlers.SignalHandler("SIGKILL"),
    ],
)
def test_a_bad_setting_is_refused(make):
    with pytest.raises(ValueError, match="must be|Use"):
        make()
