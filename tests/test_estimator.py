import copy
import logging
import math
import time
import warnings

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon import nn

from support import (
    Crash,
    CrashAt,
    arrays,
    assert_same_weights,
    build,
    call,
    cpus,
    loader,
    mlp,
    ours,
    stock,
)


def test_the_history_holds_each_measurement_with_its_epoch_and_batch():
    est = build(train_metrics=mx.metric.Accuracy())
    validation = ours.ValidationHandler(loader(), est.evaluate, epoch_period=2)
    seen = []
    reader = call("epoch_end", lambda est: seen.append(est.train_metrics[0].get()[1]))
    history = est.fit(loader(), epochs=4, event_handlers=[validation, reader])
    assert set(history) == {
        f"{a} {b}" for a in ("training", "validation") for b in ("loss", "accuracy")
    }
    assert history["training accuracy"] == seen
    series = history["validation accuracy"]
    assert isinstance(series, list)
    assert (series.epochs, series.batches) == ([1, 3], [8, 16])
    assert history.stop_reason == "reached the limit of 4 epochs"
    assert not any("loss" in line for line in est.lines)
    with pytest.raises(KeyError, match="No metric is named 'val_acc'.*'validation accuracy'"):
        history["val_acc"]


def test_the_loss_in_the_history_is_the_mean_over_samples():
    losses = []
    reader = call("batch_end", lambda est, loss, **_: losses.extend(loss[0].asnumpy()))
    history = build().fit(loader(batch_size=10), epochs=1, event_handlers=reader)
    assert history["training loss"] == [pytest.approx(np.mean(losses, dtype="float64"))]


def test_evaluate_returns_values_by_the_historys_names():
    est = build()
    history = est.fit(loader(), loader(), epochs=1)
    values = est.evaluate(loader())
    assert values == {name: history[name][0] for name in history if "validation" in name}
    x, y = arrays()
    assert (
        values["validation accuracy"] == (est.net(mx.nd.array(x)).asnumpy().argmax(1) == y).mean()
    )
    assert len(history["validation loss"]) == 1


def test_two_metrics_of_one_name_both_reach_the_history():
    history = build(train_metrics=[mx.metric.Accuracy(), mx.metric.Accuracy()]).fit(
        loader(), epochs=1
    )
    assert history["training accuracy"] == history["training accuracy (2)"]


@pytest.mark.parametrize("contexts", [1, 3])
@pytest.mark.parametrize("fields", [1, 2])
def test_predict_joins_outputs_in_order(contexts, fields):
    est = build(net=mlp(dropout=True), contexts=contexts)
    predicted = est.predict(loader(*arrays()[:fields], batch_size=10))
    expected = est.net(mx.nd.array(arrays()[0]))
    np.testing.assert_allclose(predicted.asnumpy(), expected.asnumpy(), atol=1e-6)


def test_predict_gives_an_array_for_each_output():
    est = build(net=mlp(), val_net=nn.Lambda(lambda x: (x, {"sum": x.sum(axis=1)})), contexts=2)
    same, rest = est.predict(loader())
    np.testing.assert_array_equal(same.asnumpy(), arrays()[0])
    assert rest["sum"].shape == (32,)


@pytest.mark.parametrize(
    ("event", "batches"),
    [
        ("train_begin", 0),
        ("epoch_begin", 0),
        ("batch_begin", 1),
        ("batch_end", 1),
        ("epoch_end", 4),
    ],
)
def test_stop_ends_the_run(event, batches):
    est, ended = build(), []
    handlers = [call(event, lambda est, **_: est.stop("enough")), call("train_end", ended.append)]
    history = est.fit(loader(), epochs=3, event_handlers=handlers)
    assert (history.stop_reason, est.trainer.optimizer.num_update) == ("enough", batches)
    assert len(ended) == 1
    assert est.fit(loader(), batches=2).stop_reason == "reached the limit of 2 batches"
    with pytest.raises(RuntimeError, match="No run is under way"):
        est.stop("late")


@pytest.mark.parametrize("container", [list, tuple])
def test_arguments_are_never_changed_and_a_second_run_starts_clean(container):
    metrics = container([mx.metric.Accuracy()])
    est = build(train_metrics=metrics)
    inner = container([call("epoch_end", lambda est: None)])
    handlers = container(
        [
            ours.StoppingHandler(),
            ours.ValidationHandler(loader(), est.evaluate, event_handlers=inner),
        ]
    )
    est.fit(loader(), epochs=1, event_handlers=handlers)
    est.fit(loader(), epochs=2, event_handlers=handlers)
    assert (len(handlers), len(inner), len(metrics)) == (2, 1, 1)
    assert est.trainer.optimizer.num_update == 12


