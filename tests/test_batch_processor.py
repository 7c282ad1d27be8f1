import collections

import mxnet as mx
import numpy as np
import pytest
import scipy.special
from mxnet import gluon
from mxnet.gluon import nn

from support import arrays, assert_close_weights, assert_same_weights, build, loader, mlp, ours

X, Y = arrays()


def trained(data, **options):
    est = build(**options)
    est.fit(data, epochs=2)
    return est


def batched(make):
    return ours.Batches([make(X[i : i + 8], Y[i : i + 8]) for i in range(0, 32, 8)])


Named = collections.namedtuple("Named", "y x")


@pytest.mark.parametrize("contexts", [1, 3])
@pytest.mark.parametrize(
    ("make", "inputs", "labels"),
    [
        (lambda x, y: (y, "note", x), 2, 0),
        (lambda x, y: {"id": "a", "y": y, "x": x}, "x", "y"),
        (lambda x, y: Named(y, x), "x", "y"),
    ],
)
def test_fields_are_picked_by_position_or_key(contexts, make, inputs, labels):
    processor = ours.BatchProcessor(inputs=inputs, labels=labels)
    est = trained(batched(make), batch_processor=processor, contexts=contexts)
    assert_same_weights(trained(loader(), contexts=contexts), est)
    est.fit(batched(make), batches=1, event_handlers=ours.LoggingHandler(1))
    assert "[Samples 8]" in est.lines[-3]


def test_a_missing_field_is_named_with_the_fields_there_are():
    with pytest.raises(ValueError, match=r"field 0 .* has the keys \['x', 'y'\].*BatchProcessor"):
        trained(batched(lambda x, y: {"x": x, "y": y}))
    with pytest.raises(ValueError, match="labels=None"):
        trained(loader(X))
    with pytest.raises(ValueError, match="inputs is"):
        ours.BatchProcessor(inputs=[])


class TwoHeads(gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.classes, self.value = nn.Dense(3), nn.Dense(1)

    def hybrid_forward(self, F, left, right):
        both = F.concat(left, right)
        return self.classes(both), self.value(both)


class TwoLosses(gluon.loss.Loss):
    def __init__(self):
        super().__init__(None, 0)
        self.first, self.second = gluon.loss.SoftmaxCELoss(), gluon.loss.L2Loss()

    def forward(self, outputs, classes, values):
        return self.first(outputs[0], classes) + self.second(outputs[1], values)


@pytest.mark.parametrize("contexts", [1, 3])
def test_several_inputs_outputs_and_labels(contexts):
    data = batched(lambda x, y: {"a": x[:, :2], "b": x[:, 2:], "class": y, "value": x[:, 0]})
    est = build(
        net=TwoHeads(),
        loss=TwoLosses(),
        contexts=contexts,
        batch_processor=ours.BatchProcessor(inputs=["a", "b"], labels=["class", "value"]),
        train_metrics=[
            mx.metric.Accuracy(output_names=[0], label_names=["class"]),
            ours.metrics.MAE(output_names=[1], label_names=["value"], average="micro"),
        ],
    )
    history = est.fit(data, data, epochs=3)
    classes, values = (output.asnumpy() for output in est.predict(data))
    assert history["validation accuracy"][-1] == (classes.argmax(axis=1) == Y).mean()
    assert history["validation mae"][-1] == pytest.approx(np.abs(values[:, 0] - X[:, 0]).mean())
    est.train_metrics[0].output_names = None
    with pytest.raises(ValueError, match="output_names"):
        est.fit(data, epochs=1)


def test_a_batch_may_have_no_label():
    class Shrink(gluon.loss.Loss):
        def hybrid_forward(self, F, output):
            return output.square().sum(axis=1)

    est = build(loss=Shrink(None, 0), batch_processor=ours.BatchProcessor(labels=None), contexts=2)
    losses = est.fit(loader(X), epochs=5)["training loss"]
    assert losses[-1] < losses[0] / 10


@pytest.mark.parametrize("contexts", [1, 3])
@pytest.mark.parametrize("loss", [gluon.loss.SoftmaxCELoss(), gluon.loss.L2Loss()])
def test_a_weight_of_two_counts_a_sample_twice(contexts, loss):
    weight = np.tile([2.0, 0.0], 16)
    options = {"loss": loss, "contexts": contexts}
    outputs = 1 if isinstance(loss, gluon.loss.L2Loss) else 3
    processor = ours.BatchProcessor(sample_weight=2)
    weighted = trained(
        loader(X, Y, weight), net=mlp(outputs=outputs), batch_processor=processor, **options
    )
    doubled = trained(
        loader(X[::2].repeat(2, 0), Y[::2].repeat(2)), net=mlp(outputs=outputs), **options
    )
    assert_close_weights(weighted, doubled)


@pytest.mark.parametrize("contexts", [1, 3])
def test_a_loop_of_the_users_own_trains_as_fit_does(contexts):
    options = {"accumulate": 3, "clip_norm": 0.1}
    expected = build(contexts=contexts)
    expected.fit(loader(), epochs=1, event_handlers=ours.GradientUpdateHandler(**options))
    est, update = build(contexts=contexts), ours.GradientUpdateHandler(**options)
    for batch in loader():
        _, _, _, loss = est.train_step(batch, update=update)
    update.flush(est)
    assert_same_weights(expected, est)
    assert sum(part.size for part in loss) == 8


@pytest.mark.parametrize("contexts", [1, 3])
@pytest.mark.parametrize("grad_req", ["write", "add"])
def test_gradients_are_those_that_a_step_would_apply(contexts, grad_req):
    est, batch = build(contexts=contexts), next(iter(loader()))
    est.net.collect_params().setattr("grad_req", grad_req)
    gradients = est.gradients(batch)
    before = est.net[0].weight.data(mx.cpu()).asnumpy()
    assert est.trainer.optimizer.num_update == 0
    est.train_step(batch)
    after = est.net[0].weight.data(mx.cpu()).asnumpy()
    np.testing.assert_allclose(before - 0.1 * gradients["0.weight"].asnumpy(), after, atol=1e-7)


def test_a_weight_for_each_pixel_fits_a_subclass_of_a_softmax_loss():
    rng = np.random.RandomState(0)
    scores, labels, weight = (
        rng.randn(2, 3, 4, 4),
        rng.randint(3, size=(2, 4, 4)),
        rng.rand(2, 4, 4),
    )
    loss = type("Mine", (gluon.loss.SoftmaxCELoss,), {})(axis=1)
    processor = ours.BatchProcessor(sample_weight=2)
    est = build(val_net=nn.Lambda(lambda x: x), loss=loss, batch_processor=processor)
    picked = np.take_along_axis(scipy.special.log_softmax(scores, 1), labels[:, None], 1)[:, 0]
    actual = est.evaluate(ours.Batches([(scores, labels, weight)]))["validation loss"]
    assert actual == pytest.approx(-(picked * weight).mean())


def test_gradients_leave_statistics_and_a_pending_step_alone():
    first, second = list(loader())[:2]
    runs = [build(net=mlp(batch_norm=True)) for _ in range(2)]
    for est in runs:
        mx.random.seed(0)
        est.fit_batch(first)
        if est is runs[1]:
            est.gradients(second)
        est.trainer.step(8)
    assert_same_weights(*runs)
