"""An exported model gives the net's outputs in ONNX Runtime, for any batch size."""

import mxnet as mx
import numpy as np
import onnx
import onnxruntime
import pytest
from mxnet import gluon
from mxnet.gluon import nn

from onnx_exports import RNG, chain, floats
from support import build, gpus, loader, mlp


def convolutions():
    layers = nn.Conv2D(4, 3), nn.BatchNorm(), nn.Activation("relu"), nn.MaxPool2D()
    return chain(*layers, nn.Dropout(0.5), nn.Dense(3))


def recurrent(kind=gluon.rnn.LSTM, **options):
    return chain(nn.Embedding(9, 5), kind(5, layout="NTC", **options), nn.Dense(3))


WORDS = RNG.randint(9, size=(16, 7)).astype("float32")
NETS = {
    "MLP": (mlp, floats(16, 6)),
    "convolutions": (convolutions, floats(16, 2, 8, 8)),
    "LSTM": (recurrent, WORDS),
    "two-way LSTM": (lambda: recurrent(bidirectional=True), WORDS),
    "two layers of LSTM": (lambda: recurrent(num_layers=2), WORDS),
    "GRU": (lambda: recurrent(gluon.rnn.GRU), WORDS),
}


def run(path, *inputs):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run(None, {each.name: x for each, x in zip(session.get_inputs(), inputs)})


def around(function):
    return build(net=chain(nn.Dense(4), nn.HybridLambda(function)))


@pytest.mark.parametrize("hybrid", [False, True])
@pytest.mark.parametrize("name", NETS)
def test_a_trained_net_runs_on_batches_of_any_size(name, hybrid, tmp_path):
    make, x = NETS[name]
    net = make()
    net.hybridize(hybrid)
    est = build(net=net)
    est.fit(loader(x, RNG.randint(3, size=16).astype("float32")), epochs=2)
    path = est.export_onnx(tmp_path / "new" / "model.onnx", example=x[:2])
    assert path == str(tmp_path / "new" / "model.onnx")
    onnx.checker.check_model(path)
    for size in (1, 5, 16):
        expected = net(mx.nd.array(x[:size])).asnumpy()
        np.testing.assert_allclose(*run(path, x[:size]), expected, atol=1e-5)


def test_inputs_and_outputs_keep_the_nets_order(tmp_path):
    class Crossed(gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.dense = nn.Dense(3)

        def hybrid_forward(self, F, first, second):
            inner = self.dense(second)
            return F.tanh(inner) + first, inner

    est, inputs = build(net=Crossed(), contexts=2), [floats(5, 3), floats(5, 6)]
    path = est.export_onnx(tmp_path / "model.onnx", example=[x[:2] for x in inputs])
    for actual, expected in zip(run(path, *inputs), est.net(*map(mx.nd.array, inputs))):
        np.testing.assert_allclose(actual, expected.asnumpy(), atol=1e-5)


def test_time_major_input(tmp_path):
    est, x = build(net=chain(gluon.rnn.LSTM(5), nn.Dense(3, flatten=False))), floats(7, 6, 4)
    path = est.export_onnx(tmp_path / "model.onnx", example=x[:, :2], batch_axis=1)
    np.testing.assert_allclose(*run(path, x), est.net(mx.nd.array(x)).asnumpy(), atol=1e-5)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda F, x: F.gammaln(x), "operator gammaln"),
        (lambda F, x: F.topk(x, ret_typ="mask"), "whose operator is topk"),
        (lambda F, x: x.reshape((2, 2, 2)), "batch of 3"),
    ],
)
def test_what_cannot_be_exported_is_named_and_leaves_the_old_file(function, words, tmp_path):
    (tmp_path / "model.onnx").write_text("old")
    with pytest.raises(ValueError, match=words):
        around(function).export_onnx(tmp_path / "model.onnx", example=floats(2, 6))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_wrong_translation_is_refused(tmp_path, monkeypatch):
    converters = mx.onnx.mx2onnx._export_onnx.MXNetGraph.registry_[12]
    monkeypatch.setitem(converters, "tanh", converters["sigmoid"])
    with pytest.raises(ValueError, match="translated the net wrongly"):
        around(lambda F, x: F.tanh(x)).export_onnx(tmp_path / "model.onnx", example=floats(2, 6))


@pytest.mark.parametrize("example", [None, [], "text", [floats(2, 6)] * 2])
def test_a_wrong_example_is_refused(example, tmp_path):
    est = build(net=mlp(hybrid=True))
    est.fit(loader(), batches=1)
    with pytest.raises(ValueError, match="example"):
        est.export_onnx(tmp_path / "model.onnx", example=example)


