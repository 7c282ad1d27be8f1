import json
from datetime import timedelta

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon

from estimator import constraints, handlers
from estimator.description import describe, rebuild, register

from support import assert_same_weights, build, cpus, loader, mlp, ours, seed_all

LOSS = gluon.loss.SoftmaxCrossEntropyLoss()


@register
class Shrink(ours.EpochEnd):
    def __init__(self, by, **more):
        self.by = by

    def epoch_end(self, est, *args, **kwargs):
        est.trainer.optimizer.wd *= self.by


def test_a_rebuilt_run_trains_to_the_same_weights(tmp_path):
    schedule = mx.lr_scheduler.MultiFactorScheduler([3, 6], 0.5, warmup_steps=2, base_lr=0.1)
    metrics = [mx.metric.TopKAccuracy(2), ours.metrics.Recall(average="macro")]
    est = build(
        optimizer="adam",
        settings={"lr_scheduler": schedule, "wd": 0.1, "beta1": 0.8},
        contexts=2,
        train_metrics=metrics,
    )
    saver = handlers.CheckpointHandler(tmp_path, monitor=est.val_metrics[1], keep_best=2)
    listed = [
        saver,
        handlers.CheckpointAveragingHandler(saver),
        handlers.GradientUpdateHandler(accumulate=2, clip_norm=0.5),
        handlers.ConstraintHandler(constraints.Mask(np.arange(6) % 2), r"^0\.weight"),
        handlers.TimeLimitHandler(timedelta(hours=1)),
        handlers.LoggingHandler(2, est.train_metrics, np.inf),
        Shrink(0.5, note={"a": (1, 2)}),
    ]
    text = describe(est, listed)
    assert json.loads(text, parse_constant=pytest.fail)["not_described"] == {}
    history = est.fit(loader(), loader(), 3, listed)
    seed_all(0)
    again, rebuilt = rebuild(text, mlp(), LOSS, context=cpus(2), initializer=mx.init.Xavier())
    assert describe(again, rebuilt[:2]).count("keep_best") == 1
    assert again.fit(loader(), loader(), 3, rebuilt) == history
    assert_same_weights(est, again)


@pytest.mark.parametrize("name", sorted(set(mx.optimizer.Optimizer.opt_registry) - {"test"}))
def test_every_optimizer_keeps_its_settings(name):
    est = build(optimizer=name, settings={"clip_gradient": 3.0, "rescale_grad": 0.5})
    rebuilt = rebuild(describe(est), mlp(), LOSS)[0].trainer.optimizer
    numbers = {
        key: x for key, x in vars(est.trainer.optimizer).items() if isinstance(x, (int, float))
    }
    assert {key: getattr(rebuilt, key) for key in numbers} == numbers


def test_what_cannot_be_described_is_listed_and_can_be_supplied():
    est = build()
    listed = [
        handlers.ScheduleHandler("wd", abs),
        handlers.ValidationHandler(loader(), est.evaluate),
        handlers.on("epoch_end")(lambda: 1),
        type("Mine", (Shrink,), {})(2),
    ]
    text = describe(est, listed)
    assert json.loads(text)["not_described"] == {
        "handlers[0].schedule": "a function",
        "handlers[1].val_data": "a DataLoader, which is not a registered class",
        "handlers[2]": "a function",
        "handlers[3]": "a Mine, which is not a registered class",
    }
    with pytest.raises(ValueError, match=r"supply=\{'handlers\[0\].schedule'"):
        rebuild(text, mlp(), LOSS)
    supply = dict(zip(json.loads(text)["not_described"], [abs, loader(), *listed[2:]]))
    again, rebuilt = rebuild(text, mlp(), LOSS, supply=supply)
    assert len(again.fit(loader(), None, 2, rebuilt)["validation loss"]) == 2


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"Shrink"', '"os.system"', "names 'os.system', which is not among"),
        ('"by"', '"bye"', "missing 1 required"),
        ('"format": 1', '"format": 2', "newer"),
        ('"optimizer"', '"optimiser"', "lacks 'optimizer'"),
        ("{", "", "cannot be rebuilt"),
    ],
)
def test_only_registered_classes_are_built_and_mistakes_are_named(old, new, message):
    with pytest.raises(ValueError, match=message):
        rebuild(describe(build(), Shrink(2)).replace(old, new), mlp(), LOSS)


def test_a_trainer_of_some_parameters_is_rebuilt_for_those():
    est = build()
    est.trainer = gluon.Trainer(est.net[1].collect_params(), "sgd")
    again, _ = rebuild(describe(est), mlp(), LOSS)
    assert set(again.trainer._params) == set(again.net[1].collect_params().values())
