"""Parameters that compute their value or their gradient, against a linear model in numpy."""

from functools import partial

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon

import estimator as ours
from estimator.handlers import CheckpointAveragingHandler
from tests.support import Crash, CrashAt, call, cpus, gpus, loader

RATE, BATCH = 0.1, 4
MASK = np.array([[0.5, 0, 2]], "float32")
START = np.array([[0.3, -0.2, 0.1]], "float32")
X, Y = np.split(np.random.RandomState(0).normal(size=(16, 4)).astype("float32"), [3], axis=1)


def masked_copies(parameter):
    return [x * mx.nd.array(MASK, x.context) for x in gluon.Parameter.list_grad(parameter)]


class Masked(gluon.Parameter):
    list_grad = masked_copies

    def grad(self, ctx=None):
        return super().grad(ctx) * 1


class MaskedInPlace(gluon.Parameter):
    def list_grad(self):
        for grad in super().list_grad():
            grad *= mx.nd.array(MASK, grad.context)
        return super().list_grad()


class Doubled(gluon.Parameter):
    def data(self, ctx=None):
        return super().data(ctx) * 2


def build(kind, contexts=None):
    net = gluon.nn.Dense(1, in_units=3, use_bias=False)
    if kind == "patched":
        net.weight.list_grad = partial(masked_copies, net.weight)
    else:
        net.weight.__class__ = kind
    contexts = contexts or cpus(1)
    net.initialize(mx.init.Constant(mx.nd.array(START)), contexts)
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": RATE})
    return ours.Estimator(net, gluon.loss.L2Loss(), trainer=trainer, context=contexts)


def by_hand(size, limit=np.inf, epochs=1, weights=START):
    for start in [*range(0, len(X), size)] * epochs:
        x, y = X[start : start + size], Y[start : start + size]
        gradient = MASK * ((x @ weights.T - y).T @ x) / len(x)
        weights = weights - RATE * gradient * min(1, limit / np.linalg.norm(gradient))
    return weights


def fit(est, *handlers, epochs=1, batch_size=BATCH):
    est.fit(loader(X, Y, batch_size=batch_size), None, epochs, list(handlers))
    return est


def assert_stores(est, expected):
    for array in est.net.weight.list_data():
        np.testing.assert_allclose(array.asnumpy(), expected, rtol=1e-5, atol=1e-6)


every_kind = pytest.mark.parametrize("kind", [Masked, MaskedInPlace, "patched"])
PLACES = [(cpus, 1), (cpus, 2), pytest.param(gpus, 2, marks=pytest.mark.gpu)]


@every_kind
@pytest.mark.parametrize(("devices", "count"), PLACES)
@pytest.mark.parametrize(
    ("options", "size", "limit"),
    [
        ({"accumulate": 2}, 2 * BATCH, np.inf),
        ({"clip_norm": 0.2}, BATCH, 0.2),
        ({"accumulate": 3, "clip_global_norm": 0.2}, 3 * BATCH, 0.2),
        ({"skip_nonfinite": True}, BATCH, np.inf),
        ({"ignore_stale_grad": True}, BATCH, np.inf),
    ],
)
def test_the_optimizer_gets_the_computed_gradient_once(kind, devices, count, options, size, limit):
    est = fit(build(kind, devices(count)), ours.GradientUpdateHandler(**options))
    assert_stores(est, by_hand(size, limit))
    assert_stores(fit(est), by_hand(BATCH, weights=by_hand(size, limit)))


def test_clipping_on_each_device_gets_the_sum_of_the_computed_gradients():
    est = build(Masked, cpus(2))
    settings = {"learning_rate": RATE}
    est.trainer = gluon.Trainer(est.net.collect_params(), "sgd", settings, update_on_kvstore=False)
    assert_stores(fit(est, ours.GradientUpdateHandler(clip_norm=0.2)), by_hand(BATCH, 0.2))


def test_a_device_without_samples_adds_no_old_gradient():
    assert_stores(fit(build(Masked, cpus(2)), batch_size=5), by_hand(5))


@pytest.mark.parametrize("steps", [1, 4, 6])
def test_accumulated_gradients_survive_a_resume(steps, tmp_path):
    def handlers():
        saves = ours.CheckpointHandler(str(tmp_path), batch_period=1, resume_from_checkpoint=True)
        return ours.GradientUpdateHandler(accumulate=5), saves

    with pytest.raises(Crash):
        fit(build(Masked), *handlers(), CrashAt(steps), epochs=2)
    assert_stores(fit(build(Masked), *handlers(), epochs=2), by_hand(len(X), epochs=2))


def fit_and_record(est, *handlers):
    """The stored weights at the end of each of two epochs."""
    seen = []
    record = call("epoch_end", lambda est: seen.append(est.net.weight.list_data()[0].asnumpy()))
    fit(est, record, *handlers, epochs=2)
    return seen


@pytest.mark.parametrize("which", ["best", "latest"])
@pytest.mark.parametrize("optimizer", [True, False])
def test_a_checkpoint_gives_back_the_stored_value(which, optimizer, tmp_path):
    saves = ours.CheckpointHandler(str(tmp_path), monitor="training loss", save_best=True)
    seen = fit_and_record(build(Doubled), saves)
    expected = seen[0 if which == "best" else 1]  # the loss rises in the second epoch
    est = build(Doubled)
    est.load_checkpoint(tmp_path, which=which, optimizer=optimizer)
    assert_stores(est, expected)
    plain = build(gluon.Parameter)  # it gets the value that was in effect, as from MXNet's file
    plain.load_checkpoint(tmp_path, which=which, optimizer=optimizer)
    assert_stores(plain, 2 * expected)


def test_checkpoints_are_averaged_by_their_stored_values(tmp_path):
    est = build(Doubled)
    saves = ours.CheckpointHandler(str(tmp_path), monitor="training loss", keep_best=2)
    seen = fit_and_record(est, saves, CheckpointAveragingHandler(saves))
    assert_stores(est, np.mean(seen, axis=0))


def test_the_best_weights_are_stored_values():
    est = build(Doubled)
    stopping = ours.EarlyStoppingHandler("training loss", patience=5, restore_best=True)
    seen = fit_and_record(est, stopping)
    assert_stores(est, seen[0])
