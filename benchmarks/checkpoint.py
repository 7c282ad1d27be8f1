"""How long saving a 100 MB model holds up the training loop, beside MXNet's handler."""

import os
import tempfile
import time

import common
import estimator

import mxnet as mx
import numpy as np
from mxnet import gluon
from mxnet.gluon.contrib import estimator as stock

PERIOD, SAVES = 20, 3
STEP_SECONDS = 0.05  # stands for a device's work, so that there is a second between saves


def timer(package, context, folder, **options):
    """Milliseconds that each save adds to a run, up to the run's last batch."""
    net = gluon.nn.Sequential()
    net.add(gluon.nn.Embedding(250_000, 100), gluon.nn.Dense(1, in_units=100))
    net[0].weight.grad_req = "null"  # a short, steady step, against which a save stands out
    net.initialize(ctx=context)
    trainer = gluon.Trainer(net.collect_params(), "sgd")
    est = package.Estimator(net, gluon.loss.L2Loss(), trainer=trainer, context=context)
    est.logger.handlers.clear()
    x = np.ones((4, 1), "float32")
    data = gluon.data.DataLoader(gluon.data.ArrayDataset(x, x), 4)
    marks = []

    def mark(*_):  # a hook, for a handler of our own would turn background saving off
        mx.nd.waitall()
        marks.append(time.perf_counter())
        time.sleep(STEP_SECONDS)

    net.register_forward_pre_hook(mark)

    def milliseconds_a_save():
        marks.clear()
        with tempfile.TemporaryDirectory(dir=folder) as run:
            saver = package.CheckpointHandler(
                run, epoch_period=None, batch_period=PERIOD, **options
            )
            est.fit(data, batches=PERIOD * (SAVES + 1) - 1, event_handlers=[saver])
            os.sync()  # or the next run would pay for what MXNet's left unwritten
        steps = np.diff(marks)
        # The steps after a save count too: a thread that syncs may slow them.
        undisturbed = np.median(steps[1 : PERIOD - 1])
        return (steps[PERIOD - 1 :] - undisturbed).sum() / SAVES * 1e3

    return milliseconds_a_save


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--folder", default=".", help="a folder on the disk to measure")
    options = parser.parse_args()
    context, targets = common.context_of(options), common.Targets()
    common.describe_machine(context)
    timers = {
        "MXNet (not synced)": timer(stock, context, options.folder),
        "ours": timer(estimator, context, options.folder),
        "ours, background=False": timer(estimator, context, options.folder, background=False),
    }
    times = common.interleaved(timers, options.rounds)
    ratios = {who: spent / times["MXNet (not synced)"] for who, spent in times.items()}
    common.header("Handler", "ms added by a save", "Ratio")
    for who, spent in times.items():
        common.row(who, f"{spent:.0f}", f"{ratios[who]:.2f}")
    targets.check(ratios["ours"] <= 1.5, "a save costs over 1.5 times MXNet's")
    targets.finish()


if __name__ == "__main__":
    main()
