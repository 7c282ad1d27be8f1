"""Each operator gives MXNet's outputs in ONNX Runtime, on other values and sizes too.

A case is an expression of the symbol API, whose weights are random. It reads these inputs:
x and y are images, v and w are signals, c is a volume, and m is a matrix. i has indices, which are
out of range except in the example, and n has a length for each signal.
"""

import itertools
import json
import re
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon

from support import build

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

FREE_AXES = {"x": [2, 3], "y": [2, 3], "v": [2], "w": [2], "c": [2, 3, 4], "i": [1]}


def made_inputs(batch, height, width, in_range):
    rng = np.random.RandomState(batch)
    image, signal = (batch, 4, height, width), (batch, 4, width)
    shapes = {"x": image, "y": image, "v": signal, "w": signal, "m": (batch, 6)}
    inputs = {name: rng.randn(*shape) for name, shape in shapes.items()}
    inputs["c"] = rng.randn(batch, 4, height - 1, height, width)
    inputs["i"] = rng.uniform(*((0, 4) if in_range else (-9, 14)), (batch, width))
    inputs["n"] = rng.randint(1, width + 1, batch)
    return {name: array.astype("float32") for name, array in inputs.items()}


def each(pattern, *options):
    """The pattern with every combination of the options. A string lists them, split by spaces."""
    listed = [x.split() if isinstance(x, str) else x for x in options]
    return [pattern.format(*chosen) for chosen in itertools.product(*listed)]


HALVES, WHOLE = "F.floor(x * 4) / 2", "F.cast(x * 5, dtype='int32')"
TESTS = "equal not_equal greater greater_equal lesser lesser_equal"
LOGIC = "logical_and logical_or logical_xor"
TIME_MAJOR, BATCH_MAJOR = "F.transpose(v, (2, 0, 1))", "F.transpose(v, (0, 2, 1))"
# Each row has a class, a score and a box. Many scores are equal, and some boxes are inside out.
BOXES = (
    "F.concat(F.floor(F.abs(x[:, 0:1] * 3)) - 1, F.floor(x[:, 1:2] * 4), y[:, 0:2], "
    "y[:, 0:2] + y[:, 2:4] + 1.5, dim=1).reshape((0, 0, -1)).swapaxes(1, 2)"
)
BOXES = re.sub(r"\[:, (\d):(\d)\]", r".slice_axis(1, \1, \2)", BOXES)
ROIS = "F.concat(F.zeros_like(m).slice_axis(1, 0, 1), F.abs(m.slice_axis(1, 0, 2)), 3 + F.abs(m.slice_axis(1, 2, 4)))"  # noqa: E501

