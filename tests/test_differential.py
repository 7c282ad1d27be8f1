"""One script, run on MXNet's estimator and on this one."""

import inspect
import re
import shutil
import time

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon

from support import (
    arrays,
    assert_same_weights,
    build,
    call,
    loader,
    mlp,
    ours,
    stock,
    stock_files,
    weights,
)


def script(package, folder, handlers_from=None, limit=None, contexts=1, **net_options):
    kit = handlers_from or package
    metrics = [mx.metric.Accuracy(), mx.metric.TopKAccuracy(2), mx.metric.Loss()]
    schedule = mx.lr_scheduler.FactorScheduler(3, 0.5)
    est = build(
        package,
        mlp(**net_options),
        contexts=contexts,
        settings={"momentum": 0.9, "lr_scheduler": schedule},
        train_metrics=metrics,
    )
    seen = []
    handlers = [
        kit.CheckpointHandler(
            str(folder), monitor=est.val_metrics[2], mode="min", save_best=True, batch_period=5
        ),
        kit.EarlyStoppingHandler(est.val_metrics[2], mode="min", patience=5),
        kit.ValidationHandler(loader(*arrays(16, 2)), est.evaluate, batch_period=5),
        kit.LoggingHandler(2, est.train_metrics),
        call("batch_end", lambda est, **_: seen.append([m.get()[1] for m in metrics]), kit),
    ]
    est.fit(loader(shuffle=True), event_handlers=handlers, **(limit or {"epochs": 3}))
    files = stock_files(folder)
    outcome = {
        "weights": weights(est),
        "values": [*seen, [metric.get()[1] for metric in est.val_metrics]],
        # MXNet calls every validation epoch 0.
        "lines": [re.sub(r"^\[Epoch \d+\](?=.*validation)", "", line) for line in est.lines],
        "files": files,
        "saved": [(folder / name).read_bytes() for name in files if name.endswith(".params")],
        "random": (np.random.get_state()[1].tolist(), np.random.rand()),
        "mxnet random": mx.nd.random.uniform().asscalar(),
    }
    shutil.rmtree(folder)
    return outcome


def assert_same_outcome(expected, actual):
    assert_same_weights(expected.pop("weights"), actual.pop("weights"))
    np.testing.assert_allclose(actual.pop("values"), expected.pop("values"), rtol=1e-6)
    assert actual == expected


@pytest.mark.parametrize("contexts", [1, 2, 4])
@pytest.mark.parametrize("hybrid", [False, True])
@pytest.mark.parametrize("layers", [False, True], ids=["plain", "dropout-batchnorm"])
@pytest.mark.parametrize("limit", [{"epochs": 3}, {"batches": 11}], ids=["epochs", "batches"])
def test_a_script_gives_the_same_run(tmp_path, contexts, hybrid, layers, limit):
    options = {"hybrid": hybrid, "dropout": layers, "batch_norm": layers, "contexts": contexts}
    expected = script(stock, tmp_path / "run", limit=limit, **options)
    assert_same_outcome(expected, script(ours, tmp_path / "run", limit=limit, **options))


@pytest.mark.parametrize("contexts", [1, 2])
def test_mxnets_own_handlers_run_and_replace_the_defaults(tmp_path, contexts):
    expected = script(stock, tmp_path / "run", contexts=contexts)
    assert_same_outcome(expected, script(ours, tmp_path / "run", stock, contexts=contexts))


@pytest.mark.parametrize("name", ["GradientUpdateHandler", "MetricHandler"])
def test_a_subclass_of_mxnets_handler_replaces_the_default(name):
    results = []
    for package in (stock, ours):
        est = build(package)
        arguments = [est.train_metrics] if name == "MetricHandler" else []
        handler = type("Mine", (getattr(stock, name),), {})(*arguments)
        est.fit(loader(), epochs=2, event_handlers=[handler])
        results.append((est, est.train_metrics[0].num_inst))
    assert_same_weights(results[0][0], results[1][0])
    assert results[0][1] == results[1][1] == 32


