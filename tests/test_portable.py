"""What must work on every supported MXNet. It uses nothing that differs between them."""

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon import nn

import estimator
from estimator import handlers, metrics

STOCK_METRICS = getattr(mx, "metric", None) or gluon.metric
RNG = np.random.RandomState(0)
X = RNG.randn(62, 16, 2, 2).astype("float32")
Y = X[:, :3].mean(axis=(2, 3)).argmax(axis=1).astype("float32")


def loader(shuffle=False):
    return gluon.data.DataLoader(gluon.data.ArrayDataset(X, Y), 10, shuffle=shuffle)


def build(contexts, **options):
    devices = [mx.cpu(index) for index in range(contexts)]
    net = nn.HybridSequential()
    net.add(nn.Conv2D(16, 1), nn.BatchNorm(), nn.Dropout(0.1), nn.Dense(3))
    net.initialize(mx.init.Xavier(), ctx=devices)
    net.hybridize()
    trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.02})
    loss = gluon.loss.SoftmaxCrossEntropyLoss()
    return estimator.Estimator(net, loss, trainer=trainer, device=devices, seed=0, **options)


@pytest.mark.parametrize("contexts", [1, 3])
def test_it_learns_and_its_metrics_agree_with_its_predictions(contexts):
    chosen = [STOCK_METRICS.Accuracy(), metrics.TopKAccuracy(2), metrics.Recall(average="micro")]
    est = build(contexts, train_metrics=chosen)
    history = est.fit(loader(True), loader(), 8)
    right = (est.predict(loader()).asnumpy().argmax(axis=1) == Y).mean()
    assert history["validation accuracy"][-1] == history["validation recall"][-1] == right > 0.8
    assert type(est.train_metrics[0]) is STOCK_METRICS.Accuracy


def test_the_kernels_read_a_convolutions_output():
    layer = build(1).net[0]
    images = next(iter(loader()))[0]
    expected, loss = layer(images).asnumpy().mean(dtype="float64"), metrics.Loss()
    loss.update(None, layer(images))
    assert loss.get()[1] == pytest.approx(expected)


@pytest.mark.parametrize("contexts", [1, 2])
def test_a_resume_is_exact(tmp_path, contexts):
    def run(folder, crash_at=None):
        est, count = build(contexts), iter(range(99))
        listed = [
            handlers.CheckpointHandler(folder, batch_period=2, resume_from_checkpoint=True),
            handlers.GradientUpdateHandler(accumulate=3, clip_global_norm=1),
            handlers.WeightAveragingHandler(decay=0.5),
            handlers.TerminateOnNaNHandler(),
            handlers.on("batch_begin")(lambda: 1 / 0 if next(count) == crash_at else None),
        ]
        losses = est.fit(loader(True), loader(), 3, listed)["validation loss"]
        return losses, est.predict(loader()).asnumpy().tobytes()

    with pytest.raises(ZeroDivisionError):
        run(tmp_path, crash_at=11)
    assert run(tmp_path) == run(tmp_path / "unbroken")


@pytest.mark.parametrize("suffix", [".params", ".npz"])
def test_weights_go_through_a_file(tmp_path, suffix):
    source, target = build(1), build(1)
    source.fit(loader(), epochs=1)
    estimator.weights.save(source.net, tmp_path / f"w{suffix}")
    estimator.weights.load(target.net, tmp_path / f"w{suffix}")
    np.testing.assert_array_equal(*(x.predict(loader()).asnumpy() for x in (source, target)))


def test_the_cuda_source_is_installed():
    assert "__global__" in metrics._cuda.source()