CASES = [
    # Activations and heads.
    *each("F.Activation(x, '{}')", "relu sigmoid tanh softrelu softsign"),
    *each("F.LeakyReLU(x, act_type='{}')", "leaky elu selu gelu"),
    *each("F.LeakyReLU({}, act_type='prelu')", "x v m c"),
    "F.LeakyReLU(x, F.var('slope', shape=(1,)), act_type='prelu')",
    "F.LeakyReLU(x, act_type='rrelu')[0]",
    "F.hard_sigmoid(x * 3)",
    *each("F.{}(x, axis={}, temperature={})", "softmax log_softmax softmin", (1, -1), (None, 2.5)),
    "F.softmax(v, F.cast(F.tile(n.reshape((-1, 1)), (1, 4)) - 1, 'int32'), use_length=True)",
    "F.softmax(F.swapaxes(v, 1, 2), F.cast(F.tile(n.reshape((-1, 1)), (1, 4)), 'int32'), 1, use_length=True)",  # noqa: E501
    *each("F.SoftmaxActivation({}, mode='{}')", "x v", "instance channel"),
    *each("F.SoftmaxOutput(v, {})", ["", "multi_output=True", "preserve_shape=True"]),
    *each("F.{}Output(m)", "Softmax SVM LinearRegression LogisticRegression MAERegression"),
    *each("F.{}(x)", "MakeLoss make_loss BlockGrad identity Dropout Flatten"),
    "F.IdentityAttachKLSparseReg(F.sigmoid(m))",
    # Arithmetic.
    *each("F.{}(x)", "sin cos tan arctan sigmoid relu tanh exp negative abs ceil floor square"),
    *each("F.{}(x)", "erf softsign sinh cosh arcsinh cbrt expm1 reciprocal"),
    *each("F.{}(F.tanh(x) * 0.9)", "arcsin arccos arctanh log1p"),
    *each("F.{}(F.abs(x) + 1.1)", "log log2 log10 sqrt rsqrt arccosh"),
    "F.tanh(F.log1p(F.exp(i * 20)))",
    *each("F.{}(x * 1e-9) * 1e9", "log1p expm1"),
    *each(f"F.{{}}({HALVES})", "round rint fix trunc sign logical_not"),
    *each("{}", ["x + 2", "x - 2", "2 - x", "x * 2", "x / 2", "2 / x", "x ** 3", "x % 0.7"]),
    *each("{}", ["x % -0.7", "x % 0", "F._internal._rmod_scalar(x, scalar=3)", "F.pow(2, x)"]),
    *each("F.{}(x, {})", "maximum minimum hypot", ["0.5", "y"]),
    *each("{}", ["x + y", "x - y", "x * y", "x / y", "F.abs(x) ** y", "x % y", "F.add_n(x, y, x)"]),
    "F.broadcast_mul(m, 1 - F.var('gate', shape=(1, 6)) / 2)",
    *each(f"F._internal._{{}}_scalar({HALVES}, scalar={{}})", f"{TESTS} {LOGIC}", (0, 0.5)),
    *each(f"F._internal._{{}}({HALVES}, F.floor(y))", f"{TESTS} {LOGIC}"),
    *each(f"F.broadcast_{{}}({HALVES}, F.floor(F.max(y, 1, True)))", f"{TESTS} {LOGIC} mod"),
    *each("F.broadcast_{}(F.abs(x), F.mean(y, 1, True))", "add sub mul div power"),
    *each("F.broadcast_{}(x, F.mean(y, 1, True))", "maximum minimum hypot"),
    *each(f"{WHOLE} {{}}", ["+ 2", "/ 2", "% 3", "> 1", "> -1.5", "== 2", "== 2.5", "* 0.5"]),
    f"F.clip({WHOLE}, -2, 3)",
    "F.clip(x, -0.5, 1)",
    "F.contrib.div_sqrt_dim(v)",
    "F.where(x > 0, x, y)",
    "F.where(n > 3, x, y)",
    *each("F.cast(F.abs(x) * 9, dtype='{}')", "float16 float64 int32 int64 uint8"),
    # Arrays that are made.
    *each("F.{}_like(x) + y", "zeros ones"),
    *each("F.concat(m, F.{}((0, 2)) + F.FullyConnected(m, num_hidden=2))", "zeros ones"),
    "F.concat(F.full((0, 2), 1.5), m, dim=1)",
    "F.broadcast_add(m, F.full((1, 6), 1.5))",
    *each("F.broadcast_add(m, F.arange({}).reshape((1, 6)))", ["6", "1, 4, 0.5", "3, repeat=2"]),
    *each("F.contrib.arange_like(v, axis={}, start=2, step=0.5)", (None, 0, 2, -1)),
    "F.shape_array(x) + 1",
    "F.size_array(x) + 1",
    # Detection.
    *each(
        f"F.contrib.box_nms({BOXES}, overlap_thresh=0.1, {{}}, {{}})",
        ["id_index=-1", "id_index=0", "id_index=0, force_suppress=True, background_id=1"],
        ["topk=-1", "topk=9", "topk=900", "valid_thresh=-2", "valid_thresh=99", "topk=0"],
    ),
    *each(
        f"F.contrib.box_nms({BOXES}, 0.1, id_index=0, in_format='{{}}', out_format='{{}}')",
        "center corner",
        "center corner",
    ),
    f"F.contrib.box_nms(F.stack({BOXES}, -{BOXES}, axis=1), 0.2, id_index=0)",
    *each(
        "F.contrib.box_decode(m.reshape((0, 1, -1)).slice_axis(2, 0, 4), F.var('a', shape=(1, 1, 4)), {})",  # noqa: E501
        ["format='center'", "format='corner', clip=0.5, std0=0.1"],
    ),
    f"F.ROIPooling(x, {ROIS}, (2, 2), 1)",
    *each(f"F.contrib.ROIAlign(x, {ROIS}, (2, 2), 0.9, {{}})", ["", "sample_ratio=2"]),
    # Indices.
    *each("F.Embedding({}, input_dim=5, output_dim=3)", ["i", "F.cast(i, 'int32')"]),
    "F.contrib.SparseEmbedding(i, F.var('table', shape=(5, 3)), input_dim=5, output_dim=3)",
    *each("F.one_hot(i, 5, {})", ["", "on_value=0.9, off_value=0.1", "dtype='int32'"]),
    *each("F.pick(v, i, axis=1, mode='{}', keepdims={})", "clip wrap", (False, True)),
    "F.pick(F.swapaxes(v, 1, 2), i)",
    *each("F.take(x, i, axis={}, mode='{}')", (1, -1, -2), "clip wrap"),
    "F.gather_nd(F.swapaxes(x, 0, 1), F.expand_dims(F.clip(F.floor(i), -4, 3), 0))",
    *each(f"F.topk({HALVES}, axis={{}}, k=2, ret_typ='{{}}')", (1, -1), "value indices both"),
    "F.topk(x, k=2, ret_typ='both', is_ascend=True, dtype='int32')[1] + 1",
    *each("F.{}(v, axis={}, is_ascend={})", "sort argsort", (1, None), (False, True)),
    *each(f"F.{{}}({HALVES}, axis={{}}, keepdims={{}})", "argmax argmin", (1, -1), (False, True)),
    # Dense layers, convolutions and products.
    *each("F.FullyConnected(m.reshape((0, 2, 3)), num_hidden=3, {})", ["", "flatten=False"]),
    *each("F.FullyConnected(m, num_hidden=3, no_bias={})", (True, 1, "'true'", 0)),
    *each(
        "F.{}({}, num_filter=6, {})",
        "Convolution Deconvolution",
        ["v, kernel=(3,)", "x, kernel=(3, 2)", "c, kernel=(2, 3, 2)"],
        ["", "no_bias=False, num_group=2"],
    ),
    *each("F.{}(v, kernel=2, stride=2, dilate=3, pad=1, num_filter=2, layout='NCW')", "Convolution Deconvolution"),  # noqa: E501
    "F.Convolution_v1(x, kernel=(3, 3), pad=(1, 1), num_filter=2)",
    "F.Deconvolution(x, kernel=(3, 3), stride=(2, 2), pad=(1, 1), adj=(1, 0), num_filter=2)",
    *each("F.{}(v, w, transpose_{}=True)", "batch_dot linalg_gemm2", "a b"),
    "F.linalg_gemm2(x, x, transpose_b=True, alpha=0.5)",
    *each("F.dot(m, F.var('b', shape={}))", [(6, 2), (6, 2, 3)]),
    "F.dot(m, F.var('b', shape=(2, 3, 6)), transpose_b=True)",
    "F.dot(v, m, transpose_a=True)",
    "F.dot(n, n)",
    f"F.contrib.interleaved_matmul_selfatt_qk(F.tile({TIME_MAJOR}, (1, 1, 3)), heads=2)",
    f"F.contrib.interleaved_matmul_selfatt_valatt(t := F.tile({TIME_MAJOR}, (1, 1, 3)), "
    "F.contrib.interleaved_matmul_selfatt_qk(t, heads=2), heads=2)",
    # Normalisation.
    *each("F.{}({}, {})", "BatchNorm BatchNorm_v1", "x m", ["", "fix_gamma=False, eps=0.1"]),
    *each("F.BatchNorm(F.swapaxes(x, 1, {0}), axis={0}, fix_gamma=False)", (2, -1)),
    *each("F.contrib.SyncBatchNorm({}, key='k', fix_gamma={})", "x m", (False, True)),
    "F.contrib.BatchNormWithReLU(x, fix_gamma=False)",
    *each("F.LayerNorm({})", ["m", "x, axis=1", "x, axis=-3, eps=0.1", BATCH_MAJOR]),
    *each("F.GroupNorm({}, num_groups={})", "x v", (1, 2, 4)),
    *each("F.InstanceNorm({})", "x v"),
    *each("F.L2Normalization({}, mode='{}')", ["x", "v * 1e-5"], "instance channel spatial"),
    *each("F.LRN(x, nsize={})", ["3", "5, alpha=0.5, beta=0.6, knorm=1"]),
    # Pooling.
    *each(
        "F.Pooling({}, pooling_convention='{}', {})",
        [
            "v, kernel=3, stride=2, pad=1",
            "v, kernel=2, stride=2, pad=1",
            "x, kernel=(3, 2), stride=(2, 2)",
            "x, kernel=(2, 3)",
            "c, kernel=(2, 2, 3), stride=(1, 2, 3), pad=(0, 0, 1)",
            "F.swapaxes(x, 1, 3), kernel=(3, 3), stride=(2, 2), pad=(1, 1), layout='NHWC'",
        ],
        "valid full",
        ["pool_type='max'", "pool_type='avg'", "pool_type='sum'", "pool_type='lp', p_value=2"],
    ),
    *each(
        "F.Pooling(x, (3, 3), 'avg', stride=(2, 2), pad=(1, 1), count_include_pad=False, pooling_convention='{}')",  # noqa: E501
        "valid full",
    ),
    "F.Pooling(F.pad(x - 3, 'constant', (0, 0, 0, 0, 1, 1, 1, 1)), kernel=(3, 3))",
    *each("F.Pooling(x, kernel=(2, 2), pool_type='lp', p_value={})", (1, 3)),
    *each("F.Pooling({}, global_pool=True, pool_type='{}')", "v x", "max avg sum"),
    *each("F.contrib.AdaptiveAvgPooling2D(x, {})", ["", "1", "3", "(2, 5)", "(9, 13)"]),
    # The recurrent operator, and sequences.
    *each(
        f"F.RNN({TIME_MAJOR}, state=F.zeros((4, 0, 3)), state_size=3, num_layers=2, "
        "bidirectional=True, mode='{}')",
        "gru rnn_tanh rnn_relu",
    ),
    *each(f"F.Sequence{{}}({TIME_MAJOR}, {{}})", "Last Mask Reverse", ["", "n, True"]),
    *each(f"F.Sequence{{}}({BATCH_MAJOR}, {{}} axis=1)", "Last Mask", ["", "n, True,"]),
    "F.SequenceMask(F.sum(v, 1), n, True, value=-2, axis=1)",
    "F.SequenceLast(F.sum(v, 1), n, True, axis=1)",
    # Reductions.
    *each("F.{}(v, {})", "sum mean min max prod", ["", "axis=-1", "axis=0, exclude=True"]),
    *each("F.sum(x, {}, keepdims=True)", ["axis=None", "axis=(1, 3)", "axis=(0, -1), exclude=1"]),
    *each("F.norm(v, ord={}, axis={})", (1, 2), (None, 1, -1)),
    *each("F.cumsum(v, axis={})", (None, 1)),
    # Images.
    "F.image.to_tensor(F.cast(F.abs(F.swapaxes(x, 1, 3)) * 50, 'uint8'))",
    *each("F.image.normalize(x.slice_axis(1, 0, 3), {})", ["0.5, 2", "(1, 2, 3), (4, 5, 6)"]),
    *each(
        "F.contrib.BilinearResize2D(x, {}, align_corners={})",
        ["height=11, width=4", "height=1, width=1", "scale_height=1.5, scale_width=0.7", "v.expand_dims(1), mode='like'"],  # noqa: E501
        (False, True),
    ),
    "F.contrib.BilinearResize2D(x, scale_height=2, scale_width=2, mode='odd_scale')",
    *each("F.contrib.BilinearResize2D(x, mode='to_{}_{}')", "even odd", "up down"),
    *each("F.UpSampling(x, scale={}, sample_type='nearest')", (2, 3)),
    *each(
        "F.UpSampling(x, F.UpSampling(y, scale=3, sample_type='nearest'), scale=3, sample_type='nearest', multi_input_mode='{}')",  # noqa: E501
        "concat sum",
    ),
    *each("F.UpSampling(x, scale={}, sample_type='bilinear', num_filter=4)", (2, 3)),
    *each("F.pad(x, '{}', (0, 0, 0, 0, 1, 2, 3, 0), 1.5)", "constant edge reflect"),
    "F.Crop(x, offset=(1, 2), h_w=(3, 3))",
    "F.Crop(F.pad(x, 'edge', (0, 0, 0, 0, 2, 2, 2, 2)), y, offset=(1, 2))",
    # Shapes.
    *each(
        "F.reshape(x, {})",
        [
            (0, -1), (0, 0, -1), (-2,), (0, -3, -2), (-3, -3), (0, -4, 2, -1, -2), (-1, 0, 0),
            (0, -4, -1, 2, 0, 0), (-4, 1, -1, -2), (0, 0, -3, 1), (0, -1, 1, 0), (-3, -2, 1),
            "(-1, 0), reverse=True", "(0, 0, -3), reverse=True", "(1, -2, 0), reverse=True",
            "(0, -1, 2, -4, 0, 0), reverse=True",
        ],
    ),
    "F.Reshape(m, target_shape=(0, 2, 3))",
    "F.Reshape(m, target_shape=(9, 2, 0), keep_highest=True)",
    *each("F.transpose(v, {})", ["", "(0, 2, 1)"]),
    *each("F.swapaxes(x, {})", ["1, 3", "-1, -2"]),
    *each("F.slice(v, {})", ["(None, 1), (None, 3)", "(0, None, -2), (None, None, None), (1, -1, -2)"]),  # noqa: E501
    *each("F.slice_axis(x, {})", ["1, 1, 3", "-1, -3, None", "-2, 1, -1", "2, 1, None"]),
    *each("F.slice_like(F.pad(x, 'edge', (0, 0, 0, 0, 2, 2, 2, 2)), y, {})", ["", "(2,)", "(-1, 2)"]),  # noqa: E501
    *each("F.reverse(x, {})", [1, (2, 3)]),
    *each("F.split(x, {})", ["2", "4, squeeze_axis=True", "2, axis=-3"]),
    *each("F.split_v2(x, {}, axis=1)", ["2", "(1, 3)", "4, squeeze_axis=True"]),
    "F.add_n(*F.split(F.tile(m, (1, 20)), 120))",
    *each("F.{}(x, y, {}={})", ["concat"], ["dim"], (1, -1)),
    *each("F.stack(x, y, axis={})", (1, -1)),
    *each("F.squeeze(F.expand_dims(x, {0}), {0})", (1, -1)),
    "F.broadcast_to(F.expand_dims(v, 1), (0, 3, 0, 0))",
    "F.broadcast_axis(F.mean(x, (1, 3), True), (1, 3), (2, 5))",
    *each("F.broadcast_like(F.mean(x, 2, True), y, {})", ["", "(2,), (3,)"]),
    *each("F.reshape_like(F.flatten(x), y, {})", ["", "1, None, 1, None"]),
    *each("F.repeat(v, 2, axis={})", (None, 1, -1, -2)),
    *each("F.tile(v, {})", [(2,), (1, 2, 3), (2, 1, 1, 2)]),
    "F.space_to_depth(F.depth_to_space(x, 2) + 1, 2)",
    "F.depth_to_space(x, 2)",
]  # fmt: skip