@pytest.mark.parametrize("loss", ["SoftmaxCrossEntropyLoss", "L2Loss", "SigmoidBCELoss"])
def test_the_default_metrics_and_log_lines_are_the_same(loss):
    x, y = arrays()
    outputs = 3 if "Softmax" in loss else 1
    runs = [build(p, mlp(outputs=outputs), getattr(gluon.loss, loss)()) for p in (stock, ours)]
    for package, est in zip((stock, ours), runs):
        mx.random.seed(0)
        est.fit(loader(x, y % 2), loader(x, y % 2), epochs=1)
        assert isinstance(est.train_metrics[-1], mx.metric.Loss), package
    assert runs[0].lines == runs[1].lines
    assert [m.name for m in runs[0].val_metrics] == [m.name for m in runs[1].val_metrics]


@pytest.mark.parametrize(
    "periods", [{}, {"epoch_period": None, "batch_period": 4}], ids=["epochs", "batches"]
)
def test_checkpoint_names_keep_mxnets_counting_across_a_resume(tmp_path, periods):
    unit, step = ("batches", 4) if periods else ("epochs", 1)
    for package in (stock, ours):
        for total in (2, 4):
            handler = package.CheckpointHandler(
                str(tmp_path / package.__name__), resume_from_checkpoint=True, **periods
            )
            est = build(package)
            est.fit(loader(), event_handlers=[handler], **{unit: total * step})
        assert (est.max_batch if periods else est.max_epoch) == 2 * step
    assert stock_files(tmp_path / ours.__name__) == stock_files(tmp_path / stock.__name__)


@pytest.mark.parametrize("module", ["estimator", "event_handler", "batch_processor", "utils"])
def test_every_signature_is_kept_and_new_arguments_are_keyword_only(module):
    theirs, mine = getattr(stock, module), getattr(ours, module)
    defined = {
        n: x for n, x in vars(theirs).items() if getattr(x, "__module__", "") == theirs.__name__
    }
    pairs = []
    for name, original in defined.items():
        if inspect.isclass(original):
            assert original not in getattr(mine, name).__mro__
            methods = [n for n, x in vars(original).items() if inspect.isfunction(x)]
            public = [n for n in methods if n == "__init__" or not n.startswith("_")]
            pairs += [(getattr(original, n), getattr(getattr(mine, name), n)) for n in public]
        else:
            pairs.append((original, getattr(mine, name)))
    assert pairs
    for original, replacement in pairs:
        expected = list(inspect.signature(original).parameters.values())
        actual = inspect.signature(replacement).parameters.values()
        actual = [p for p in actual if p.kind is not p.KEYWORD_ONLY]
        assert [p.name for p in actual] == [p.name for p in expected]
        for old, new in zip(expected, actual):
            assert old.default is old.empty or old.default == new.default


def test_every_attribute_is_kept(tmp_path):
    def objects(package):
        est = build(package)
        handlers = [
            package.StoppingHandler(),
            package.MetricHandler(est.train_metrics),
            package.ValidationHandler(loader(), est.evaluate),
            package.LoggingHandler(1),
            package.EarlyStoppingHandler(est.val_metrics[0], mode="max", patience=9, min_delta=0.1),
            package.GradientUpdateHandler(),
            package.CheckpointHandler(
                str(tmp_path / package.__name__),
                monitor=est.val_metrics[1],
                mode="min",
                save_best=True,
                resume_from_checkpoint=True,
            ),
        ]
        est.fit(loader(), epochs=2, event_handlers=list(handlers))
        return [est, *handlers]

    for original, replacement in zip(objects(stock), objects(ours)):
        for name, value in vars(original).items():
            actual = getattr(replacement, name)
            if isinstance(value, (int, float)) and not re.search("start|time", name):
                assert actual == pytest.approx(value), name


def test_import_star_gives_mxnets_names_only():
    theirs, mine = {}, {}
    exec("from mxnet.gluon.contrib.estimator import *", theirs)
    exec("from estimator import *", mine)
    assert mine.keys() == theirs.keys()


