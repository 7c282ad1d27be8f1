"""An export is right at every size of its free axes, or it is refused with the operator's name."""

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon import nn

from onnx_exports import Using, as_arrays, assert_serves_the_net, chain, exported, floats, served
from support import build

pytest.importorskip("onnx")

IMAGE = {"dynamic_axes": {"data": [2, 3]}}


def test_the_free_axes_are_declared_and_the_others_are_fixed(tmp_path):
    session = exported(
        nn.Conv2D(2, 3), tmp_path, floats(2, 3, 8, 9), dynamic_axes={"data": (0, -1)}
    )
    assert session.get_inputs()[0].shape == ["batch", 3, 8, "data_axis3"]


def test_a_net_that_takes_only_multiples_of_its_stride(tmp_path):
    def with_skip(F, layers, x):
        return F.concat(x, F.UpSampling(layers(x), scale=8, sample_type="nearest"))

    net = Using(chain(nn.Conv2D(2, 3, padding=1), nn.MaxPool2D(8)), with_skip)
    session = exported(net, tmp_path, floats(2, 3, 16, 16), **IMAGE)
    assert_serves_the_net(session, net, floats(1, 3, 40, 8))


def test_an_example_of_the_greatest_length_is_checked_at_a_smaller_one(tmp_path):
    def last_with_position(F, places, x, lengths):
        table = F.slice_like(places(F.arange(8)).expand_dims(0), x, axes=(1,))
        return F.SequenceLast(F.broadcast_add(x, table), lengths, True, axis=1)

    net = Using(nn.Embedding(8, 3), last_with_position)
    example = floats(2, 8, 3), np.float32([8, 8])
    session = exported(net, tmp_path, *example, dynamic_axes={"data0": [1]})
    assert_serves_the_net(session, net, floats(3, 4, 3), np.float32([4, 1, 2]))


def test_inputs_of_one_length_and_a_square_mask_grow_together(tmp_path):
    net = Using(
        nn.Dense(3, flatten=False), lambda F, layer, x, mask: F.batch_dot(mask, layer(x)) + x
    )
    free = {"data0": [1], "data1": [1, 2]}
    session = exported(net, tmp_path, floats(2, 5, 3), floats(2, 5, 5), dynamic_axes=free)
    assert_serves_the_net(session, net, floats(1, 9, 3), floats(1, 9, 9))


class NotesItsSize(gluon.HybridBlock):
    def hybrid_forward(self, F, x):
        if F is mx.nd:
            self.size = x.shape[2:]
        pooled = F.Pooling(x, kernel=(2, 2), stride=(2, 2))
        return F.contrib.BilinearResize2D(pooled, height=self.size[0], width=self.size[1])


@pytest.mark.parametrize(
    ("make", "operator"),
    [
        (lambda: chain(nn.Conv2D(2, 3), nn.Dense(3)), "FullyConnected"),
        (lambda: chain(lambda F, x: x.reshape((0, 0, 36))), "Reshape"),
        (lambda: chain(lambda F, x: x.reshape((-1, 108)), nn.Dense(3)), "Reshape"),
        (lambda: chain(lambda F, x: F.add_n(*F.split(x, 6, 3, True))), "SliceChannel"),
        (lambda: chain(lambda F, x: F.broadcast_add(x, F.ones((1, 1, 6, 1)))), "broadcast_add"),
        (NotesItsSize, "_contrib_BilinearResize2D"),
    ],
)
def test_a_size_that_is_baked_in_is_refused(make, operator, tmp_path):
    with pytest.raises(ValueError, match=f"baked in.*whose operator is {operator}"):
        exported(make(), tmp_path, floats(2, 3, 6, 6), **IMAGE)
    assert not list(tmp_path.iterdir())


def test_a_refused_export_leaves_a_net_that_notes_its_size_as_it_was(tmp_path):
    net = NotesItsSize()
    with pytest.raises(ValueError, match="baked in"):
        exported(net, tmp_path, floats(2, 3, 6, 6), **IMAGE)
    assert net.size == (6, 6)


def test_a_translation_that_is_right_only_at_the_examples_size_is_refused(tmp_path, monkeypatch):
    from estimator._export.onnx.converters import CONVERTERS

    def with_fixed_count(node, x):
        return node.Div(node.ReduceSum(x, [2, 3], keepdims=0), 36.0)

    monkeypatch.setitem(CONVERTERS, "mean", with_fixed_count)
    net = chain(lambda F, x: F.mean(x * 2, (2, 3)) + 1)
    exported(net, tmp_path, floats(2, 3, 6, 6))
    with pytest.raises(ValueError, match=r"shapes \[\(2, 3, 7, 9\)\].*whose operator is mean"):
        exported(net, tmp_path, floats(2, 3, 6, 6), **IMAGE)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"image": [2]}, r"inputs are \['data'\]"),
        ([2, 3], r"inputs are \['data'\]"),
        ({"data": [4]}, "below 4"),
        ({"data": "23"}, "whole numbers"),
        ({"data": [2.5]}, "whole numbers"),
        ({"data": None}, "whole numbers"),
    ],
)
def test_wrong_dynamic_axes_are_refused(given, words, tmp_path):
    with pytest.raises(ValueError, match=words):
        exported(nn.Conv2D(2, 3), tmp_path, floats(2, 3, 8, 9), dynamic_axes=given)