def symbol_of(case):
    variables = {name: mx.sym.var(name) for name in "xyvwcmin"}
    return eval(case, {"F": mx.sym, **variables})


def outputs_of(symbol, weights, inputs):
    """MXNet's outputs, from an executor that is bound for these inputs. Labels are zeros."""
    executor = symbol.simple_bind(mx.cpu(), "null", **{k: x.shape for k, x in inputs.items()})
    for name, array in {**executor.arg_dict, **executor.aux_dict}.items():
        if not name.endswith("label"):
            array[:] = {**weights, **inputs}[name]
    return [each.asnumpy() for each in executor.forward(is_train=False)]


@pytest.mark.parametrize("case", CASES)
def test_an_operator_gives_mxnets_outputs(case, tmp_path):
    symbol = symbol_of(case)
    example = {k: x for k, x in made_inputs(2, 6, 7, True).items() if k in symbol.list_inputs()}
    net = gluon.SymbolBlock(symbol, [mx.sym.var(name, dtype="float32") for name in example])
    net.initialize("zeros")
    net(*map(mx.nd.array, example.values()))
    rng, weights = np.random.RandomState(0), {}
    for name, parameter in net.collect_params().items():
        values = rng.uniform(0.5 if name.endswith("var") else -1, 1, parameter.shape)
        weights[name] = values.astype("float32")
        parameter.set_data(weights[name])
    free = {name: FREE_AXES[name] for name in example if name in FREE_AXES}
    est = build(net=gluon.nn.Dense(1), val_net=net)
    path = est.export_onnx(tmp_path / "x.onnx", example=list(example.values()), dynamic_axes=free)
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    for sizes in ((5, 9, 12), (1, 5, 5)):
        fresh = {name: made_inputs(*sizes, False)[name] for name in example}
        expected, actual = outputs_of(symbol, weights, fresh), session.run(None, fresh)
        assert [(x.shape, x.dtype) for x in actual] == [(x.shape, x.dtype) for x in expected]
        for one, other in zip(actual, expected):
            np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-5)