@pytest.mark.parametrize(
    ("own", "of_fit", "batches"),
    [
        ({"max_batch": 5}, {"epochs": 3}, 5),
        ({"max_batch": 5}, {"batches": 3}, 3),
        ({"max_epoch": 1}, {"batches": 30}, 4),
        ({"max_epoch": 9}, {"epochs": 2}, 8),
    ],
)
def test_the_tighter_limit_holds(own, of_fit, batches):
    est = build()
    est.fit(loader(), event_handlers=ours.StoppingHandler(**own), **of_fit)
    assert est.trainer.optimizer.num_update == batches


@pytest.mark.parametrize("unit", ["epochs", "batches"])
@pytest.mark.parametrize("count", [-1, 2.5, math.nan, math.inf, "3"])
def test_a_limit_that_cannot_be_reached_is_refused(unit, count):
    with pytest.raises(ValueError, match=f"{unit} is .* whole number"):
        build().fit(loader(), **{unit: count})


def test_an_empty_loader_cannot_reach_a_number_of_batches():
    with pytest.raises(ValueError, match="yields no batch"):
        build().fit(loader(batch_size=64, last_batch="discard"), batches=2)
    history = build().fit(loader(batch_size=40, last_batch="rollover"), batches=2)
    assert history.stop_reason == "reached the limit of 2 batches"


def test_bad_validation_data_is_refused_before_training():
    est = build()
    with pytest.raises(ValueError, match="val_data is a list.*Batches"):
        est.fit(loader(), [1, 2], epochs=1)
    assert est.trainer.optimizer.num_update == 0


@pytest.mark.parametrize(("placed", "given"), [(1, 2), (2, 1)])
@pytest.mark.parametrize("deferred", [True, False])
def test_a_net_on_other_contexts_is_told_to_reset_ctx(placed, given, deferred):
    net = nn.Dense(3, in_units=0 if deferred else 6)
    net.initialize(ctx=cpus(placed))
    est = ours.Estimator(net, gluon.loss.SoftmaxCrossEntropyLoss(), context=cpus(given))
    with pytest.raises(RuntimeError, match="reset_ctx"):
        est.fit(loader(), epochs=1)


def test_a_processor_of_the_users_own_is_told_to_reset_ctx_too():
    est = build(batch_processor=type("Mine", (ours.BatchProcessor,), {})())
    est.context = cpus(2)
    with pytest.raises(RuntimeError, match="reset_ctx"):
        est.fit(loader(), epochs=1)


def test_a_step_of_the_users_own_is_told_to_reset_ctx_once_it_fails():
    calls = []

    class Mine(ours.BatchProcessor):
        def fit_batch(self, est, train_batch, batch_axis=0):
            calls.append("fit")
            return super().fit_batch(est, train_batch, batch_axis)

    est = build(batch_processor=Mine())
    est.context = cpus(2)
    with pytest.raises(RuntimeError, match="reset_ctx"):
        est.fit(loader(), epochs=1)
    assert calls == ["fit"]


@pytest.mark.parametrize("empty", ["processor", "update"])
def test_an_empty_subclass_keeps_the_check_of_contexts(empty):
    processor = type("Mine", (ours.BatchProcessor,), {})() if empty == "processor" else None
    updates = [type("Mine", (ours.GradientUpdateHandler,), {})()] if empty == "update" else []
    est = build(contexts=2, batch_processor=processor)
    est.context = cpus(1)
    with pytest.raises(RuntimeError, match="reset_ctx"):
        est.fit(loader(), epochs=1, event_handlers=updates)


def test_an_empty_processor_subclass_splits_as_the_estimator_does():
    class Zeroed(ours.Estimator):
        def _get_data_and_label(self, batch, ctx, batch_axis=0):
            return super()._get_data_and_label((0 * batch[0], batch[1]), ctx, batch_axis)

    est = build(cls=Zeroed, batch_processor=type("Mine", (ours.BatchProcessor,), {})())
    data, *_ = est.train_step(next(iter(loader())))
    assert not data[0].asnumpy().any()


def test_a_subclass_overrides_are_called():
    calls = []

    class Mine(ours.Estimator):
        def fit_batch(self, train_batch, batch_axis=0):
            calls.append("fit")
            return super().fit_batch(train_batch, batch_axis)

        def evaluate_batch(self, val_batch, batch_axis=0):
            calls.append("evaluate")
            return super().evaluate_batch(val_batch, batch_axis)

        def _get_data_and_label(self, batch, ctx, batch_axis=0):
            calls.append("split")
            return super()._get_data_and_label(batch, ctx, batch_axis)

    build(cls=Mine).fit(loader(batch_size=32), loader(batch_size=32), epochs=1)
    assert calls == ["fit", "split", "evaluate", "split"]


