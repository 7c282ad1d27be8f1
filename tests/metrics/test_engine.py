"""Metrics beside MXNet's engine: waiting, lifetimes, errors, forks and memory."""

import gc
import json
import threading

import mxnet as mx
import numpy as np
import pytest

from estimator import metrics

from support import gate, loader, output_of


@pytest.fixture
def held_back():
    """Makes arrays that are not ready until `gate` is set."""
    gate.clear()
    yield lambda array: mx.nd.Custom(array, op_type="gated")
    gate.set()
    mx.nd.waitall()


def test_update_does_not_wait_and_reads_its_inputs_as_they_were(route, held_back):
    labels, scores = route.array([0, 1, 2]), held_back(route.array(np.eye(3, dtype="float32")))
    kept, dropped, cleared = metrics.Accuracy(), metrics.Accuracy(), metrics.Accuracy()
    timer = threading.Timer(10, gate.set)
    timer.start()
    for metric in (kept, dropped, cleared) * 10:
        metric.update([labels], [scores])
    cleared.reset()
    labels[:] = 0
    scores *= -1
    del dropped, metric, labels, scores
    gc.collect()
    assert not gate.is_set()
    gate.set()
    timer.cancel()
    assert (kept.get()[1], kept.num_inst, cleared.num_inst) == (1, 30, 0)


def test_the_host_queue_is_bounded(held_back):
    metric, losses, queued = metrics.Loss(), held_back(mx.nd.ones(4)), []
    timer = threading.Timer(0.5, gate.set)
    timer.start()
    for _ in range(200):
        metric.update(None, losses)
        queued.append(not gate.is_set())
    assert sum(queued) <= 48
    assert metric.num_inst == 800


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.reshape((4, 32, -1)), lambda x: x[1:3]])
@pytest.mark.operators
def test_a_convolutions_output(route, view):
    convolution = mx.gluon.nn.Conv2D(32, 3)
    convolution.initialize(ctx=route.contexts[0])
    images = route.array(np.random.randn(4, 16, 7, 7), "float32")
    expected = view(convolution(images)).asnumpy()
    accuracy, loss = metrics.Accuracy(), metrics.Loss()
    output = convolution(images)
    accuracy.update(route.array(expected.argmax(axis=1)), view(output))
    loss.update(None, view(output))
    output[:] = 0
    assert accuracy.get()[1] == 1
    assert loss.get()[1] == pytest.approx(expected.mean(dtype="float64"))


def failing(context):
    return mx.nd.random.normal(0, -1, (2, 3)).as_in_context(context)


def test_an_upstream_error_surfaces_at_the_read(route):
    metric = metrics.Loss()
    metric.update(None, failing(route.contexts[0]))
    with pytest.raises(mx.MXNetError, match="scale"):
        metric.get()
    metric.reset()
    assert route.value(metric, [0], [2.0]) == 2


def test_batches_lost_to_an_error_caught_elsewhere_are_reported(route):
    metric, bad = metrics.Loss(), failing(route.contexts[0])
    metric.update(None, bad)
    with pytest.raises(mx.MXNetError):
        mx.nd.waitall()
    with pytest.raises(RuntimeError, match="batches are missing"):
        metric.get()


def test_loader_workers_fork_with_work_queued(route):
    metric, total = metrics.Loss(), 0
    for _ in range(2):
        metric.update(None, route.array(np.ones(32)))
        for _, labels in loader(np.ones((32, 2)), np.ones(32), num_workers=2):
            metric.update(None, labels)
        total += 64
    assert (metric.get()[1], metric.num_inst) == (1, total)


