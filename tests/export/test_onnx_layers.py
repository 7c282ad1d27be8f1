"""Gluon's layers, and the kinds of graph that other people's models have, export to ONNX."""

import json
import subprocess
import sys

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon import nn, rnn

from onnx_exports import Using, assert_serves_the_net, chain, exported, floats, served
from support import build

onnx = pytest.importorskip("onnx")

RECURRENT = {
    "RNN": rnn.RNN,
    "tanh RNN": lambda *sizes, **options: rnn.RNN(*sizes, activation="tanh", **options),
    "GRU": rnn.GRU,
    "LSTM": rnn.LSTM,
    "projected LSTM": lambda *sizes, **options: rnn.LSTM(*sizes, projection_size=2, **options),
}


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("kind", RECURRENT)
def test_a_recurrent_layer_takes_any_length(kind, depth, bidirectional, tmp_path):
    net = RECURRENT[kind](5, depth, layout="NTC", bidirectional=bidirectional, dropout=0.3)
    net = chain(net, nn.Dense(2, flatten=False))
    session = exported(net, tmp_path, floats(2, 7, 4), dynamic_axes={"data": [1]})
    for shape in ((5, 11, 4), (1, 1, 4)):
        assert_serves_the_net(session, net, floats(*shape))


@pytest.mark.parametrize(("layout", "batch"), [("TNC", 3), ("NTC", 3), ("NTC", 4)])
@pytest.mark.parametrize("kind", RECURRENT)
def test_a_recurrent_layer_takes_and_gives_its_states(kind, layout, batch, tmp_path):
    layer = RECURRENT[kind](5, 2, layout=layout, bidirectional=True)
    net = Using(layer, lambda F, layer, x, *states: layer(x, list(states)))

    def inputs(count):
        x = floats(count, 7, 6) if layout == "NTC" else floats(7, count, 6)
        return [x, *(floats(*each["shape"]) for each in layer.state_info(count))]

    session = exported(net, tmp_path, *inputs(batch), batch_axis=layout.index("N"))
    assert_serves_the_net(session, net, *inputs(9))


def stacked(*cells):
    stack = rnn.HybridSequentialRNNCell()
    for cell in cells:
        stack.add(cell)
    return stack


@pytest.mark.parametrize(
    "make",
    [
        lambda: rnn.LSTMCell(3),
        lambda: stacked(rnn.GRUCell(4), rnn.DropoutCell(0.5), rnn.ResidualCell(rnn.RNNCell(4))),
        lambda: rnn.BidirectionalCell(rnn.LSTMCell(3), rnn.GRUCell(2)),
        lambda: gluon.contrib.rnn.LSTMPCell(5, 2),
    ],
)
def test_a_cell_that_is_unrolled_over_sequences_of_several_lengths(make, tmp_path):
    def unrolled(F, cell, x, lengths):
        return cell.unroll(6, x, valid_length=lengths, merge_outputs=True)

    net = Using(make(), unrolled)
    session = exported(net, tmp_path, floats(2, 6, 4), np.float32([6, 3]))
    assert_serves_the_net(session, net, floats(3, 6, 4), np.float32([1, 6, 4]))


def test_lengths_beside_time_major_sequences(tmp_path):
    net = Using(rnn.GRU(3), lambda F, layer, x, lengths: F.SequenceLast(layer(x), lengths, True))
    options = {"batch_axis": 1, "dynamic_axes": {"data0": [0]}}
    session = exported(net, tmp_path, floats(6, 2, 4), np.float32([6, 3]), **options)
    assert_serves_the_net(session, net, floats(9, 3, 4), np.float32([1, 9, 4]))


