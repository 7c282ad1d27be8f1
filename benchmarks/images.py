"""The usual Gluon script, on a vision data set with transforms, beside MXNet's estimator."""

import tempfile

import common
import fit

import mxnet as mx
import numpy as np
from mxnet import gluon
from mxnet.gluon import nn
from mxnet.gluon.data.vision import CIFAR10, FashionMNIST, transforms

SHAPES = {FashionMNIST: (28, 28, 1), CIFAR10: (32, 32, 3)}
BATCH, BATCHES = 128, 30


def lenet():
    sizes = ((6, 5), (16, 5))
    convolutions = [(nn.Conv2D(*size, activation="relu"), nn.MaxPool2D()) for size in sizes]
    dense = [nn.Dense(width, activation="relu") for width in (120, 84)]
    return fit.stack(*convolutions[0], *convolutions[1], *dense, nn.Dense(10))


def mlp():
    return fit.mlp(128, 10)


# name: (net, data set, transforms before ToTensor and Normalize, optimizer, the least ratio)
SCRIPTS = {
    "MLP, FashionMNIST": (mlp, FashionMNIST, list, "sgd", 6),
    "with Resize": (mlp, FashionMNIST, lambda: [transforms.Resize(32)], "sgd", 4),
    "with RandomFlipLeftRight": (
        mlp,
        FashionMNIST,
        lambda: [transforms.RandomFlipLeftRight()],
        "sgd",
        2.5,
    ),
    "MLP not hybridized, CIFAR10, Adam": (mlp, CIFAR10, list, "adam", 2.5),
    "LeNet, FashionMNIST": (lenet, FashionMNIST, list, "sgd", 1.6),
}


def with_random_pixels(kind):
    """MXNet's own class, with nothing downloaded. The time does not depend on the pixels."""

    def fill(dataset):
        rng, samples = np.random.RandomState(0), BATCH * BATCHES
        pixels = rng.randint(256, size=(samples, *SHAPES[kind]), dtype="uint8")
        dataset._data = mx.nd.array(pixels, dtype="uint8")
        dataset._label = rng.randint(10, size=samples).astype("int32")

    return type(kind.__name__, (kind,), {"_get_data": fill})(tempfile.gettempdir())


class Job(fit.Job):
    batches = BATCHES

    def __init__(self, package, script, context):
        make, kind, first, optimizer, _ = SCRIPTS[script]
        steps = transforms.Compose(
            [*first(), transforms.ToTensor(), transforms.Normalize(0.3, 0.35)]
        )
        dataset = with_random_pixels(kind).transform_first(steps)
        self.data = gluon.data.DataLoader(dataset, BATCH, shuffle=True)
        mx.random.seed(0)
        net = make()
        net.initialize(mx.init.Xavier(), ctx=context)
        net.hybridize("not hybridized" not in script)
        net(dataset[0][0].expand_dims(0).as_in_context(context))
        trainer = gluon.Trainer(net.collect_params(), optimizer, {"learning_rate": 0.01})
        loss = gluon.loss.SoftmaxCrossEntropyLoss()
        self.est = package.Estimator(net, loss, trainer=trainer, context=context)
        self.est.logger.handlers.clear()

    def fit(self, epochs=1):
        mx.random.seed(0)
        super().fit(epochs)


def main():
    options = common.parser(__doc__).parse_args()
    context, targets = common.context_of(options), common.Targets()
    common.describe_machine(context)
    common.header(
        "Script", "fit, ours (µs a batch)", "fit, MXNet", "fit", "target", "evaluate", "predict"
    )
    for script, (*_, least) in SCRIPTS.items():
        jobs = {who: Job(package, script, context) for who, package in fit.PACKAGES.items()}
        times = [
            common.interleaved(
                {who: job.timer(method) for who, job in jobs.items()}, options.rounds
            )
            for method in ("fit", "evaluate", "predict")
        ]
        ratios = [each["MXNet"] / each["ours"] for each in times]
        cells = [f"{ratio:.2f}x" for ratio in ratios]
        common.row(script, *(f"{x:,.0f}" for x in times[0].values()), cells[0], least, *cells[1:])
        if options.context == "cpu":
            targets.check(ratios[0] >= least, f"{script} is under {least}x")
            targets.check(jobs["ours"].weights() == jobs["MXNet"].weights(), f"{script} differs")
    targets.finish()


if __name__ == "__main__":
    main()