@pytest.mark.parametrize("package", [stock, ours])
class TestWhatStays:
    def test_handlers_are_sorted_by_priority_with_the_users_first(self, package):
        est = build(package)
        est.max_epoch, est.max_batch = 1, None
        mine = call("epoch_end", print, package)
        handlers = est._prepare_default_handlers(None, [mine])
        assert [(type(h).__name__, getattr(h, "priority", 0)) for h in handlers] == [
            ("GradientUpdateHandler", -2000),
            ("MetricHandler", -1000),
            ("Call", 0),
            ("StoppingHandler", 0),
            ("LoggingHandler", np.inf),
        ]
        assert [len(each) for each in est._categorize_handlers(handlers)] == [2, 2, 1, 4, 3, 1]

    @pytest.mark.parametrize(
        "argument", ["train_metrics", "val_metrics", "loss", "val_loss", "trainer", "context"]
    )
    def test_a_string_is_a_value_error(self, package, argument):
        with pytest.raises(ValueError):
            package.Estimator(mlp(), **{"loss": gluon.loss.L2Loss(), argument: "acc"})

    @pytest.mark.parametrize("data", [mx.io.NDArrayIter(*arrays(), 8), [mx.nd.ones((2, 6))] * 2])
    def test_data_that_is_no_loader_is_a_value_error(self, package, data):
        with pytest.raises(ValueError, match="DataLoader"):
            build(package).fit(data, epochs=1)
        with pytest.raises(ValueError, match="DataLoader"):
            build(package).evaluate(data)

    @pytest.mark.parametrize("limits", [{}, {"epochs": 1, "batches": 1}, {"epochs": 0}])
    def test_there_must_be_one_limit(self, package, limits):
        with pytest.raises(ValueError, match="one and only one"):
            build(package).fit(loader(), **limits)

    def test_an_absent_gpu_is_an_assertion_error(self, package):
        with pytest.raises(AssertionError, match="not available"):
            package.Estimator(mlp(), gluon.loss.L2Loss(), context=mx.gpu(99))

    def test_the_constructors_last_warning_is_about_the_trainer(self, package):
        net = mlp()
        net.initialize()
        with pytest.warns(UserWarning) as caught:
            est = package.Estimator(net, gluon.loss.L2Loss(), initializer=mx.init.Xavier())
        assert "already fully initialized" in str(caught[0].message)
        assert "No trainer specified" in str(caught[-1].message)
        assert est.trainer.learning_rate == 0.001

    @pytest.mark.parametrize("gpus", [0, 1, 2])
    def test_the_default_context_is_the_first_gpu(self, package, gpus, monkeypatch, recwarn):
        est = build(package)
        monkeypatch.setattr(mx.context, "num_gpus", lambda: gpus)
        monkeypatch.setattr(stock.estimator, "num_gpus", lambda: gpus)
        assert est._check_context(None) == [mx.gpu(0) if gpus else mx.cpu()]
        assert any("multiple GPUs" in str(each.message) for each in recwarn) == (gpus > 1)

    def test_a_true_result_from_batch_end_ends_the_epoch_only(self, package):
        seen = []
        handler = call("batch_end", lambda est, **_: seen.append(1) or True, package)
        build(package).fit(loader(), epochs=3, event_handlers=handler)
        assert len(seen) == 3

    def test_the_metric_passed_in_is_the_one_updated(self, package):
        metric = mx.metric.Accuracy()
        est = build(package, train_metrics=metric)
        est.fit(loader(), epochs=1)
        assert est.train_metrics[0] is metric
        assert (type(metric), metric.name) == (mx.metric.Accuracy, "training accuracy")
        assert metric.num_inst == 32
        assert isinstance(build(package).train_metrics[0], mx.metric.Accuracy)

    def test_a_handler_with_an_unknown_metric_is_refused(self, package):
        handler = package.LoggingHandler(metrics=[mx.metric.Accuracy()])
        with pytest.raises(ValueError, match="outside of the known"):
            build(package).fit(loader(), epochs=1, event_handlers=[handler])

    def test_mlflow_passes_a_handler_with_a_metaclass_as_the_fourth_argument(self, package):
        class Logger(package.TrainBegin, package.EpochEnd, metaclass=type("Meta", (type,), {})):
            def epoch_end(self, est, *args, **kwargs):
                self.seen = (est.max_epoch, est.max_batch, est.loss.name[:7], est.logger.name)

        handler = Logger()
        build(package).fit(loader(), None, 1, [handler])
        assert handler.seen == (1, None, "softmax", "Estimator")

    def test_aim_flattens_composites_with_check_metrics(self, package):
        composite = mx.metric.create(["acc", ["mae", "mse"]])
        names = [metric.name for metric in package.utils._check_metrics(composite)]
        assert names == ["accuracy", "mae", "mse"]

    def test_gluonnlp_subclasses_everything(self, package, tmp_path):
        class Processor(package.BatchProcessor):
            def __init__(self):
                pass

            def _get_data_and_label(self, batch, ctx, batch_axis=0):
                return [batch[0] * 2], [batch[1]]

            def fit_batch(self, est, batch, batch_axis=0):
                data, label, _, loss = super().fit_batch(est, batch, batch_axis)
                est.hiddens = data
                return data, label, None, loss

        class Local(package.BatchBegin, package.MetricHandler):
            def batch_begin(self, est, *args, **kwargs):
                self.metrics[0].reset_local()

        class Saver(package.CheckpointHandler, package.TrainEnd):
            def train_end(self, est, *args, **kwargs):
                self._save_checkpoint(est)

        class Log(package.LoggingHandler):
            def batch_end(self, est, *args, **kwargs):
                self.log_interval_time += self.batch_start > 0
                self.processed_samples += 1
                self.batch_index += 1

        est = build(package, train_metrics=mx.metric.Loss(), batch_processor=Processor())
        log = Log(1, est.train_metrics)
        handlers = [Local(est.train_metrics), Saver(str(tmp_path), epoch_period=None), log]
        est.fit(loader(), epochs=2, event_handlers=handlers)
        assert (est.train_metrics[0].num_inst, est.train_metrics[0].global_num_inst) == (8, 32)
        assert (log.processed_samples, log.log_interval_time, log.current_epoch) == (8, 8, 2)
        assert stock_files(tmp_path) == ["model-epoch2batch8.params", "model-epoch2batch8.states"]
        np.testing.assert_array_equal(est.hiddens[0].asnumpy(), 2 * arrays()[0][24:])

    def test_a_script_can_run_its_own_loop_over_the_handlers(self, package, tmp_path):
        est = build(package)
        est.max_epoch, est.max_batch, est.batch_axis = 2, None, 0
        saver = package.CheckpointHandler(str(tmp_path))
        begin, epoch_begin, _, batch_end, epoch_end, _ = est._categorize_handlers(
            est._prepare_default_handlers(None, [saver])
        )
        [handler.train_begin(est) for handler in begin]
        for _ in range(5):
            [handler.epoch_begin(est) for handler in epoch_begin]
            for batch in loader():
                _, label, pred, loss = est.batch_processor.fit_batch(est, batch)
                for handler in batch_end:
                    handler.batch_end(est, batch=batch, pred=pred, label=label, loss=loss)
            stops = [handler.epoch_end(est) for handler in epoch_end]
            if any(stops):
                break
        assert saver.saved_checkpoints == ["model-epoch0batch4", "model-epoch1batch8"]