@pytest.mark.parametrize(
    ("function", "operator"),
    [
        (lambda F, x: x + F.random.uniform_like(x), "_random_uniform_like"),
        (lambda F, x: F.broadcast_add(x, F.random.normal(shape=(1, 4))), "_random_normal"),
        (lambda F, x: F.Dropout(x, mode="always"), "Dropout"),
        (lambda F, x: F.broadcast_add(x, F.ones((2, 1))), "broadcast_add"),
        (lambda F, x: F.LayerNorm(x, F.ones(4), F.ones(4), output_mean_var=True)[1], "LayerNorm"),
    ],
)
def test_a_refusal_names_the_operator_wherever_it_lies_in_the_net(function, operator, tmp_path):
    with pytest.raises(ValueError, match=f"whose operator is {operator}"):
        exported(chain(nn.Dense(4), function, nn.Dense(3)), tmp_path, floats(2, 6))


def test_weights_that_no_file_could_hold_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("estimator._export.onnx.translation._MOST_BYTES", 100)
    with pytest.raises(ValueError, match="under 2 GiB"):
        exported(nn.Dense(5), tmp_path, floats(2, 6))


def test_a_net_that_computes_nan_is_told_so(tmp_path):
    net = chain(lambda F, x: F.Activation(F.sqrt(x), "relu"))
    with pytest.raises(ValueError, match="has computed NaN"):
        exported(net, tmp_path, floats(2, 3, 4, 4))


def suppression(F, x):
    """Each row has a class, a score and a box. The scores differ only by their rounding."""
    scores = F.sum(F.softmax(x, axis=2), axis=2, keepdims=True)
    boxes = F.abs(x.slice_axis(2, 0, 2)) * 1e4
    rows = F.concat(x.slice_axis(2, 0, 1) > 0, scores, boxes, boxes + 5e3, dim=2)
    return F.contrib.box_nms(rows, overlap_thresh=0.1, id_index=0)


def test_scores_that_are_all_but_equal_may_come_in_another_order(tmp_path):
    net, x = chain(suppression), floats(2, 50, 99)
    (actual,) = served(exported(net, tmp_path, x), x)
    assert not np.allclose(actual, net(mx.nd.array(x)).asnumpy(), rtol=0.1)


def test_close_scores_hide_no_wrong_suppression(tmp_path, monkeypatch):
    from estimator._export.onnx.converters import CONVERTERS

    right = CONVERTERS["_contrib_box_nms"]

    def with_wrong_classes(node, x):
        return node.Add(right(node, x), [1.0, 0, 0, 0, 0, 0])

    monkeypatch.setitem(CONVERTERS, "_contrib_box_nms", with_wrong_classes)
    with pytest.raises(ValueError, match="whose operator is _contrib_box_nms"):
        exported(chain(suppression), tmp_path, floats(2, 50, 99))


def test_equal_values_may_be_sorted_in_another_order(tmp_path):
    net, x = chain(lambda F, x: F.topk(F.floor(x), k=150)), floats(2, 200)
    (order,) = served(exported(net, tmp_path, x), x)
    values = np.take_along_axis(np.floor(x), order.astype(int), axis=1)
    np.testing.assert_array_equal(values, -np.sort(-np.floor(x))[:, :150])
    assert (order != net(mx.nd.array(x)).asnumpy()).any()


def test_close_scores_hide_no_fault_that_comes_after_them(tmp_path, monkeypatch):
    from estimator._export.onnx.converters import CONVERTERS

    monkeypatch.setitem(CONVERTERS, "square", lambda node, x: node.Abs(x))
    with pytest.raises(ValueError, match="wrongly at .* whose operator is square"):
        exported(chain(suppression, lambda F, x: F.square(x)), tmp_path, floats(2, 50, 99))


def test_a_net_that_magnifies_rounding_is_not_blamed_on_a_translation(tmp_path):
    net = chain(lambda F, x: (F.sum(F.softmax(x), axis=1) - 1) * 1e7)
    with pytest.raises(ValueError, match="rounding has grown too large at .* is _mul_scalar"):
        exported(net, tmp_path, floats(50, 99))


class NotesItsBatch(gluon.HybridBlock):
    def hybrid_forward(self, F, x):
        if F is mx.nd:
            self.count = len(x)
        return x / self.count


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: chain(lambda F, x: F.tanh(x)[0]), r"shapes \[\(2, 6\)\] in place of \[\(6,\)\]"),
        (lambda: chain(lambda F, x: x * (2 if F is mx.nd else 3)), "graph gives other values"),
        (NotesItsBatch, "graph gives other values"),
        (lambda: chain(lambda F, x: x[:, -1]), "could be hybridized"),
        (lambda: chain(lambda F, x: F.tanh(x)[-1]), "could be hybridized"),
        (lambda: chain(lambda F, x: x[0:2]), "could be hybridized"),
        (lambda: chain(lambda F, x: x / x.shape[1]), "could be hybridized"),
        (lambda: chain(lambda F, x: mx.nd.relu(x)), "could be hybridized"),
    ],
)
def test_code_that_treats_symbols_otherwise_than_arrays_is_refused(make, words, tmp_path):
    with pytest.raises(ValueError, match=words):
        exported(make(), tmp_path, floats(2, 6))


@pytest.mark.parametrize("hiding_place", ["float16", "masked scores"])
def test_a_wrong_translation_is_refused_in(hiding_place, tmp_path, monkeypatch):
    from estimator._export.onnx.converters import CONVERTERS

    monkeypatch.setitem(CONVERTERS, "square", lambda node, x: node.Abs(x))
    net, x = chain(nn.Dense(6, in_units=6), lambda F, x: F.square(x)), floats(2, 6)
    if hiding_place == "float16":
        net.cast("float16")
        x = x.astype("float16")
    else:
        net.add(nn.HybridLambda(lambda F, x: F.concat(x, x - 1e9)))
    with pytest.raises(ValueError, match="wrongly at .* whose operator is square"):
        build(net=net).export_onnx(tmp_path / "x.onnx", example=as_arrays([x]))