@pytest.mark.parametrize("hybrid", [False, True])
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: chain(nn.Conv1D(4, 3), nn.MaxPool1D(ceil_mode=True), nn.AvgPool1D()), (3, 13)),
        (lambda: chain(nn.Conv1DTranspose(4, 3, 2), nn.GlobalMaxPool1D()), (3, 5)),
        (lambda: chain(nn.Conv3D(4, 2), nn.AvgPool3D(ceil_mode=True)), (3, 4, 5, 6)),
        (lambda: chain(nn.PReLU(in_channels=4), nn.ELU(), nn.SELU(), nn.Swish()), (4, 4, 4)),
        (lambda: chain(nn.GroupNorm(2), nn.InstanceNorm(), nn.LayerNorm(1)), (4, 3, 5)),
        (lambda: chain(gluon.contrib.nn.SyncBatchNorm(num_devices=1)), (4, 3, 5)),
        (lambda: chain(nn.BatchNorm(-1, scale=False), nn.InstanceNorm(-1)), (4, 3, 5)),
        (lambda: chain(nn.ReflectionPad2D(1), gluon.contrib.nn.PixelShuffle2D((2, 3))), (6, 3, 5)),
        (lambda: gluon.contrib.nn.PixelShuffle1D(2), (6, 5)),
        (lambda: gluon.contrib.nn.PixelShuffle3D(2), (8, 2, 3, 2)),
    ],
)
def test_gluons_other_layers(make, shape, hybrid, tmp_path):
    net = make()
    net.hybridize(hybrid)
    assert_serves_the_net(exported(net, tmp_path, floats(2, *shape)), net, floats(5, *shape))


def test_lengths_that_only_a_gpu_follows_are_refused(tmp_path):
    layer = rnn.LSTM(3, layout="NTC", input_size=4, use_sequence_length=True)
    net = Using(layer, lambda F, layer, x, lengths: layer(x, sequence_length=lengths))
    with pytest.raises(ValueError, match="whose operator is RNN.*use_sequence_length"):
        exported(net, tmp_path, floats(2, 5, 4), np.int32([5, 5]))


def test_a_channels_last_convolution_gives_the_outputs_of_its_channels_first_twin(tmp_path):
    net, x = nn.Conv2D(4, (2, 3), (2, 1), layout="NHWC", in_channels=3), floats(5, 7, 6, 3)
    with pytest.warns(UserWarning, match="not compared"):
        path = build(net=net).export_onnx(tmp_path / "model.onnx", example=x[:2])
    twin = nn.Conv2D(4, (2, 3), (2, 1), in_channels=3)
    twin.initialize()
    twin.weight.set_data(net.weight.data().transpose((0, 3, 1, 2)))
    expected = twin(mx.nd.array(x.transpose(0, 3, 1, 2))).transpose((0, 2, 3, 1)).asnumpy()
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    np.testing.assert_allclose(*served(session, x), expected, atol=1e-5)


@mx.util.use_np
def test_gluons_layers_in_numpy_mode(tmp_path):
    net, x = chain(nn.Conv2D(2, 3), nn.GlobalAvgPool2D(), nn.Dense(2)), floats(5, 3, 9, 7)
    options = {"example": floats(2, 3, 4, 4), "dynamic_axes": {"data": [2, 3]}}
    path = build(net=net).export_onnx(tmp_path / "model.onnx", **options)
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    np.testing.assert_allclose(*served(session, x), net(mx.np.array(x)).asnumpy(), atol=1e-5)


def test_a_recurrent_layer_over_every_word_of_every_sentence(tmp_path):
    net = chain(lambda F, x: x.reshape((-3, 0, 0)), rnn.LSTM(3, layout="NTC"))
    session = exported(net, tmp_path, floats(2, 3, 5, 4), dynamic_axes={"data": [1, 2]})
    assert_serves_the_net(session, net, floats(5, 7, 2, 4))


def test_each_recurrent_layer_starts_from_zeros_for_its_own_input(tmp_path):
    net = Using(rnn.GRU(3), lambda F, encoder, first, second: (encoder(first), encoder(second)))
    session = exported(net, tmp_path, floats(6, 2, 4), floats(6, 2, 4), batch_axis=1)
    assert_serves_the_net(session, net, floats(6, 3, 4), floats(6, 11, 4))