def test_threads_may_share_a_metric():
    metric, ones = metrics.Loss(), mx.nd.ones(3)

    def work():
        for index in range(2000):
            metric.update(None, ones)
            if index % 50 == 0:
                metric.get()

    threads = [threading.Thread(target=work) for _ in range(3)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert metric.num_inst == 18000


def test_bulk_mode_and_many_updates_that_are_kept_apart(route):
    rng, metric, expected = np.random.RandomState(0), metrics.F1(), mx.metric.F1()
    data = [(rng.randint(2, size=8), rng.rand(8, 2)) for _ in range(3)]
    with mx.engine.bulk(100):
        for index in range(1100):
            for each in (metric, expected):
                route.feed(each, *data[index % 3], parts=1 + 3 * (index % 7 == 0))
    assert (metric.get()[1], metric.num_inst) == (pytest.approx(expected.get()[1]), 1100)


def test_more_updates_than_are_kept_apart():
    metric, scores = metrics.F1(), mx.nd.eye(2)
    right, wrong = mx.nd.array([0, 1]), mx.nd.array([1, 0])
    for index in range(17000):
        metric.update(right if index % 4 else wrong, scores)
    assert (metric.get()[1], metric.num_inst) == (0.75, 17000)


def test_counts_stay_exact_past_float32(route):
    metric, many = metrics.Accuracy(), route.array(np.zeros(2**22 + 1, "uint8"))
    for _ in range(5):
        metric.update(many, many)
    assert metric.sum_metric == metric.num_inst == 5 * (2**22 + 1)


@pytest.mark.parametrize("engine", ["ThreadedEnginePerDevice", "NaiveEngine"])
def test_the_interpreter_exits_with_work_queued(engine):
    code = """
        import estimator, mxnet as mx
        metric, x = estimator.metrics.Accuracy(), mx.nd.ones((600, 600))
        for _ in range(20):
            x = mx.nd.dot(x, x) / 600
            metric.update(x[0], x)
        print("queued")
    """
    assert output_of(code=code, MXNET_ENGINE_TYPE=engine) == "queued\n"


def test_memory_is_flat_over_a_million_updates():
    code = """
        import resource, estimator, mxnet as mx
        group = [estimator.metrics.Accuracy(), estimator.metrics.F1()]
        labels, scores = mx.nd.zeros(8), mx.nd.ones((8, 2))
        for count in (50_000, 500_000):
            for _ in range(count):
                for metric in group:
                    metric.update(labels, scores)
            print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    """
    before, after = map(int, output_of(code=code).split())
    assert after - before < 4096  # kilobytes: four bytes an update


def test_a_steps_metrics_are_one_task(tmp_path):
    code = f"""
        import estimator, mxnet as mx
        from mxnet import gluon
        net = gluon.nn.Dense(4)
        net.initialize()
        group = [mx.metric.Accuracy(), mx.metric.TopKAccuracy(2), mx.metric.PCC(), mx.metric.Loss()]
        trainer = gluon.Trainer(net.collect_params(), "sgd")
        loss = gluon.loss.SoftmaxCrossEntropyLoss()
        est = estimator.Estimator(net, loss, group, trainer=trainer, context=mx.cpu())
        est.logger.handlers.clear()
        data = gluon.data.DataLoader([(mx.nd.ones(2), 1.0)] * 40, 4)
        mx.profiler.set_config(profile_all=True, filename={str(tmp_path / "profile.json")!r})
        mx.profiler.set_state("run")
        est.fit(data, epochs=1)
        mx.nd.waitall()
        mx.profiler.dump()
    """
    output_of(code=code)
    events = json.loads((tmp_path / "profile.json").read_text())["traceEvents"]
    assert sum(x["name"] == "estimator_metric" and x["ph"] == "B" for x in events) == 10


def test_metrics_of_one_kind_keep_their_own_settings_and_warnings(route):
    labels, scores = [0, 1], [[0.5, 0.5], [0.75, 0.25]]
    for _ in range(2):
        plain = route.value(metrics.CrossEntropy(), labels, scores)
        ignoring = route.value(metrics.CrossEntropy(ignore_label=1), labels, scores)
        assert (plain, ignoring) == pytest.approx((np.log(8) / 2, np.log(2)))
        with pytest.warns(UserWarning, match="one score a sample"):
            route.value(metrics.MCC(), labels, [[0.5], [0.5]])
