import math

import mxnet as mx
import numpy as np
import pytest

from support import Scripted, assert_same_weights, build, call, loader, mlp, ours, stock, weights


def epochs_run(est, *handlers, package=ours, **options):
    seen = []
    counter = call("epoch_end", lambda est: seen.append(1), package)
    est.fit(loader(batch_size=32), epochs=12, event_handlers=[*handlers, counter], **options)
    return len(seen)


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize(
    "options",
    [{}, {"patience": 3}, {"patience": 2, "min_delta": 1.5}, {"patience": 2, "baseline": 3}],
)
def test_it_stops_where_mxnets_does(mode, options):
    results = []
    for package in (stock, ours):
        est = build(package, train_metrics=Scripted([5, 4, 6, 3, 3, 7, 2, 8, 8, 8, 8, 8]))
        handler = package.EarlyStoppingHandler(est.train_metrics[0], mode=mode, **options)
        results.append((epochs_run(est, handler, package=package), handler.best, est.lines))
    assert results[0] == results[1]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("metric", "direction"),
    [
        (mx.metric.Loss("accuracy penalty"), np.less),
        (mx.metric.RMSE(), np.less),
        (mx.metric.Perplexity(None), np.less),
        (Scripted([], "word error rate"), np.less),
        (type("Mine", (mx.metric.Accuracy,), {})(name="top1_err"), np.less),
        ("validation softmaxcrossentropyloss", np.less),
        (mx.metric.Accuracy(), np.greater),
        (mx.metric.F1(), np.greater),
        (Scripted([], "mIoU"), np.greater),
    ],
)
def test_auto_mode_minimises_losses_and_errors(metric, direction):
    assert ours.EarlyStoppingHandler(metric).monitor_op is direction


def test_auto_mode_says_which_way_it_takes_an_unknown_metric():
    with pytest.warns(UserWarning, match="quality has improved.*maximised"):
        assert ours.EarlyStoppingHandler(Scripted([], "quality")).monitor_op is np.greater
    with pytest.warns(RuntimeWarning, match="'lowest' is unknown"):
        assert ours.EarlyStoppingHandler(mx.metric.Loss(), mode="lowest").monitor_op is np.less


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize("own_function", [False, True])
def test_only_fresh_values_count(by_name, own_function):
    metric = Scripted([9, 1, 1, 1, 1])
    est = build(val_metrics=metric)
    est.evaluate(loader())  # leaves a stale value

    def evaluate(val_data):
        metric.reset()
        metric.update(None, None)

    validation = ours.ValidationHandler(loader(), evaluate if own_function else est.evaluate, 3)
    stopper = ours.EarlyStoppingHandler("validation loss" if by_name else metric, patience=2)
    assert epochs_run(est, validation, stopper) == 9
    assert est.history.stop_reason == "validation loss stopped improving"


def test_nan_is_no_improvement():
    est = build(train_metrics=Scripted([2, 1] + [math.nan] * 10))
    assert epochs_run(est, ours.EarlyStoppingHandler("training loss", patience=2)) == 4


@pytest.mark.parametrize("known", [False, True])
def test_a_monitor_that_the_users_code_updates_works(known):
    metric = Scripted([1] * 12)
    est = build(val_metrics=metric if known else None)
    update = call("epoch_end", lambda est: metric.reset() or metric.update(None, None))
    assert epochs_run(est, update, ours.EarlyStoppingHandler(metric, patience=2)) == 3


@pytest.mark.parametrize(
    "monitor", [mx.metric.Accuracy(), "validation accuracy", "validation loss"]
)
def test_a_monitor_that_is_never_updated_gets_a_warning(monitor):
    with pytest.warns(RuntimeWarning, match="is not updated"):
        assert epochs_run(build(), ours.EarlyStoppingHandler(monitor)) == 12


def test_a_pause_before_the_first_validation_does_not_blame_the_monitor(recwarn):
    pause = call("batch_end", lambda est, **_: est.stop("paused", resumable=True))
    handlers = [pause, ours.EarlyStoppingHandler("validation loss")]
    history = build().fit(loader(), loader(), 2, handlers)
    assert history.stop_reason == "paused"
    assert not any("is not updated" in str(each.message) for each in recwarn)


def test_a_misspelt_name_fails_before_training():
    est = build()
    with pytest.raises(ValueError, match="No metric is named 'val_acc'.*'validation accuracy'"):
        est.fit(loader(), loader(), 1, ours.EarlyStoppingHandler("val_acc"))
    assert est.trainer.optimizer.num_update == 0


@pytest.mark.parametrize("monitor", [None, 3, mx.metric.create(["acc"])])
def test_a_monitor_must_be_one_metric_or_a_name(monitor):
    with pytest.raises(ValueError, match="monitor"):
        ours.EarlyStoppingHandler(monitor)


@pytest.mark.parametrize("contexts", [1, 3])
def test_restore_best_ends_on_the_best_weights_and_can_train_on(contexts):
    est = build(
        net=mlp(batch_norm=True),
        train_metrics=Scripted([3, 1, 2, 2, 2]),
        contexts=contexts,
        settings={"momentum": 0.9},
    )
    seen = []
    stopper = ours.EarlyStoppingHandler("training loss", patience=2, restore_best=True)
    epochs_run(est, call("epoch_end", lambda est: seen.append(weights(est))), stopper)
    assert_same_weights(seen[1], est)
    est.trainer.set_learning_rate(0)
    est.trainer.optimizer.momentum = 1e-30
    est.fit(loader(), batches=1)
    np.testing.assert_array_equal(weights(est)["0.weight"], seen[1]["0.weight"])
