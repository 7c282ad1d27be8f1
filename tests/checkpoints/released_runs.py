"""Runs with every kind of state. `format1_states/` holds what release f7a449c saved of them.

That release wrote the folder with `python released_runs.py FOLDER`. Do not write it again: add
another for a later format.
"""

import estimator  # noqa: I001

import sys
from pathlib import Path

import mxnet as mx
from gluonts.mx.trainer.learning_rate_scheduler import LearningRateReduction
from gluonts.mx.trainer.model_iteration_averaging import Alpha_Suffix, ModelIterationAveraging

from estimator import constraints, handlers, metrics
from estimator.adapters.gluonts import CallbackHandler
from estimator.description import describe

from support import Crash, CrashAt, arrays, build, loader, mlp

X, Y = arrays(30, classes=2)
EPOCHS, BROKEN_AFTER = 4, 12


def _classifier():
    names = "acc f1 mcc pcc ce nll_loss precision recall fbeta confusion_matrix loss"
    tracked = [
        *metrics.create(names.split()).metrics,
        metrics.TopKAccuracy(2),
        metrics.F1("pooled f1", average="micro"),
        metrics.Perplexity(None, from_logits=True),
        metrics.AUC(bins=16, from_logits=True),
        mx.metric.create(lambda label, pred: (label.sum(), len(label)), name="mean label"),
    ]
    for each in tracked[4:6]:
        each.from_logits = True
    est = build(net=mlp(True, True, outputs=2), contexts=2, train_metrics=tracked, seed=0)
    train, val = (
        loader(X, Y, sampler=estimator.ShardedSampler(30, est.trainer, shuffle=True), **options)
        for options in ({"batch_size": 7, "last_batch": "rollover"}, {})
    )
    listed = [
        handlers.GradientUpdateHandler(accumulate=3, skip_nonfinite=True),
        handlers.EarlyStoppingHandler("validation loss", patience=9, restore_best=True),
        handlers.ReduceLROnPlateauHandler(
            "validation loss", patience=3, min_delta=9, factor=0.5, restore_best=True
        ),
        handlers.ThresholdHandler("validation accuracy", 2),
        handlers.TimeLimitHandler(3600),
        handlers.WeightAveragingHandler(eta=1),
        handlers.ConstraintHandler(constraints.MaxNorm(1)),
        handlers.LoggingHandler(2, est.train_metrics),
    ]
    return est, train, val, listed


def _regressor():
    tracked = [
        *metrics.create(["mae", "mse", "rmse", "pearsonr", "r2", "cos_sim", "mpd"]).metrics,
        metrics.PearsonCorrelation("pooled pearsonr", average="micro"),
        metrics.BinaryAccuracy(),
    ]
    est = build(loss=mx.gluon.loss.L2Loss(), optimizer="adam", train_metrics=tracked, seed=0)
    labels = (X[:, :3] > 0).astype("float32")
    train = estimator.Batches(mx.io.NDArrayIter(X, labels, 8, shuffle=True), epoch_length=5)
    callbacks = [
        LearningRateReduction("min", patience=0, base_lr=0.1, decay_factor=0.5),
        ModelIterationAveraging(Alpha_Suffix(epochs=EPOCHS, alpha=0.9)),
    ]
    return est, train, loader(X, labels), [CallbackHandler(callbacks)]


RUNS = {"classifier": _classifier, "regressor": _regressor}


def fit(name, folder, *extra):
    with mx.name.NameManager():  # GluonTS keeps its averages under the layers' numbered names
        est, train, val, listed = RUNS[name]()
    saver = handlers.CheckpointHandler(
        folder,
        monitor="validation loss",
        keep_best=1,
        batch_period=BROKEN_AFTER,
        epoch_period=None,
        resume_from_checkpoint=True,
    )
    est.fit(train, val, EPOCHS, [saver, *listed, *extra])
    return est, listed


if __name__ == "__main__":
    import contextlib
    import tempfile

    for name in RUNS:
        folder = Path(sys.argv[1], name)
        with contextlib.suppress(Crash):
            fit(name, folder, CrashAt(BROKEN_AFTER))
        est, listed = fit(name, tempfile.mkdtemp())
        est.history.to_json(folder / "unbroken.json")
        est.history.to_csv(folder / "unbroken.csv")
        estimator.weights.save(est.net, folder / "unbroken.npz")
        (folder / "description.json").write_text(describe(est, listed))
