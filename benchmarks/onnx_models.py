"""Exports whole models with random weights, and compares ONNX Runtime's outputs on fresh inputs.

The target is that every model exports and agrees. `make onnx-models` runs it, with GluonCV.
"""

import argparse
import tempfile
import warnings
from functools import partial
from typing import Callable, NamedTuple

import common
import estimator

import mxnet as mx
import numpy as np
import onnxruntime
from mxnet import gluon
from mxnet.gluon import nn

TOLERANCE = 1e-3  # as a fraction of the largest output
RNG = np.random.RandomState(0)


class Model(NamedTuple):
    """A net, what makes its inputs for a batch's size and a size, and the sizes to use."""

    make: Callable
    inputs: Callable
    example_size: tuple
    fresh_size: tuple
    dynamic_axes: dict


def images(count, size):
    return [RNG.randn(count, 3, *size).astype("float32")]


def sentences(count, size):
    """Tokens, padded with -1, their segments, and the length of each sentence."""
    lengths = RNG.randint(1, size[0] + 1, count)
    tokens = np.where(
        np.arange(*size) < lengths[:, None], RNG.randint(1000, size=(count, *size)), -1
    )
    return [x.astype("float32") for x in (tokens, RNG.randint(2, size=tokens.shape), lengths)]


class EncoderLayer(gluon.HybridBlock):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.attend, self.merge = (nn.Dense(x, flatten=False) for x in (3 * width, width))
        self.expand, self.contract = (nn.Dense(x, flatten=False) for x in (4 * width, width))
        self.first_norm, self.second_norm, self.gelu = nn.LayerNorm(), nn.LayerNorm(), nn.GELU()

    def hybrid_forward(self, F, x, lengths):
        packed = self.attend(x)
        scores = F.contrib.interleaved_matmul_selfatt_qk(packed, heads=self.heads)
        lengths = F.repeat(lengths, self.heads).reshape((-1, 1))
        lengths = F.cast(F.broadcast_like(lengths, scores, lhs_axes=1, rhs_axes=1), "int32")
        weights = F.softmax(scores, lengths, use_length=True)
        attended = F.contrib.interleaved_matmul_selfatt_valatt(packed, weights, heads=self.heads)
        x = self.first_norm(x + self.merge(attended))
        return self.second_norm(x + self.contract(self.gelu(self.expand(x))))


class Encoder(gluon.HybridBlock):
    """Shaped as BERT is, with the fused attention operators that GluonNLP uses."""

    def __init__(self, width=128, heads=4, depth=4):
        super().__init__()
        self.words, self.segments, self.places = (nn.Embedding(x, width) for x in (1000, 2, 512))
        self.norm, self.dropout, self.pool = (
            nn.LayerNorm(),
            nn.Dropout(0.1),
            nn.Dense(width, "tanh"),
        )
        self.layers = nn.HybridSequential()
        self.layers.add(*(EncoderLayer(width, heads) for _ in range(depth)))

    def hybrid_forward(self, F, tokens, segments, lengths):
        places = self.places(F.contrib.arange_like(tokens, axis=1)).expand_dims(0)
        x = F.broadcast_add(self.words(tokens) + self.segments(segments), places)
        x = self.dropout(self.norm(x)).swapaxes(0, 1)
        for layer in self.layers:
            x = layer(x, lengths)
        x = F.SequenceMask(x, lengths, use_sequence_length=True).swapaxes(0, 1)
        return x, self.pool(x.slice_axis(1, 0, 1))


def classifier(name, side=224, is_free=False):
    make = partial(gluon.model_zoo.vision.get_model, name)
    fresh, free = ((160, 200), {"data": [2, 3]}) if is_free else ((side, side), {})
    return Model(make, images, (side, side), fresh, free)


def from_gluoncv(name, side, fresh, **options):
    def make():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # GluonCV's own
            from gluoncv import model_zoo

            return model_zoo.get_model(name, pretrained_base=False, **options)

    return Model(make, images, (side, side), fresh, {"data": [2, 3]})