class Noise(mx.operator.CustomOp):
    def forward(self, is_train, req, in_data, out_data, aux):
        time.sleep(0.003)  # long enough for a loop that did not wait to load the next batch
        self.assign(out_data[0], req[0], in_data[0] * np.random.rand())

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        self.assign(in_grad[0], req[0], out_grad[0])


@mx.operator.register("noise")
class NoiseProperties(mx.operator.CustomOpProp):
    def create_operator(self, *args):
        return Noise()


@pytest.mark.parametrize(
    "hybrid", [None, {}, {"static_alloc": True, "static_shape": True}], ids=str
)
def test_a_custom_operator_draws_from_numpy_in_turn_with_the_loader(hybrid):
    results = []
    for package in (stock, ours):
        net = mlp()
        net.add(gluon.nn.HybridLambda(lambda F, x: F.Custom(x, op_type="noise")))
        net.hybridize(hybrid is not None, **hybrid or {})
        est = build(package, net)
        noisy = gluon.data.ArrayDataset(*arrays()).transform_first(
            lambda x: x + np.float32(np.random.rand())
        )
        data = gluon.data.DataLoader(noisy, 4)
        est.fit(data, data, epochs=2)
        results.append((weights(est), est.val_metrics[-1].get()[1]))
    assert_same_weights(results[0][0], results[1][0])
    assert results[0][1] == pytest.approx(results[1][1], rel=1e-6)
