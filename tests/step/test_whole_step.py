"""The step as one bound graph is taken where it should be, and gives stock's bits."""

import copy
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon import nn

from estimator._mxnet.arrays import arrays_in
from estimator._step.passes import compiled, executor, memory, tracing
from estimator._step.step import step_of

from step_runs import IMAGES, WORDS, Coder, CodingLoss, X, Y, hybridized
from step_runs import chain as any_chain
from support import assert_same_weights, build, call, loader, mlp, ours, output_of, stock

chain = partial(any_chain, hybrid=False)


class Residual(gluon.HybridBlock):
    """Four readers of one value, and a layer that is used twice."""

    def __init__(self):
        super().__init__()
        self.first, self.again, self.last = nn.Dense(6), nn.Dense(6, in_units=6), nn.Dense(3)

    def hybrid_forward(self, F, x):
        x = self.first(x)
        return self.last(x + self.again(F.tanh(self.again(x))) + F.sigmoid(x) * x)


class Pair(gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.dense = nn.Dense(3)

    def hybrid_forward(self, F, a, b):
        return self.dense(F.concat(b, 2 * a))


class Scaled(gluon.loss.Loss):
    def __init__(self, mean=False):
        super().__init__(None, 0)
        self.mean, self.scale = mean, self.params.get("scale", shape=(1, 1), init="ones")
        self.initialize(ctx=[mx.cpu(0), mx.cpu(1)])
        self.hybridize()

    def hybrid_forward(self, F, pred, label, scale):
        values = -F.pick(F.log_softmax(F.broadcast_mul(pred, scale)), label)
        return F.mean(values) if self.mean else values


class Noisy(gluon.HybridBlock):
    def hybrid_forward(self, F, x):
        return x + F.random.normal_like(x)


class LongSum(gluon.HybridBlock):
    def hybrid_forward(self, F, x):
        return sum(F.tanh(x * scale) for scale in range(1, 10))


def convolutions(*more, **options):
    layers = nn.Conv2D(8, 3), nn.BatchNorm(), nn.Activation("relu"), nn.MaxPool2D(), *more
    return chain(*layers, nn.Conv2D(16, 1), nn.GlobalAvgPool2D(), nn.Dense(3), **options)


def shared_layers():
    first = nn.Dense(6, in_units=6)
    return chain(first, nn.Dense(6, in_units=6, params=first.params), nn.Dense(3))


def frozen_first():
    net = mlp(batch_norm=True, hybrid=True)
    net[0].collect_params().setattr("grad_req", "null")
    return net


ACTIVATIONS = [nn.ELU, nn.GELU, nn.SELU, nn.Swish, nn.LayerNorm, nn.Flatten]
BOUND = {
    "hybridized": lambda: {"net": mlp(batch_norm=True, hybrid=True)},
    "not hybridized": lambda: {"net": mlp(batch_norm=True)},
    "static": lambda: {"net": chain(mlp(), hybrid={"static_alloc": True, "static_shape": True})},
    "partly hybridized": lambda: {"net": chain(mlp(hybrid=True), mlp(), kind=nn.Sequential)},
    "dropout": lambda: {"net": chain(mlp(dropout=True), mlp(dropout=True, hybrid=True))},
    "activations": lambda: {"net": chain(nn.Dense(5), *(x() for x in ACTIVATIONS), nn.Dense(3))},
    "residual": lambda: {"net": hybridized(Residual())},
    "dropout and sums": lambda: {
        "net": chain(nn.Dropout(0.1), hybridized(Residual()), nn.Dropout(0.2), nn.Dense(1)),
        "loss": gluon.loss.SigmoidBCELoss(weight=0.02),
    },
    "a long sum": lambda: {"net": chain(mlp(dropout=True), LongSum(), hybrid=True)},
    "dropout and batch norm": lambda: {"net": mlp(dropout=True, batch_norm=True)},
    "frozen": lambda: {"net": frozen_first()},
    "convolutions": lambda: {"net": convolutions(hybrid=True), "x": IMAGES},
    "convolutions, not hybridized": lambda: {"net": convolutions(), "x": IMAGES},
    "dropout and convolutions": lambda: {"net": convolutions(nn.Dropout(0.1)), "x": IMAGES},
    "dropout of channels": lambda: {"net": convolutions(nn.Dropout(0.4, (2, 3))), "x": IMAGES},
    "embedding": lambda: {"net": chain(nn.Embedding(20, 2), nn.Dense(3)), "x": WORDS},
    "a hybridized loss": lambda: {"loss": Scaled()},
    "outputs that the net reads too": lambda: {
        "net": hybridized(Coder()),
        "loss": hybridized(CodingLoss(None, 0)),
        "train_metrics": mx.metric.Loss(),
    },
    "hinge": lambda: {"net": mlp(outputs=1), "loss": gluon.loss.HingeLoss()},
}
PLAIN = {
    "Python": lambda: {"net": Residual()},
    "random": lambda: {"net": chain(mlp(), Noisy(), hybrid=True)},
    "shared": lambda: {"net": shared_layers()},
    "prelu": lambda: {"net": chain(nn.Dense(5), nn.PReLU(), nn.Dense(3), hybrid=True)},
}


@pytest.fixture
def runs(monkeypatch):
    """The number of fields in each batch that a bound graph has taken, and whether it trained."""
    noted, make = [], executor.ExecutorCalls

    class Noting:
        def __init__(self, *given):
            self.graph, self.trains = make(*given), bool(given[-1])

        def run(self, fields):
            noted.append((len(fields), self.trains))
            return self.graph.run(fields)

    monkeypatch.setattr(executor, "ExecutorCalls", Noting)
    return noted


def trained(package, make, handlers=(), epochs=4, **options):
    made = make()
    data = loader(made.pop("x", X), Y, shuffle=True)  # with a short last batch
    est = build(package, **made, **options, settings={"momentum": 0.9})
    est.fit(data, data, epochs=epochs, event_handlers=list(handlers))
    return est


def keeping(package, kept):
    return call(
        "batch_end",
        lambda est, **given: kept.extend(arrays_in([given["pred"], given["loss"]])),
        package,
    )


@pytest.mark.filterwarnings("ignore:All children of this Sequential")
@pytest.mark.parametrize("contexts", [1, 2])
@pytest.mark.parametrize("name", [*BOUND, *PLAIN])
def test_weights_and_kept_outputs_are_stocks(name, contexts, runs, capfd):
    outcomes = []
    for package in (stock, ours):
        kept = []
        est = trained(
            package, {**BOUND, **PLAIN}[name], [keeping(package, kept)], contexts=contexts
        )
        arrays = [(x.context, x.shape, x.asnumpy().tobytes()) for x in kept]
        outcomes.append((est, arrays, mx.nd.random.shuffle(mx.nd.arange(9)).asnumpy().tolist()))
    assert_same_weights(outcomes[0][0], outcomes[1][0])
    assert outcomes[0][1:] == outcomes[1][1:]
    values = [[metric.get()[1] for metric in est.val_metrics] for est, *_ in outcomes]
    np.testing.assert_allclose(*values, rtol=1e-5)
    assert runs.count((2, True)) >= 15 * contexts if name in BOUND else (2, True) not in runs
    assert name not in BOUND or runs.count((2, False)) >= 15 * contexts
    assert capfd.readouterr().err == ""  # MXNet logs when it binds with oneDNN's fused operators


@pytest.mark.parametrize("static", [False, True], ids=["bound", "static graph"])
@pytest.mark.parametrize("delay", [0, 200], ids=["at once", "late"])
def test_running_statistics_are_read_as_of_their_own_batch(delay, static, runs):
    def note(est, **_):
        zero = mx.nd.zeros(1)
        for _ in range(delay):  # so that the next step is ready to run before the reading is
            zero = zero * 2
        kept[-1].append(mx.nd.broadcast_add(est.net[1].running_mean.data(), zero))

    def make():
        flags = dict.fromkeys(("static_alloc", "static_shape"), static and package is ours)
        return {"net": chain(nn.Dense(5), nn.BatchNorm(), nn.Dense(3), hybrid=flags)}

    kept = []
    for package in (stock, ours):
        kept.append([])
        options = {"fast_paths": not static} if package is ours else {}
        trained(package, make, [call("batch_end", note, package)], epochs=10, **options)
    assert ((2, True) in runs) != static
    np.testing.assert_array_equal(*([x.asnumpy() for x in each] for each in kept))


def on_both_paths(run):
    results = [run(fast) for fast in (True, False)]
    assert_same_weights(*results)
    return results


def test_a_net_with_several_inputs(runs):
    def run(fast):
        processor = ours.BatchProcessor(inputs=[0, 1], labels=2)
        est = build(net=hybridized(Pair()), batch_processor=processor, fast_paths=fast)
        est.fit(loader(X, X[:, :2], Y), epochs=3)
        return est

    on_both_paths(run)
    assert runs.count((3, True)) > 10


@pytest.mark.parametrize("mean", [False, True])
def test_uneven_shards_and_an_idle_context(mean, runs):
    def run(fast):
        est = build(loss=Scaled(mean), contexts=2, fast_paths=fast)
        batches = [range(8), range(8), range(5), range(5), range(7), range(1)] * 3
        est.fit(loader(X, Y, batch_size=None, batch_sampler=batches), epochs=1)
        return est

    on_both_paths(run)
    assert runs


@pytest.mark.filterwarnings("ignore:Cannot decide type")
def test_an_imported_net(tmp_path, runs):
    files = trained(ours, BOUND["hybridized"], fast_paths=False).export(tmp_path / "net")

    def run(fast):
        net = gluon.SymbolBlock.imports(files[0], "data", files[1])
        trainer = gluon.Trainer(net.collect_params(), "sgd")
        est = ours.Estimator(net, gluon.loss.SoftmaxCELoss(), trainer=trainer, fast_paths=fast)
        est.fit(loader(), epochs=2)
        return est

    on_both_paths(run)
    assert runs


def test_predictions_are_the_plain_paths_on_several_threads_at_once(runs):
    est = trained(ours, BOUND["convolutions"], fast_paths=False)
    sets = [loader(IMAGES * scale, batch_size=2) for scale in (1, 2, 3)]
    expected = [est.predict(data).asnumpy().tobytes() for data in sets]
    est.fast_paths, actual = True, {}
    est.predict(sets[0])

    def predict(index):
        actual[index] = {est.predict(sets[index]).asnumpy().tobytes() for _ in range(10)}

    threads = [threading.Thread(target=predict, args=(index,)) for index in range(3)]
    for method in ("start", "join"):
        for thread in threads:
            getattr(thread, method)()
    assert [actual[index] for index in range(3)] == [{each} for each in expected]
    assert runs.count((1, False)) > 500


def test_threads_that_come_and_go_share_the_graphs(runs):
    est = trained(ours, BOUND["convolutions"], fast_paths=False)
    est.fast_paths, data = True, loader(IMAGES[:8], batch_size=2)
    est.predict(data)
    runs.clear()
    for _ in range(50):
        with ThreadPoolExecutor(3) as pool:
            assert len({x.asnumpy().tobytes() for x in pool.map(est.predict, [data] * 3)}) == 1
    assert len(runs) == 50 * 3 * 4  # and none was bound or tried again


CHANGES = {
    "a layer's setting": lambda est: setattr(est.net[0].act, "_act_type", "relu"),
    "a new layer": lambda est: est.net.add(nn.Activation("softsign")),
    "a hook": lambda est: est.net[0].act.register_forward_hook(lambda *_: np.random.rand()),
    "a replaced method": lambda est: setattr(est.net[1], "forward", lambda x: x),
    "the loss": lambda est: setattr(est, "loss", gluon.loss.SoftmaxCELoss(weight=0.5)),
    "the loss's weight": lambda est: setattr(est.loss, "_weight", 0.5),
    "hybridize": lambda est: est.net.hybridize(),
    "freezing": lambda est: setattr(est.net[0].bias, "grad_req", "null"),
    "set_data": lambda est: est.net[0].bias.set_data(mx.nd.ones(8)),
    "a cast": lambda est: est.net.cast("float32"),
}


@pytest.mark.parametrize("event", ["batch_end", "epoch_end"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_during_the_run_takes_effect(name, event):
    def run(fast):
        def change(est, **_):
            if est.trainer.optimizer.num_update > 6:
                CHANGES[name](est)

        def make():
            return {"net": mlp(dropout=True)}

        return trained(ours, make, [call(event, change)], fast_paths=fast)

    on_both_paths(run)


@pytest.mark.parametrize("setting", [{"use_global_stats": True}, {"momentum": 0.5}], ids=str)
def test_a_change_to_batch_norms_arguments_takes_effect(setting):
    def make():
        return {"net": chain(nn.Dense(5), nn.BatchNorm(), nn.Dense(3))}

    change = call("epoch_end", lambda est: est.net[1]._kwargs.update(setting))
    on_both_paths(lambda fast: trained(ours, make, [change], fast_paths=fast))


def test_a_field_that_is_a_convolutions_weight(runs):
    class Matching(gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.dense = nn.Dense(3)

        def hybrid_forward(self, F, image, template):
            options = {"no_bias": True, "num_filter": 16, "kernel": (5, 5)}
            return self.dense(F.Convolution(image, template, **options))

    rng, processor = np.random.RandomState(0), ours.BatchProcessor(inputs=[0, 1], labels=None)
    fields = [rng.randn(128, 16, size, size).astype("float32") for size in (8, 5)]
    est = build(net=hybridized(Matching()), batch_processor=processor)
    data = loader(*fields, batch_size=16)
    actual, est.fast_paths = est.predict(data).asnumpy(), False
    assert len(runs) > 4
    np.testing.assert_array_equal(actual, est.predict(data).asnumpy())


def test_a_method_replaced_on_a_class_takes_effect(monkeypatch):
    def run(fast):
        def change(est):
            monkeypatch.setattr(nn.Activation, "hybrid_forward", lambda self, F, x: F.sin(x))

        monkeypatch.undo()
        return trained(ours, dict, [call("epoch_end", change)], fast_paths=fast)

    on_both_paths(run)


def test_a_net_that_changes_at_every_step_is_seldom_traced(monkeypatch):
    traces = []
    monkeypatch.setattr(compiled, "trace", lambda *given: traces.append(1) or tracing.trace(*given))
    change = call("batch_end", lambda est, **_: setattr(est.net, "note", object()))
    build().fit(loader(), batches=400, event_handlers=change)
    assert 2 < len(traces) < 15


def test_an_input_that_wants_its_gradient_gets_it():
    est, x = build(), mx.nd.array(X)
    for _ in range(4):
        est.train_step([x, mx.nd.array(Y)])
    x.attach_grad()
    est.train_step([x, mx.nd.array(Y)])
    assert x.grad.asnumpy().any()


@pytest.mark.parametrize("name", ["hybridized", "dropout and batch norm"])
def test_a_graph_that_gives_other_bits_is_dropped_and_leaves_no_trace(name, monkeypatch):
    def off_by_a_little(*given):
        traced = tracing.trace(*given)
        output, values = traced.symbol
        return traced._replace(symbol=mx.sym.Group([output, mx.sym.make_loss(values * 1.000001)]))

    monkeypatch.setattr(compiled, "trace", off_by_a_little)
    with pytest.warns(RuntimeWarning, match="other values") as warned:
        est, _ = on_both_paths(lambda fast: trained(ours, BOUND[name], fast_paths=fast))
    assert [each.category for each in warned].count(RuntimeWarning) == 1
    assert "other values than the eager pass" in est.explain(loader())


def test_graphs_hold_a_bounded_amount_of_memory(monkeypatch, runs):
    monkeypatch.setattr(memory, "MOST_CPU_BYTES", 20_000)
    est = build()
    batches = [range(size) for size in range(1, 33) for _ in range(2)]
    est.fit(loader(batch_size=None, batch_sampler=batches), epochs=1)
    assert 6 < len(runs) < 32  # each graph's trial, and its one step


def test_the_gradients_of_a_tied_weight_count_as_memory(monkeypatch, runs):
    class Twice(gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.words = gluon.nn.Embedding(10_000, 3)

        def hybrid_forward(self, F, x):
            return (self.words(x.abs()) * self.words(x.square())).mean(axis=1)

    monkeypatch.setattr(memory, "MOST_CPU_BYTES", 200_000)  # the weight has 120,000
    est = build(net=Twice())
    est.net.hybridize()
    est.fit(loader(), epochs=1)
    assert not runs
    assert "The graph would hold" in est.explain(loader())


def test_a_step_that_was_wrapped_before_the_import_is_called():
    code = """
        import functools, numpy as np
        if "1.24" <= np.__version__ < "2":
            np.bool = bool
        from mxnet import gluon
        calls, step = [], gluon.Trainer.step
        gluon.Trainer.step = functools.wraps(step)(lambda *given: calls.append(step(*given)))
        from support import build, loader
        build().fit(loader(), epochs=2)
        print(len(calls))
    """
    if np.__version__ >= "2":
        pytest.skip("MXNet cannot be imported first")
    assert output_of(code=code) == "8\n"


def test_an_estimator_with_graphs_can_be_copied_and_freed():
    est = trained(ours, dict)
    kept = step_of(est)
    assert kept.updates
    assert copy.deepcopy(kept).updates == pickle.loads(pickle.dumps(kept)).updates == []
    net = weakref.ref(est.net)
    del est, kept
    gc.collect()
    assert net() is None


def test_a_batch_that_does_not_fit_raises_as_on_the_plain_path():
    est = trained(ours, dict)
    for _ in range(3):
        with pytest.raises(mx.MXNetError, match="Shape inconsistent"):
            est.train_step([mx.nd.ones((8, 7)), mx.nd.ones(8)])


@pytest.mark.parametrize(("value", "compiles"), [("0", True), ("", True), ("1", False)])
def test_mirroring_rules_out_the_compiled_pass_only_if_it_is_on(value, compiles, monkeypatch):
    monkeypatch.setenv("MXNET_BACKWARD_DO_MIRROR", value)

    def run(fast_paths):
        est = build(net=mlp(hybrid=True), fast_paths=fast_paths)
        est.fit(loader(), epochs=2)
        return est

    fast = run(True)
    assert (step_of(fast).passes.record.compiled > 0) == compiles
    assert_same_weights(fast, run(False))
