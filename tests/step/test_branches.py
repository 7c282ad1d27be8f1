"""A hybridized block that asks autograd for its mode takes the branch of each call's mode.

The expected values come from the same net when it is not hybridized, or from its layers.
"""

import copy
import pickle
import threading

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon, nd
from mxnet.autograd import is_recording, is_training
from mxnet.gluon import nn

from estimator import BatchProcessor, CheckpointHandler, ValidationHandler
from estimator._step.step import step_of

from support import (
    Crash,
    CrashAt,
    arrays,
    assert_close_weights,
    assert_same_weights,
    build,
    call,
    cpus,
    gpus,
    loader,
    output_of,
)

pytestmark = pytest.mark.filterwarnings("ignore:Cannot decide type", "ignore:All children of")
X, Y = arrays()
ON_GPUS = [pytest.mark.gpu, pytest.mark.operators]


class Scores(gluon.HybridBlock):
    """Gives scores in training, and probabilities in inference."""

    def __init__(self, ask=is_training, dropout=0):
        super().__init__()
        self.ask, self.traces = ask, []
        self.body = nn.HybridSequential()
        self.body.add(nn.Dense(8, "tanh"), nn.BatchNorm(), nn.Dropout(dropout), nn.Dense(3))

    def hybrid_forward(self, F, x):
        self.traces += [F] if F is mx.sym else []
        return self.body(x) if self.ask() else F.softmax(self.body(x))


class OwnLoss(gluon.HybridBlock):
    """As YOLO does, it takes the targets in training and returns its loss. One head is unused in
    inference."""

    def __init__(self):
        super().__init__()
        self.body, self.extra = nn.Dense(3, in_units=6), nn.Dense(3, in_units=6)

    def hybrid_forward(self, F, x, *targets):
        if not is_training():
            assert not targets
            return F.softmax(self.body(x))
        return -F.pick(F.log_softmax(self.body(x) + self.extra(x)), *targets)


def hybridized(net, **options):
    net.hybridize(**options)
    return net


def inside(kind, block):
    net = kind()
    net.add(block)
    return net


def probabilities(block, context=None):
    body = copy.copy(block.body)
    body._active = False
    return nd.softmax(body(nd.array(X, context)).astype("float32")).asnumpy()


def served(files):
    return gluon.SymbolBlock.imports(files[0], ["data"], files[1])(nd.array(X)).asnumpy()


def assert_close(found, expected, tolerance=1e-5):
    found = found.asnumpy() if isinstance(found, nd.NDArray) else found
    np.testing.assert_allclose(found, expected, atol=tolerance)


NETS = {
    "is_training": lambda: hybridized(Scores()),
    "is_recording": lambda: hybridized(Scores(is_recording)),
    "static": lambda: hybridized(Scores(), static_alloc=True, static_shape=True),
    "in a graph": lambda: hybridized(inside(nn.HybridSequential, Scores())),
    "in a plain block": lambda: inside(nn.Sequential, hybridized(Scores())),
}
FIRST_CALLS = {
    "fit": lambda est: None,
    "evaluate": lambda est: est.evaluate(loader()),
    "the user's call": lambda est: est.net(nd.array(X, est.context[0])),
}


def fit_with_validation_in_mid_epoch(est):
    validation = ValidationHandler(loader(), est.evaluate, batch_period=3)
    return est.fit(loader(), epochs=3, event_handlers=[validation])


def check_run(name, first, contexts, **options):
    plain = NETS[name]()
    plain.hybridize(False)
    reference = build(net=plain, contexts=contexts, fast_paths=False)
    expected = fit_with_validation_in_mid_epoch(reference)
    est = build(net=NETS[name](), contexts=contexts, **options)
    FIRST_CALLS[first](est)
    history = fit_with_validation_in_mid_epoch(est)
    for key in ("training loss", "validation loss"):
        assert_close(list(history[key]), list(expected[key]))
    assert_close(est.predict(loader()), reference.predict(loader()).asnumpy())
    return est


@pytest.mark.parametrize("first", FIRST_CALLS)
@pytest.mark.parametrize("name", NETS)
def test_a_run_is_that_of_the_net_when_it_is_not_hybridized(name, first):
    est = check_run(name, first, 1)
    assert step_of(est).passes.record.compiled > 6
    assert_same_weights(est, check_run(name, first, 1, fast_paths=False))


@pytest.mark.parametrize("first", ["fit", "evaluate"])
@pytest.mark.parametrize("devices", [cpus, pytest.param(gpus, marks=ON_GPUS)])
def test_on_several_devices(devices, first):
    est = check_run("static", first, devices(2))
    assert step_of(est).passes.record.compiled > 6
    assert_same_weights(est, check_run("static", first, devices(2), fast_paths=False))


