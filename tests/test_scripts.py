"""Things that scripts for MXNet's estimator do, and that must go on giving the same run."""

import pickle

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon import nn

from support import Scripted, arrays, assert_same_weights, build, call, loader, mlp, ours, stock


class Wrapper(gluon.data.DataLoader):
    _worker_pool = None

    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


class Errors(mx.metric.EvalMetric):
    """Sums arrays of one value, divides without a check, and resets when it is read."""

    def update(self, labels, preds):
        self.sum_metric += (preds[0].argmax(1) != labels[0]).sum().asnumpy()
        self.num_inst += labels[0].size

    def get(self):
        value = self.sum_metric / self.num_inst
        self.reset()
        return self.name, value


def own_attributes(package):
    est = build(package, mlp(dropout=True))
    est.history, est.seed, est._run = {}, 42, "mine"
    names = ["_log", "_values", "_name", "_start", "_step", "_stop", "_options", "_attach"]
    made = [
        package.LoggingHandler(metrics=est.train_metrics),
        package.ValidationHandler(loader(), est.evaluate),
        package.GradientUpdateHandler(),
        package.StoppingHandler(),
    ]
    for handler in made:
        vars(handler).update(dict.fromkeys(names, "mine"))
    est.fit(loader(), epochs=1, event_handlers=made)
    assert (est.history, est._run) == ({}, "mine")
    return est


def a_subclass_overrules_a_stop(package):
    class Patient(package.EarlyStoppingHandler):
        def epoch_end(self, est, *args, **kwargs):
            return super().epoch_end(est) and self.current_epoch >= 4

    est = build(package, train_metrics=Scripted([1] * 9))
    est.fit(loader(), epochs=9, event_handlers=[Patient(est.train_metrics[0], mode="min")])
    return est


def a_loader_that_only_iterates(package):
    est = build(package)
    est.fit(Wrapper(list(loader(sampler=np.arange(32, dtype="uint64")))), False, epochs=2)
    est.fit(loader(sampler=np.arange(32, dtype="uint64")), epochs=1)
    return est


class PrintableErrors(Errors):
    """MXNet's own log cannot print an array of one value on the latest numpy."""

    def get(self):
        name, value = super().get()
        return name, np.squeeze(value)


def a_metric_with_habits(package):
    errors = PrintableErrors if package is stock else Errors
    est = build(package, train_metrics=[errors("err"), errors("unused")])
    used = est.train_metrics[:1]
    listed = [package.MetricHandler(used), package.LoggingHandler(metrics=used)]
    listed.append(call("train_end", lambda est: vars(used[0]).update(num_inst=1), package))
    est.fit(loader(), epochs=2, event_handlers=listed)
    return est


def another_loss_for_validation(package):
    loss = type(
        "Mine", (gluon.loss.Loss,), {"hybrid_forward": lambda s, F, p, y: F.square(p).sum(1)}
    )
    est = build(package, loss=loss(None, 0), val_loss=gluon.loss.SoftmaxCELoss())
    assert [isinstance(metric, mx.metric.Loss) for metric in est.val_metrics] == [True]
    est.fit(loader(), epochs=1)
    return est


def evaluate_takes_other_data(package):
    class Several(package.Estimator):
        def evaluate(self, val_data, batch_axis=0, event_handlers=None):
            for data in val_data:
                super().evaluate(data, batch_axis)

        def _add_default_training_metrics(self):
            self._train_metrics = [mx.metric.Loss("training mine")]

    est = build(package, cls=Several)
    est.fit(loader(), [loader(), loader(*arrays(8))], epochs=1)
    return est


@pytest.mark.parametrize(
    "script",
    [
        own_attributes,
        a_subclass_overrules_a_stop,
        a_loader_that_only_iterates,
        a_metric_with_habits,
        another_loss_for_validation,
        evaluate_takes_other_data,
    ],
)
def test_the_script_gives_the_same_weights_and_lines(script):
    expected, actual = script(stock), script(ours)
    assert_same_weights(expected, actual)
    assert actual.lines == expected.lines


def test_early_stopping_pickles_and_works_without_an_estimator():
    metric = Scripted([2, 3])
    handler = ours.EarlyStoppingHandler(metric)
    handler.train_begin(None)
    results = [metric.reset() or metric.update(0, 0) or handler.epoch_end(None) for _ in range(2)]
    assert results == [False, True]
    handler = ours.EarlyStoppingHandler("training loss")
    build().fit(loader(), epochs=1, event_handlers=handler)
    assert pickle.loads(pickle.dumps(handler)).best == handler.best


def test_a_handlers_own_evaluation_is_not_recorded_as_validation():
    extra = call("epoch_end", lambda est: not est.evaluate(loader(*arrays(8, 4))))
    assert build().fit(loader(), loader(), 2, extra)["validation loss"].epochs == [0, 1]


@pytest.mark.parametrize("method", ["_get_data_and_label", "evaluate_batch"])
def test_predict_prepares_inputs_as_validation_does(method):
    def doubled(self, batch, *args):
        return getattr(ours.Estimator, method)(self, [batch[0] * 2, batch[1]], *args)

    est = build(net=nn.Dense(3), cls=type("Mine", (ours.Estimator,), {method: doubled}))
    actual = est.predict(loader()).asnumpy()
    np.testing.assert_allclose(actual, est.net(mx.nd.array(arrays()[0]) * 2).asnumpy(), atol=1e-6)