def converted_operators():
    from estimator._export.onnx.converters import CONVERTERS
    from estimator._export.onnx.registry import Registry

    registry = Registry()
    known = {*CONVERTERS, *registry.converters} - set(registry.users)
    aliases = {"identity", "sum_axis"}  # no graph has these names
    return {name for name in known - aliases if not re.search("random|sample", name)}


def test_the_cases_cover_every_converter():
    covered = {node["op"] for x in CASES for node in json.loads(symbol_of(x).tojson())["nodes"]}
    assert converted_operators() - covered == {"_rnn_param_concat"}  # see test_onnx_layers.py


def test_the_reference_lists_the_operators_that_export():
    page = (Path(__file__).parents[2] / "docs/reference/onnx.md").read_text()
    table = page[page.index("| Family") : page.index("An index out of range")]
    spellings = {"plus": "add", "minus": "sub", "copy": "identity", "rnn_param_concat": "RNN"}

    def listed_as(operator):
        name = re.sub("^_(contrib_|image_|np_|r(?=.*scalar))?|^elemwise_|_scalar$", "", operator)
        name = re.sub("^broadcast_(?!to|axis|like)", "", name)
        return spellings.get(name, name)

    operators = converted_operators() - {"null"} | {"SVMOutput"}
    assert set(re.findall("`(.*?)`", table)) == set(map(listed_as, operators))
