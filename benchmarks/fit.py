"""Whole runs beside MXNet's estimator: time, peak memory, and that the weights are the same."""

import contextlib
import resource
import subprocess
import sys
import time

import common
import estimator

import mxnet as mx
import numpy as np
from mxnet import gluon
from mxnet.gluon import nn
from mxnet.gluon.contrib import estimator as stock

PACKAGES = {"ours": estimator, "MXNet": stock}


def stack(*layers):
    net = nn.HybridSequential()
    net.add(*layers)
    return net


def mlp(hidden, classes):
    return stack(nn.Dense(hidden, activation="relu"), nn.Dense(classes))


def convolutions():
    layers = [(nn.Conv2D(width, 3, activation="relu"), nn.MaxPool2D()) for width in (16, 32)]
    return stack(*layers[0], *layers[1], nn.Dense(10))


def lstm():
    return stack(
        nn.Embedding(500, 64),
        gluon.rnn.LSTM(128, layout="NTC", input_size=64),
        nn.Dense(500, flatten=False),
    )


def resnet():
    return gluon.model_zoo.vision.resnet18_v1(classes=10)


# name: (net, shape of a sample, classes, batch size, batches, the least ratio to MXNet)
MODELS = {
    "MLP 64-64-10": (lambda: mlp(64, 10), (64,), 10, 32, 400, 1.8),
    "MLP 784-128-10": (lambda: mlp(128, 10), (784,), 10, 128, 200, 1.8),
    "MLP 64-64-1000, top-5": (lambda: mlp(64, 1000), (64,), 1000, 256, 60, 1.8),
    "two convolutions": (convolutions, (1, 28, 28), 10, 64, 40, 1.0),
    "ResNet-18": (resnet, (3, 32, 32), 10, 16, 8, 1.0),
    "LSTM language model": (lstm, (20,), 500, 32, 30, 1.0),
}


class Job:
    def __init__(self, package, model, context, as_ndarray=False, optimizer="sgd"):
        make, shape, classes, batch, self.batches, _ = MODELS[model]
        rng, samples = np.random.RandomState(0), batch * self.batches
        x = rng.rand(samples, *shape).astype("float32")
        y = rng.randint(classes, size=samples).astype("float32")
        if make is lstm:
            x = np.floor(x * classes)
            y = np.roll(x, 1, axis=1)
        fields = map(mx.nd.array, (x, y)) if as_ndarray else (x, y)
        self.data = gluon.data.DataLoader(gluon.data.ArrayDataset(*fields), batch, shuffle=True)
        mx.random.seed(0)
        net = make()
        net.initialize(mx.init.Xavier(), ctx=context)
        net.hybridize()
        net(mx.nd.array(x[:batch], context))
        metrics = [mx.metric.Accuracy(axis=-1), mx.metric.Loss()]
        metrics += [mx.metric.TopKAccuracy(5)] * ("top-5" in model)
        trainer = gluon.Trainer(net.collect_params(), optimizer, {"learning_rate": 0.01})
        loss = gluon.loss.SoftmaxCrossEntropyLoss()
        self.est = package.Estimator(net, loss, metrics, trainer=trainer, context=context)
        self.est.logger.handlers.clear()

    def fit(self, epochs=1):
        self.est.fit(self.data, epochs=epochs)

    def evaluate(self):
        self.est.evaluate(self.data)

    def predict(self):
        if hasattr(self.est, "predict"):
            return self.est.predict(self.data)
        # MXNet's estimator has none, so this is the loop that its users write.
        context = self.est.context[0]
        return mx.nd.concat(*(self.est.net(x.as_in_context(context)) for x, _ in self.data), dim=0)

    def timer(self, method):
        def microseconds_a_batch():
            np.random.seed(0)
            start = time.perf_counter()
            getattr(self, method)()
            mx.nd.waitall()
            return (time.perf_counter() - start) / self.batches * 1e6

        return microseconds_a_batch

    def weights(self):
        return [p.data().asnumpy().tobytes() for p in self.est.net.collect_params().values()]


def compare_times(options, context, targets):
    common.header(
        "Model",
        "Data",
        "Optimizer",
        "fit, ours (µs a batch)",
        "fit, MXNet",
        "fit",
        "evaluate",
        "predict",
    )
    for model in options.models:
        least = MODELS[model][-1]
        variants = [(False, "sgd"), (True, "sgd"), (False, "adam")]
        for as_ndarray, optimizer in variants if least > 1 else variants[:1]:
            jobs = {
                who: Job(x, model, context, as_ndarray, optimizer) for who, x in PACKAGES.items()
            }
            times = [
                common.interleaved(
                    {who: job.timer(method) for who, job in jobs.items()}, options.rounds
                )
                for method in ("fit", "evaluate", "predict")
            ]
            ratios = [each["MXNet"] / each["ours"] for each in times]
            cells = [f"{times[0][who]:,.0f}" for who in PACKAGES] + [f"{x:.2f}x" for x in ratios]
            common.row(model, "NDArray" if as_ndarray else "numpy", optimizer, *cells)
            if options.context == "cpu":
                targets.check(min(ratios[:2]) >= least, f"{model} is under {least}x")
                targets.check(jobs["ours"].weights() == jobs["MXNet"].weights(), f"{model} differs")


def compare_memory(options, targets):
    print()
    common.header("Model", "Peak MB, MXNet", "ours", "ours, ten times the batches")
    for model in options.models:
        peaks = []
        for who, epochs in (("MXNet", 2), ("ours", 2), ("ours", 20)):
            arguments = [
                "--context",
                options.context,
                "--models",
                model,
                "--peak",
                who,
                str(epochs),
            ]
            peaks.append(float(subprocess.check_output([sys.executable, __file__, *arguments])))
        common.row(model, *(f"{peak:.0f}" for peak in peaks))
        targets.check(peaks[1] <= 1.1 * peaks[0], f"{model} takes over 10% more memory")
        targets.check(peaks[2] <= 1.05 * peaks[1], f"{model}'s memory grows")


def peak_megabytes():
    # ru_maxrss would start from the peak of the process that launched this one.
    try:
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if "VmHWM" in line) / 1024
    except FileNotFoundError:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--no-memory", action="store_true")
    parser.add_argument(
        "--peak", nargs=2, metavar=("WHO", "EPOCHS"), help="print one run's peak MB"
    )
    options = parser.parse_args()
    context, targets = common.context_of(options), common.Targets()
    if options.peak:
        job = Job(PACKAGES[options.peak[0]], options.models[0], context)
        with contextlib.suppress(OSError), open("/proc/self/clear_refs", "w") as reset:
            reset.write("5")  # forget the peak of making the data
        job.fit(int(options.peak[1]))
        print(peak_megabytes())
        return
    common.describe_machine(context)
    compare_times(options, context, targets)
    if not options.no_memory:
        compare_memory(options, targets)
    targets.finish()


if __name__ == "__main__":
    main()