@pytest.mark.parametrize("precision", ["float16", "amp"])
@pytest.mark.gpu
@pytest.mark.operators
def test_in_half_precision(precision, request):
    amp = request.getfixturevalue("amp") if precision == "amp" else None
    net, dtype = hybridized(Scores()), "float32" if amp else "float16"
    net.cast(dtype)
    est = build(net=net, contexts=gpus(1), settings={"multi_precision": True})
    if amp:
        amp.init_trainer(est.trainer)
    data = loader(X.astype(dtype), Y)
    history = est.fit(data, data, epochs=2)
    assert history["training loss"][1] < history["training loss"][0]
    assert_close(est.predict(data).sum(axis=1), 1, 3e-3)


@pytest.mark.parametrize("first", FIRST_CALLS)
@pytest.mark.parametrize("hybrid", [True, False])
def test_predictions_and_exports_are_of_inference_and_training_goes_on(hybrid, first, tmp_path):
    est, undisturbed = (build(net=hybridized(Scores(), active=hybrid)) for _ in range(2))
    for each in (est, undisturbed):
        mx.random.seed(0)
        FIRST_CALLS[first if each is est else "fit"](each)
        each.fit(loader(), epochs=1)
    expected = probabilities(est.net)
    with mx.autograd.train_mode():
        files = est.export(tmp_path / "model")
    assert_close(served(files), expected)
    runtime = pytest.importorskip("onnxruntime")
    session = runtime.InferenceSession(est.export_onnx(tmp_path / "m.onnx", example=X[:2]))
    assert_close(session.run(None, {"data": X})[0], expected)
    assert_close(est.predict(loader()), expected)
    assert_close(next(est.predict_batches(loader())).pred, expected[:8])
    assert_close(served(est.export(tmp_path / "again")), expected)
    for each in (est, undisturbed):
        each.fit(loader(), epochs=1)
    assert_same_weights(est, undisturbed)


def test_each_mode_is_traced_once_and_a_net_that_does_not_ask_only_once():
    for ask, traces in ((is_training, 2), (lambda: True, 1)):
        est = build(net=hybridized(Scores(ask)))
        for _ in range(2):
            est.fit(loader(), loader(), epochs=2)
            est.predict(loader())
        assert len(est.net.traces) == traces


def test_the_users_own_calls_keep_mxnets_behaviour():
    est = build(net=hybridized(Scores()))
    est.fit(loader(), loader(), epochs=1)
    for _ in est.predict_batches(loader()):
        assert_close(est.net(nd.array(X)).softmax(), probabilities(est.net))


def test_hybridizing_again_discards_every_branch():
    est = build(net=hybridized(Scores()))
    est.fit(loader(), loader(), epochs=3)
    est.net.ask = lambda: True
    est.net.hybridize()
    assert_close(est.predict(loader()).softmax(), probabilities(est.net))


def test_a_step_and_a_handler_of_the_users_may_call_the_net_in_either_mode():
    sums = []

    def note(est, **_):
        with mx.autograd.pause():
            sums.append(est.net(nd.array(X)).sum(axis=1).asnumpy())

    class Peeks(BatchProcessor):
        def fit_batch(self, est, batch, batch_axis=0):
            note(est)
            with mx.autograd.record():
                pred = est.net(batch[0])
                loss = est.loss(pred, batch[1])
            loss.backward()
            return [batch[0]], [batch[1]], [pred], [loss]

    def run(net):
        est = build(net=net, batch_processor=Peeks())
        est.train_step(next(iter(loader())))
        est.fit(loader(), epochs=1, event_handlers=[call("epoch_end", note)])
        return est

    assert_close_weights(run(Scores()), run(hybridized(Scores())))
    assert_close(np.array(sums), 1)


def test_another_thread_may_predict_during_a_run():
    est, found = build(net=hybridized(Scores())), []
    est.fit(loader(), epochs=1)
    thread = threading.Thread(target=lambda: found.extend(est.predict(loader()) for _ in range(5)))
    thread.start()
    est.fit(loader(), epochs=5)
    thread.join()
    assert_close(nd.stack(*found).sum(axis=2), np.ones((5, 32)))


def test_a_hybridized_loss_follows_the_mode_too():
    class Smoothed(gluon.loss.SoftmaxCrossEntropyLoss):
        def hybrid_forward(self, F, pred, label):
            return super().hybrid_forward(F, pred, label) + (100 if is_training() else 0)

    history = build(loss=hybridized(Smoothed())).fit(loader(), loader(), epochs=3)
    assert min(history["training loss"]) > 100 > max(history["validation loss"])