def test_regions_that_lie_in_the_last_image_of_the_example(tmp_path):
    net = Using(nn.Conv2D(2, 1), lambda F, layer, x, rois: F.ROIPooling(layer(x), rois, (2, 2), 1))
    rois = np.float32([[1, 0, 0, 3, 3], [1, 1, 2, 5, 5], [0, 2, 1, 4, 5]])
    session = exported(net, tmp_path, floats(2, 3, 6, 6), rois[:2])
    assert_serves_the_net(session, net, floats(2, 3, 6, 6), rois)


def test_a_further_input_may_have_a_count_of_its_own(tmp_path):
    def scores(F, encoder, queries, items):
        return F.dot(F.flatten(encoder(queries)), F.flatten(encoder(items)), transpose_b=True)

    net = Using(rnn.GRU(3, layout="NTC"), scores)
    session = exported(net, tmp_path, floats(2, 6, 4), floats(5, 6, 4))
    assert_serves_the_net(session, net, floats(3, 6, 4), floats(11, 6, 4))


def test_empty_inputs_and_outputs_of_none_are_left_out_as_gluonts_needs(tmp_path):
    net = Using(nn.Dense(3), lambda F, layer, x, unused: (layer(x), None))
    session, x = exported(net, tmp_path, floats(2, 4), floats(2, 0)), floats(5, 4)
    (actual,) = session.run(None, {"data0": x})
    np.testing.assert_allclose(actual, net.layer(mx.nd.array(x)).asnumpy(), atol=1e-5)


@pytest.mark.parametrize("batch", [1, 2])
def test_a_squeeze_that_drops_the_axis_of_a_single_sample(batch, tmp_path):
    net = chain(nn.GlobalAvgPool2D(), "squeeze", nn.Dense(3, flatten=False), "softmax")
    net.add(nn.HybridLambda(lambda F, x: F.max(x, axis=-1)))
    session = exported(net, tmp_path, floats(batch, 4, 3, 3))
    for count in (1, 5):
        assert_serves_the_net(session, net, floats(count, 4, 3, 3))


def test_nodes_with_the_same_name_or_one_that_looks_like_anothers_output(tmp_path):
    def function(F, layer, x):
        first, second = F.split(layer(layer(x)), 2, name="part")
        return [F.tanh(first, name="part0"), F.exp(second, name="part0"), F.abs(x, name="data"), x]

    net = Using(nn.Dense(4), function)
    session = exported(net, tmp_path, floats(2, 4))
    assert_serves_the_net(session, net, floats(5, 4))
    assert len({x.name for x in (*session.get_inputs(), *session.get_outputs())}) == 5


def test_the_outputs_have_the_names_that_mxnets_exporter_gives(tmp_path):
    def function(F, layer, x):
        return [layer(x), *F.split(x, 2, name="half"), F.softmax(x, name="probabilities")]

    net = Using(nn.Dense(4, prefix="top_"), function, prefix="")
    session = exported(net, tmp_path, floats(2, 4))
    assert [x.name for x in session.get_outputs()] == ["top_fwd", "half0", "half1", "probabilities"]


def classifier():
    scores = mx.sym.FullyConnected(mx.sym.var("image"), num_hidden=3, name="top")
    return mx.sym.SoftmaxOutput(scores, mx.sym.var("label").reshape((-1,)), name="prob")


@pytest.mark.filterwarnings("ignore:Cannot decide type")
@pytest.mark.parametrize("inputs", [["image"], ["image", "label"]])
def test_a_symbols_input_keeps_its_name_and_its_label_is_not_needed(inputs, tmp_path):
    net, weight = gluon.SymbolBlock(classifier(), [*map(mx.sym.var, inputs)]), floats(3, 4)
    est = build(net=net)
    with pytest.raises(ValueError, match="lacks weights"):
        est.export_onnx(tmp_path / "model.onnx", example=floats(2, 4))
    net.params["top_weight"]._load_init(mx.nd.array(weight), mx.cpu())
    net.params["top_bias"]._load_init(mx.nd.zeros(3), mx.cpu())
    path = est.export_onnx(tmp_path / "model.onnx", example=floats(2, 4))
    x = floats(5, 4)
    (actual,) = pytest.importorskip("onnxruntime").InferenceSession(path).run(None, {"image": x})
    scores = np.exp(x @ weight.T)
    np.testing.assert_allclose(actual, scores / scores.sum(axis=1, keepdims=True), atol=1e-6)


