"""What the tests of the ONNX export share."""

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon

from estimator._mxnet.blocks import flatten

from support import build

RNG = np.random.RandomState(0)


def floats(*shape):
    return RNG.randn(*shape).astype("float32")


def chain(*layers):
    net = gluon.nn.HybridSequential()
    net.add(*(x if isinstance(x, gluon.Block) else gluon.nn.HybridLambda(x) for x in layers))
    return net


class Using(gluon.HybridBlock):
    """A net that calls `function(F, layer, *inputs)`."""

    def __init__(self, layer, function, **options):
        super().__init__(**options)
        self.layer, self.function = layer, function

    def hybrid_forward(self, F, *inputs):
        return self.function(F, self.layer, *inputs)


def as_arrays(inputs):
    return [mx.nd.array(x, dtype=x.dtype) for x in inputs]


def exported(net, path, *example, **options):
    """Give the net random weights and statistics, and export it. Returns the model's session."""
    net.initialize()
    net(*as_arrays(example))
    for name, parameter in net.collect_params().items():
        low = 0.5 if name.endswith("var") else -0.5
        parameter.set_data(
            mx.nd.array(RNG.uniform(low, low + 1, parameter.shape), dtype=parameter.dtype)
        )
    est = build(net=gluon.nn.Dense(1), val_net=net)
    path = est.export_onnx(path / "model.onnx", example=as_arrays(example), **options)
    pytest.importorskip("onnx").checker.check_model(path, full_check=True)
    return pytest.importorskip("onnxruntime").InferenceSession(path)


def served(session, *inputs):
    return session.run(None, {each.name: x for each, x in zip(session.get_inputs(), inputs)})


def assert_serves_the_net(session, net, *inputs):
    actual, expected = served(session, *inputs), flatten(net(*as_arrays(inputs)))[0]
    assert [x.shape for x in actual] == [x.shape for x in expected]
    for one, other in zip(actual, expected):
        np.testing.assert_allclose(one, other.asnumpy(), rtol=1e-4, atol=1e-5)