def test_handlers_can_clean_up_after_an_exception(tmp_path):
    class Writer(ours.TrainBegin, ours.TrainEnd, ours.TrainError):
        def train_begin(self, est, *args, **kwargs):
            self.file = (tmp_path / "log").open("w")

        def train_end(self, est, *args, **kwargs):
            raise AssertionError("the run did not end well")

        def train_error(self, est, *args, error, **kwargs):
            self.file.close()
            self.error = error

    writer, metric = Writer(), mx.metric.Accuracy()
    clumsy = call("train_error", lambda est, error: 1 / 0)
    est = build(train_metrics=metric)
    with pytest.raises(Crash) as caught, pytest.warns(UserWarning, match="ZeroDivisionError"):
        est.fit(loader(), epochs=2, event_handlers=[writer, clumsy, CrashAt(6)])
    assert writer.file.closed
    assert writer.error is caught.value
    assert (type(metric), metric.num_inst) == (mx.metric.Accuracy, 16)
    assert len(est.history["training loss"]) == 1


def test_an_attribute_named_like_a_metric_may_hold_anything():
    handler = call("epoch_end", lambda est: None)
    handler.metric_name, handler.metrics_seen, handler.log_metrics = "f1", np.ones(3), print
    assert len(build().fit(loader(), epochs=1, event_handlers=handler)["training loss"]) == 1


def test_metrics_are_named_once_and_rightly():
    metric = mx.metric.Accuracy()
    build(train_metrics=metric)
    est = build(train_metrics=metric, val_metrics=mx.metric.Loss("pretraining loss"))
    assert (metric.name, est.val_metrics[0].name) == (
        "training accuracy",
        "validation pretraining loss",
    )
    est = build(loss=gluon.loss.L2Loss(), val_loss=gluon.loss.L1Loss())
    assert [m.name for m in est.train_metrics + est.val_metrics] == [
        "training l2loss",
        "validation l1loss",
    ]


def test_one_metric_for_both_roles_is_copied_for_validation():
    metric = mx.metric.Accuracy()
    with pytest.warns(UserWarning, match="takes a copy"):
        est = build(train_metrics=metric, val_metrics=metric)
    est.fit(loader(), loader(*arrays(8)), epochs=1)
    assert (metric.name, metric.num_inst, est.val_metrics[0].num_inst) == (
        "training accuracy",
        32,
        8,
    )


def test_the_default_accuracy_reads_one_hot_labels():
    x, y = arrays()
    dense = build(loss=gluon.loss.SoftmaxCrossEntropyLoss(sparse_label=False))
    values = dense.evaluate(loader(x, np.eye(3, dtype="float32")[y.astype(int)]))
    assert values["validation accuracy"] == build().evaluate(loader())["validation accuracy"]


@pytest.mark.parametrize("from_sigmoid", [False, True])
def test_the_default_accuracy_reads_one_logit(from_sigmoid):
    x, y = arrays(classes=2)
    net = mlp(outputs=1)
    if from_sigmoid:
        net.add(nn.Activation("sigmoid"))
    est = build(net=net, loss=gluon.loss.SigmoidBCELoss(from_sigmoid))
    history = est.fit(loader(x, y), loader(x, y), epochs=3)
    right = (est.predict(loader(x)).asnumpy()[:, 0] > 0.5 * from_sigmoid) == y
    assert history["validation accuracy"][-1] == right.mean() > 0.5