def test_export_keeps_its_files_and_points_to_the_other_method(tmp_path):
    with pytest.warns(UserWarning, match="export_onnx"):
        names = build().export(tmp_path / "x.onnx", example=floats(2, 6))
    assert names == (f"{tmp_path}/x.onnx-symbol.json", f"{tmp_path}/x.onnx-0000.params")


@pytest.mark.mock
def test_weights_on_gpus_are_exported(tmp_path):
    est, weight = build(net=nn.Dense(3, use_bias=False, in_units=6), contexts=gpus(2)), floats(3, 6)
    for array in est.net.weight.list_data():
        mx.nd.array(weight).copyto(array)
    x = floats(4, 6)
    path = est.export_onnx(tmp_path / "model.onnx", example=x[:1])
    np.testing.assert_allclose(*run(path, x), x @ weight.T, atol=1e-5)


@pytest.mark.parametrize(
    "layer", [nn.LayerNorm, lambda: nn.HybridLambda(lambda F, x: x.mean(axis=1) + x.max(axis=1))]
)
def test_reductions_over_an_axis(layer, tmp_path):
    est, x = build(net=chain(nn.Dense(4, flatten=False), layer(), nn.Dense(3))), floats(5, 7, 6)
    path = est.export_onnx(tmp_path / "model.onnx", example=x[:2])
    onnx.checker.check_model(path)
    np.testing.assert_allclose(*run(path, x), est.net(mx.nd.array(x)).asnumpy(), atol=1e-5)


@pytest.mark.parametrize("example", [WORDS.astype("int64"), WORDS.astype("int32"), WORDS * 0])
def test_the_model_takes_the_type_of_its_example(example, tmp_path):
    est, x = build(net=recurrent()), WORDS.astype(example.dtype)
    path = est.export_onnx(tmp_path / "model.onnx", example=example)
    np.testing.assert_allclose(*run(path, x), est.net(mx.nd.array(x)).asnumpy(), atol=1e-5)


def test_a_dummy_of_zeros_hides_no_wrong_translation(tmp_path, monkeypatch):
    converters = mx.onnx.mx2onnx._export_onnx.MXNetGraph.registry_[12]
    monkeypatch.setitem(converters, "tanh", converters["relu"])
    with pytest.raises(ValueError, match="translated the net wrongly"):
        around(lambda F, x: F.tanh(x)).export_onnx(tmp_path / "x.onnx", example=np.zeros((2, 6)))


@pytest.mark.parametrize("example", [floats(6), (floats(2, 6), floats(2))])
def test_an_example_that_the_net_cannot_run_on(example, tmp_path):
    est = build(net=nn.Dense(3, in_units=6))
    with pytest.raises(ValueError, match="cannot run on the example"):
        est.export_onnx(tmp_path / "model.onnx", example=example)


@pytest.mark.mock
@pytest.mark.operators
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_net_on_gpus_is_exported_with_free_axes(dtype, tmp_path):
    net = chain(nn.Conv2D(4, 3), nn.BatchNorm(), nn.GlobalAvgPool2D(), nn.Dense(3))
    net.cast(dtype)
    est = build(net=net, contexts=gpus(2), settings={"multi_precision": True})
    x = floats(8, 2, 9, 12).astype(dtype)
    est.fit((x, x[:, 0, 0, 0] > 0), epochs=1, batch_size=4)
    example = mx.nd.array(x[:2, :, :5, :5], mx.gpu(1), dtype)
    path = est.export_onnx(tmp_path / "model.onnx", example=example, dynamic_axes={"data": [2, 3]})
    est.export(tmp_path / "model", example=example)
    saved = mx.nd.load(f"{tmp_path}/model-0000.params")  # with the mean of the devices' statistics
    for name, parameter in net.collect_params().items():
        parameter.set_data(saved.get(f"arg:{name}", saved.get(f"aux:{name}")))
    expected = net(mx.nd.array(x, mx.gpu(0), dtype)).asnumpy()
    np.testing.assert_allclose(*run(path, x), expected, atol=1e-2 if dtype == "float16" else 1e-5)


@pytest.mark.mock
@pytest.mark.operators
def test_amps_rounding_is_not_taken_for_a_difference_between_a_net_and_its_graph(amp, tmp_path):
    net = chain(nn.Dense(64, "relu"), nn.Dense(9), lambda F, x: F.softmax(x * 30))
    x = np.random.RandomState(0).randn(16, 32).astype("float32")
    path = build(net=net, contexts=gpus(1)).export_onnx(tmp_path / "model.onnx", example=x)
    under_amp = net(mx.nd.array(x, mx.gpu(0))).asnumpy()
    assert 1e-3 < np.abs(run(path, x)[0] - under_amp).max() < 0.1