@pytest.mark.parametrize("devices", [cpus, pytest.param(gpus, marks=ON_GPUS)])
def test_a_resume_is_exact(devices, tmp_path):
    def run(folder, *handlers):
        net = hybridized(Scores(dropout=0.3), static_alloc=True, static_shape=True)
        est = build(net=net, contexts=devices(1), seed=0)
        est.evaluate(loader())
        saver = CheckpointHandler(tmp_path / folder, resume_from_checkpoint=True)
        est.fit(loader(), loader(), epochs=3, event_handlers=[saver, *handlers])
        return est

    with pytest.raises(Crash):
        run("broken", CrashAt(6))
    resumed, whole = run("broken"), run("whole")
    assert_same_weights(resumed, whole)
    assert resumed.history["validation loss"] == whole.history["validation loss"]


def with_own_loss(**options):
    processor = BatchProcessor(inputs=[0, 1], labels=None)
    return build(net=hybridized(OwnLoss()), loss=lambda x: x, batch_processor=processor, **options)


@pytest.mark.parametrize("contexts", [1, 2])
def test_inference_needs_none_of_the_inputs_that_only_training_has(contexts, tmp_path):
    est = with_own_loss(contexts=contexts)
    est.fit((X, Y), epochs=1, batch_size=8)
    expected = probabilities(est.net)
    assert_close(served(est.export(tmp_path / "model")), expected)
    assert_close(est.predict(X, batch_size=8), expected)
    record = next(est.predict_batches(X, batch_size=8))
    assert_close(record.pred, expected[:8])
    assert record.label is record.loss is None