@pytest.mark.filterwarnings("ignore:Cannot decide type")
@pytest.mark.parametrize("spelling", ["1", "true", "True"])
def test_settings_as_old_files_spell_them(spelling, tmp_path):
    data = mx.sym.var("data")
    pooled = mx.sym.Pooling(data, kernel=(1, 1), global_pool=True, pad=(0, 0))
    text = mx.sym.split(pooled, 4, squeeze_axis=True).tojson()
    text = text.replace('"True"', json.dumps(spelling)).replace("(1, 1)", "(1L, 1L)")
    net = gluon.SymbolBlock(mx.sym.load_json(text), data)
    session, x = exported(net, tmp_path, floats(2, 4, 3, 3)), floats(5, 4, 3, 3)
    np.testing.assert_array_equal(served(session, x)[3], x[:, 3].max(axis=(1, 2)).reshape(5, 1, 1))


def test_a_float16_net_is_compared_in_float32_where_the_cpu_cannot_run_it(tmp_path):
    def make():
        layers = nn.Conv2D(4, 3), nn.BatchNorm(), lambda F, x: F.clip(x * 3 + 0.5, 0, 1.5)
        return chain(*layers, nn.GELU(), nn.Dense(8), nn.LayerNorm(), nn.Dense(3))

    net, x = make(), floats(5, 2, 6, 6)
    exported(net, tmp_path, x[:2])
    expected = net(mx.nd.array(x)).asnumpy()
    net.cast("float16")
    half = mx.nd.array(x[:2], dtype="float16")
    path = build(net=nn.Dense(1), val_net=net).export_onnx(tmp_path / "half.onnx", example=half)
    (actual,) = served(
        pytest.importorskip("onnxruntime").InferenceSession(path), x.astype("float16")
    )
    assert actual.dtype == np.float16
    np.testing.assert_allclose(actual, expected, atol=1e-2)


def test_the_model_has_no_constant_of_which_onnx_runtime_would_warn(tmp_path, capfd):
    exported(chain(nn.BatchNorm(scale=False), lambda F, x: F.split(x, 2)), tmp_path, floats(2, 4))
    assert capfd.readouterr().err == ""


@pytest.fixture
def registry(monkeypatch):
    import mxnet.onnx

    registry = mxnet.onnx.mx2onnx._export_onnx.MXNetGraph.registry_
    monkeypatch.setitem(registry, 12, dict(registry[12]))
    return registry


@pytest.mark.parametrize(("operator", "factor"), [("degrees", 180 / np.pi), ("_mul_scalar", 2)])
def test_a_converter_that_the_user_registered_is_used(operator, factor, registry, tmp_path):
    from mxnet.onnx.mx2onnx._op_translations._op_translations_opset12 import get_inputs

    def convert(node, **kwargs):
        name, inputs, _ = get_inputs(node, kwargs)
        kwargs["initializer"].append(onnx.numpy_helper.from_array(np.float32(factor), "mine"))
        return [onnx.helper.make_node("Mul", [*inputs, "mine"], [name], name=name)]

    before = {opset: dict(converters) for opset, converters in registry.items()}
    registry[12][operator] = before[12][operator] = convert
    net = chain(lambda F, x: F.degrees(x) if operator == "degrees" else x * 2)
    assert_serves_the_net(exported(net, tmp_path, floats(2, 4)), net, floats(5, 4))
    assert [x.name for x in onnx.load(tmp_path / "model.onnx").graph.initializer] == ["mine"]
    assert registry == before


def test_the_converters_are_imported_only_on_use():
    script = "import sys, estimator; print([x for x in sys.modules if '._export.onnx' in x])"
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert said == "['estimator._export.onnx']\n"