def test_a_third_field_is_ignored_with_one_warning():
    expected = build(stock)
    expected.fit(loader(*arrays(), np.arange(32.0)), epochs=2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        est = build()
        est.fit(loader(*arrays(), np.arange(32.0)), epochs=2)
    assert sum("BatchProcessor(inputs=" in str(each.message) for each in caught) == 1
    assert_same_weights(expected, est)


def test_a_plain_metric_is_compiled_and_current_whenever_a_handler_reads_it(monkeypatch):
    monkeypatch.setattr(mx.metric.Accuracy, "update", None)  # MXNet's own code must not run
    metric, hits, seen = mx.metric.Accuracy(), [], []

    def read(est, pred, label, **_):
        hits.extend(pred[0].asnumpy().argmax(axis=1) == label[0].asnumpy())
        seen.append((metric.sum_metric, metric.num_inst) == (sum(hits), len(hits)))

    build(train_metrics=metric).fit(loader(), epochs=1, event_handlers=call("batch_end", read))
    assert seen == [True] * 4
    assert vars(metric).keys() == vars(mx.metric.Accuracy()).keys()


def test_subclasses_and_custom_metrics_run_as_they_are():
    class Constant(mx.metric.Accuracy):
        def update(self, labels, preds):
            self.sum_metric, self.num_inst = 1, 4

    metrics = [Constant(), mx.metric.create(lambda label, pred: 7.0, name="seven")]
    history = build(train_metrics=metrics).fit(loader(), epochs=1)
    assert (history["training accuracy"], history["training seven"]) == ([0.25], [7.0])


class Slow(mx.operator.CustomOp):
    """The identity, which counts its calls and takes its time."""

    finished = 0

    def forward(self, is_train, req, in_data, out_data, aux):
        time.sleep(0.01)
        self.assign(out_data[0], req[0], in_data[0])

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        time.sleep(0.01)
        self.assign(in_grad[0], req[0], out_grad[0])
        Slow.finished += 1


@mx.operator.register("slow_identity")
class SlowProperties(mx.operator.CustomOpProp):
    def create_operator(self, ctx, shapes, dtypes):
        return Slow()


def test_the_queue_is_bounded_and_empty_when_fit_returns():
    net, lags = nn.Sequential(), []
    net.add(mlp(), nn.Lambda(lambda x: mx.nd.Custom(x, op_type="slow_identity")))
    Slow.finished = 0
    watch = call("batch_end", lambda est, **_: lags.append(len(lags) + 1 - Slow.finished))
    build(net=net).fit(loader(batch_size=1), epochs=1, event_handlers=watch)
    assert Slow.finished == 32
    assert max(lags) <= 4


def test_a_net_that_ends_in_a_convolution_trains_as_on_mxnet():
    x = np.random.rand(16, 16, 3, 3).astype("float32")
    y = np.random.randint(16, size=16).astype("float32")
    runs = []
    for package in (stock, ours):
        net = nn.Sequential()
        net.add(nn.Conv2D(16, 3), nn.Lambda(lambda out: out.reshape((0, -1))))
        runs.append(build(package, net))
        runs[-1].fit(loader(x, y), epochs=3)
    assert_same_weights(*runs)
    assert runs[0].lines == runs[1].lines


@pytest.mark.parametrize("contexts", [1, 3])
@pytest.mark.parametrize("hybrid", [False, True])
def test_numpy_mode_works_with_the_default_metrics(np_mode, contexts, hybrid, tmp_path):
    x, y = arrays()
    est = build(net=mlp(hybrid=hybrid), contexts=contexts)
    handlers = [
        ours.CheckpointHandler(tmp_path, resume_from_checkpoint=True),
        ours.GradientUpdateHandler(accumulate=2, clip_global_norm=5),
    ]
    est.fit(loader(mx.np.array(x), y, batch_size=10), epochs=3, event_handlers=handlers)
    history = est.fit(loader(), loader(), epochs=9, event_handlers=handlers)
    predicted = est.predict(loader())
    assert isinstance(predicted, mx.np.ndarray)
    assert history["validation accuracy"][-1] == (predicted.asnumpy().argmax(1) == y).mean() > 0.5


@pytest.mark.gpu
@pytest.mark.operators
def test_several_gpus_train_as_one_cpu_does():
    gpus = [mx.gpu(index) for index in range(mx.context.num_gpus())]
    histories = [build(contexts=each).fit(loader(), loader(), epochs=3) for each in (1, gpus)]
    for name in histories[0]:
        np.testing.assert_allclose(histories[1][name], histories[0][name], atol=1e-3)


def test_the_loggers_level_can_be_set_at_any_time():
    est, counts = build(), []
    for level in ("INFO", "WARNING", "INFO"):
        est.logger.setLevel(level)
        est.fit(loader(), epochs=1)
        counts.append(len(est.lines))
    assert 0 < counts[0] == counts[1] == counts[2] / 2


@pytest.mark.parametrize("hybridize", [False, True])
def test_one_hot_labels_are_told_the_remedy(hybridize):
    x, y = arrays()
    est = build()
    est.loss.hybridize(hybridize)
    with pytest.raises(mx.MXNetError, match="one-hot.*sparse_label=False"):
        est.fit(loader(x, np.eye(3, dtype="float32")[y.astype(int)]), epochs=1)


def test_an_event_without_its_mixin_is_warned_of():
    class Forgetful(ours.EpochEnd):
        def batch_end(self, estimator, *args, **kwargs):
            raise AssertionError("MXNet's estimator does not call this either")

    with pytest.warns(
        UserWarning, match="Forgetful.batch_end will not be called.*inherit BatchEnd"
    ):
        build().fit(loader(), epochs=1, event_handlers=Forgetful())


def test_it_can_be_deep_copied_where_mxnets_can():
    """That is with a registered logger, and while there is no hybridized graph and no kvstore."""

    def copy_after_a_run(package):
        est = build(package)
        est.fit(loader(), epochs=1)
        est.logger = logging.getLogger("copied")
        twin = copy.deepcopy(est)
        est.fit(loader(), epochs=1)
        twin.evaluate(loader())
        return [metric.get()[1] for metric in twin.val_metrics]

    assert copy_after_a_run(ours) == pytest.approx(copy_after_a_run(stock))