MODELS = {
    **{x: classifier(x) for x in ("alexnet", "densenet121", "squeezenet1.1", "vgg11", "vgg11_bn")},
    "inceptionv3": classifier("inceptionv3", 299),
    **{
        name: classifier(name, is_free=True)
        for name in ("mobilenet1.0", "mobilenetv2_1.0", "resnet18_v1", "resnet50_v2")
    },
    "SSD, with NMS": from_gluoncv("ssd_512_resnet18_v1_voc", 256, (300, 400)),
    "YOLOv3, with NMS": from_gluoncv("yolo3_darknet53_voc", 224, (256, 320)),
    "FCN": from_gluoncv("fcn_resnet50_voc", 96, (120, 160), crop_size=96),
    "BERT-like encoder": Model(Encoder, sentences, (16,), (75,), {"data0": [1], "data1": [1]}),
}


def randomized(model):
    """The net and an example. Its statistics are the example's, so that its values stay near 1."""
    net, example = model.make(), model.inputs(2, model.example_size)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of parameters that are initialised already
        weights = net.collect_params(".*weight")
        weights.initialize(mx.init.Xavier(magnitude=2, factor_type="in", rnd_type="gaussian"))
        net.initialize()
    net(*map(mx.nd.array, example))
    for name, parameter in net.collect_params(".*(bias|beta|gamma|mean|var)$").items():
        low, high = (0.5, 1) if name.endswith(("gamma", "var")) else (-0.1, 0.1)
        parameter.set_data(RNG.uniform(low, high, parameter.shape))
    blocks = []
    net.apply(blocks.append)
    norms = [block for block in blocks if isinstance(block, nn.BatchNorm)]
    hooks = [block.register_forward_pre_hook(take_statistics) for block in norms]
    net(*map(mx.nd.array, example))
    for hook in hooks:
        hook.detach()
    return net, example


def take_statistics(norm, inputs):
    values = inputs[0].asnumpy()
    norm.running_mean.set_data(values.mean(axis=(0, 2, 3)))
    norm.running_var.set_data(values.var(axis=(0, 2, 3)) + 0.01)


def difference(actual, expected):
    """The largest difference of any output, as a fraction of that output's largest value."""
    if [x.shape for x in actual] != [x.shape for x in expected]:
        return np.inf
    return max(np.abs(x - y).max() / np.abs(y).max() for x, y in zip(actual, expected))


def matched_boxes(actual, expected):
    """A detector's outputs, with each of MXNet's boxes beside the nearest of ONNX Runtime's.

    Random weights give many boxes all but the same score. Rounding then decides their order, and
    which of two survives, so the 2% that match worst are left out.
    """
    rows, wanted = (np.concatenate(outputs, axis=2) for outputs in (actual, expected))
    distances = np.abs(wanted[:, :, None] - rows[:, None]).sum(axis=3)
    nearest, apart = distances.argmin(axis=2)[..., None], distances.min(axis=2)
    kept = apart <= np.quantile(apart, 0.98)
    return [np.take_along_axis(x, nearest, 1)[kept] for x in actual], [x[kept] for x in expected]


def measure(name, model, path):
    net, example = randomized(model)
    trainer = gluon.Trainer(net.collect_params(), "sgd")
    est = estimator.Estimator(net, gluon.loss.L2Loss(), trainer=trainer, context=mx.cpu())
    est.export_onnx(path, example=example, dynamic_axes=model.dynamic_axes)
    session, fresh = onnxruntime.InferenceSession(path), model.inputs(3, model.fresh_size)
    actual = session.run(None, {x.name: array for x, array in zip(session.get_inputs(), fresh)})
    outputs = net(*map(mx.nd.array, fresh))
    expected = [x.asnumpy() for x in (outputs if isinstance(outputs, tuple) else [outputs])]
    if "NMS" in name:
        actual, expected = matched_boxes(actual, expected)
    return difference(actual, expected)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="measure only the models whose names have these")
    names, targets = parser.parse_args().names or [""], common.Targets()
    mx.random.seed(0)
    common.describe_machine(mx.cpu())
    common.header("Model", "Example", "Fresh input", "Difference")
    for name, model in MODELS.items():
        if not any(part in name for part in names):
            continue
        sizes = (" x ".join(map(str, size)) for size in (model.example_size, model.fresh_size))
        try:
            with tempfile.TemporaryDirectory() as folder:
                apart = measure(name, model, f"{folder}/model.onnx")
        except ValueError as error:
            targets.check(False, f"{name} was refused. {error}")
            continue
        common.row(name, *sizes, f"{apart:.0e}")
        targets.check(apart <= TOLERANCE, f"{name} differs by {apart:.0e} of its largest output")
    targets.finish()


if __name__ == "__main__":
    main()