def test_one_array_is_refused_where_the_net_needs_more():
    class Pair(gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.dense = nn.Dense(3)

        def hybrid_forward(self, F, left, right):
            return self.dense(left + right)

    est = build(net=Pair(), batch_processor=BatchProcessor(inputs=[0, 1], labels=2))
    with pytest.raises(ValueError, match="inputs are to be field 1 .* Nor can the net take it"):
        est.predict(X, batch_size=8)


def test_export_keeps_the_inputs_that_inference_has_too(tmp_path):
    class Masked(Scores):
        def hybrid_forward(self, F, x, mask=None):
            return super().hybrid_forward(F, x if mask is None else x * mask)

    est = build(net=hybridized(Masked()), batch_processor=BatchProcessor(inputs=[0, 0]))
    est.fit(loader(), epochs=1)
    graph, values = est.export(tmp_path / "model")
    block = gluon.SymbolBlock.imports(graph, ["data0", "data1"], values)
    assert_close(block(nd.array(X), nd.ones(X.shape)), probabilities(est.net))


def test_a_deferred_net_finds_its_shapes_though_inference_does_not_suit_the_loss():
    class Classes(Scores):
        def hybrid_forward(self, F, x, *targets):
            if len(targets) != is_training():
                raise TypeError("Targets are for training.")
            return F.pick(self.body(x), *targets) if targets else self.body(x)

    processor = BatchProcessor(inputs=[0, 1], labels=None)
    est = build(net=hybridized(Classes()), loss=lambda x: x, batch_processor=processor)
    gradient = est.gradients((nd.array(X), nd.array(Y)))["body.3.bias"]
    assert_close(gradient, np.bincount(Y.astype(int)) / len(Y))


class Boxes(Scores):
    """Its outputs in inference suit neither a classifier's loss nor its metrics."""

    def hybrid_forward(self, F, x):
        return self.body(x) if self.ask() else (self.body(x), x)


class Peak(mx.metric.EvalMetric):
    def update(self, labels, preds):
        for pred in preds:
            self.num_inst += 1  # before it fails
            self.sum_metric += pred.max().asscalar()


@pytest.mark.parametrize("unsuited", ["loss", "metric"])
@pytest.mark.parametrize("devices", [cpus, pytest.param(gpus, marks=ON_GPUS)])
def test_validation_that_suits_only_the_training_outputs_warns_once_and_goes_on(devices, unsuited):
    def run(ask):
        options = {"val_metrics": [mx.metric.Loss(), Peak("peak")]}
        if unsuited == "metric":
            options["val_loss"] = lambda out, y: (out[0] if type(out) is tuple else out).sum(axis=1)
        est = build(net=hybridized(Boxes(ask)), contexts=devices(2), **options)
        return est, est.fit(loader(), loader(), epochs=3)

    reference, expected = run(lambda: True)
    with pytest.warns(UserWarning, match="(?s)outputs for training.*val_loss") as caught:
        est, history = run(is_training)
    assert sum("outputs for training" in str(each.message) for each in caught) == 1
    for key in ("training loss", "validation loss", "validation peak"):
        assert_close(list(history[key]), list(expected[key]))
    scores, inputs = est.predict(loader())
    assert_close(scores, reference.predict(loader()).asnumpy())
    assert_close(inputs, X)


def test_records_whose_loss_suits_only_the_training_outputs_have_those():
    est = build(net=hybridized(Boxes()))
    est.fit(loader(), epochs=1)
    with pytest.warns(UserWarning, match="outputs for training"):
        records = list(est.predict_batches(loader()))
    losses = nd.concat(*(each.loss for each in records), dim=0)
    assert_close(losses, -np.log(probabilities(est.net)[range(len(Y)), Y.astype(int)]))


@pytest.mark.parametrize("has_processor", [True, False])
def test_validation_on_the_fields_of_training_says_what_to_pass(has_processor):
    options = {"val_batch_processor": BatchProcessor()} if has_processor else {}
    est = build(net=hybridized(Boxes()), **options)
    if has_processor:
        est.fit(loader(), epochs=1)
    with pytest.raises(ValueError, match="branch for inference.*val_loss.*val_batch_processor"):
        est.evaluate(loader())


def test_explain_previews_the_branch_of_training():
    processor = BatchProcessor(inputs=[0, 1])
    est = build(net=hybridized(OwnLoss()), loss=gluon.loss.L2Loss(), batch_processor=processor)
    assert "one graph: yes" in est.explain(loader())


def test_a_pickle_of_a_net_does_not_need_the_package():
    net = nn.Dense(3)
    net.initialize()
    net(nd.array(X))  # finding its shape leaves it a graph
    assert b"estimator" not in pickle.dumps(net._cached_graph)


def test_a_graph_that_was_traced_before_the_import_is_examined():
    code = """
        import numpy as np
        np.__dict__.setdefault("bool", bool)
        import mxnet as mx

        class Net(mx.gluon.nn.Dense):
            def hybrid_forward(self, F, x, **own):
                x = super().hybrid_forward(F, x, **own)
                return x if mx.autograd.is_training() else F.softmax(x)

        net, x = Net(3), mx.nd.ones((2, 4))
        net.initialize("zeros")
        net.hybridize()
        with mx.autograd.record():
            net(x)
        import estimator
        est = estimator.Estimator(net, mx.gluon.loss.L2Loss(), context=mx.cpu())
        print(round(float(est.predict(x, batch_size=2).sum().asscalar()), 3))
    """
    if int(np.__version__[0]) > 1:
        pytest.skip("On numpy 2, MXNet cannot be imported first")
    assert output_of(code=code) == "2.0\n"


class WithAuxiliary(Scores):
    """In training it has more outputs than a classifier's loss takes."""

    def hybrid_forward(self, F, x):
        scores = self.body(x)
        return (scores, x) if self.ask() else scores


def first_called_in_inference(ask, contexts, **options):
    est = build(net=hybridized(WithAuxiliary(ask)), contexts=contexts, **options)
    est.net(nd.array(X, est.context[0]))
    return est


@pytest.mark.parametrize("devices", [cpus, pytest.param(gpus, marks=ON_GPUS)])
@pytest.mark.parametrize("class_weight", [None, [1, 2, 3]])
@pytest.mark.parametrize("hybrid_loss", [False, True])
def test_a_loss_that_suits_only_the_inference_outputs_warns_once_and_trains(
    devices, class_weight, hybrid_loss
):
    def run(ask):
        processor = BatchProcessor(class_weight=class_weight)
        est = first_called_in_inference(ask, devices(2), batch_processor=processor)
        est.loss.hybridize(hybrid_loss)
        return est, est.fit(loader(), loader(), epochs=2)

    reference, expected = run(lambda: False)
    with pytest.warns(UserWarning, match="Training uses the net's branch for inference") as caught:
        est, history = run(is_training)
    assert sum("Training uses" in str(each.message) for each in caught) == 1
    assert_same_weights(est, reference)  # and the same running statistics
    assert_close(list(history["validation loss"]), list(expected["validation loss"]))
    assert "trained on its branch for inference" in est.explain(loader())


def test_a_run_on_the_branch_for_inference_resumes_exactly(tmp_path):
    def run(folder, *more):
        est = first_called_in_inference(is_training, 1)
        saves = CheckpointHandler(str(folder), batch_period=1, resume_from_checkpoint=True)
        with pytest.warns(UserWarning, match="Training uses"):
            est.fit(loader(), epochs=2, event_handlers=[saves, *more])
        return est

    with pytest.raises(Crash):
        run(tmp_path / "broken", CrashAt(3))
    assert_same_weights(run(tmp_path / "broken"), run(tmp_path / "whole"))


def test_a_loss_that_suits_neither_branch_raises_the_error_of_training():
    def loss(output, label):
        raise ValueError(f"Got {len(output)}.")

    with pytest.raises(ValueError, match="Got 2"):
        first_called_in_inference(is_training, 1, loss=loss).fit(loader(), epochs=1)
