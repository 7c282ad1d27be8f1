"""Seeded random training scripts. Faults come from combinations, so these range over them.

A script is drawn afresh from its seed for each run, as a new process would build it. RANDOM_RUNS
says how many seeds the tests take, and RANDOM_RUNS_FROM the first.
"""

import os
import random

import mxnet as mx
import numpy as np
from mxnet import gluon
from mxnet.gluon import nn
from mxnet.gluon.data.vision import transforms

from estimator import constraints, handlers, metrics

from support import Buckets, Images, Lines, WithReplacement, call, cpus, ours, seed_all

_FIRST = int(os.environ.get("RANDOM_RUNS_FROM", 0))
_FOUND_FAULTS = {524, 839, 874, 1789, 1991}
_REACH_EVERY_PATH = {0, 1, 7, 12, 13, 25, 32, 87, 97, 109}
_COUNT = int(os.environ.get("RANDOM_RUNS", 60))
SEEDS = sorted({*range(_FIRST, _FIRST + _COUNT), *_FOUND_FAULTS, *_REACH_EVERY_PATH})

SAMPLES, BATCH, WORDS, EPOCHS = 36, 6, 20, 3  # a batch splits evenly among 1, 2 or 3 devices
SPARSE_OPTIMIZERS = ["sgd", "adam", "adagrad", "ftrl"]
OPTIMIZERS = [
    *SPARSE_OPTIMIZERS,
    *["nag", "rmsprop", "adadelta", "nadam", "signum", "ftml", "lamb", "dcasgd", "lars"],
]


class Script:
    """`extras` allows what MXNet's estimator lacks."""

    def __init__(self, seed, package, folder, extras):
        self.package, self.folder, self.extras = package, str(folder), extras
        self.seed, self._random, self.choices = seed, random.Random(seed), {}
        seed_all(seed)
        self.layer = self.pick(
            "layer", "dense", "dense", "images", "embedding", "sparse grad", "sparse"
        )
        self.contexts = cpus(self.pick("contexts", 1, 1, 2, 3))
        self.listed = []
        self.est = self._estimator(seed)
        self.train, self.val = self._data(), self._validation_data()
        self._add_common_handlers()
        if extras:
            self._add_our_handlers()
        self.limit = self.pick("limit", {"epochs": EPOCHS}, {"epochs": EPOCHS}, {"batches": 16})

    def pick(self, name, *options):
        self.choices[name] = self._random.choice(options)
        return self.choices[name]

    def maybe(self, name, one_in=3):
        return self.pick(name, True, *[False] * (one_in - 1))

    def fit(self, *more):
        self.est.fit(self.train, self.val, event_handlers=[*self.listed, *more], **self.limit)
        return self

    def paths(self):
        """The shortcuts that it must take, if it has no extras."""
        choices, is_sparse = self.choices, self.layer.startswith("sparse")
        paths = {"gather"} | (set() if is_sparse else {"step", "evaluation"})
        if self.layer == "images":
            paths.add("table" if choices["image 2"] == (2, 2, 3) else "transforms")
        if choices.get("workers") and choices["processes"]:
            paths.add("worker processes")
        has_store = choices["kvstore"] == "object" or (choices["kvstore"] and self.contexts[1:])
        if not (is_sparse or (has_store and choices["update_on_kvstore"] is not False)):
            has_momentum = bool(choices.get("momentum"))
            operators = {
                "sgd": "multi_sgd_mom_update" if has_momentum else "multi_sgd_update",
                "nag": "nag_mom_update" if has_momentum else "sgd_update",
                "adam": "adam_update",
                "rmsprop": "rmspropalex_update" if choices.get("centered") else "rmsprop_update",
            }
            paths |= {operators[name] for name in operators.keys() & {choices["optimizer"]}}
        return paths

    def pick_apart(self, name, *options):
        """From a generator of its own, so that the seeds which found faults keep their scripts."""
        self.choices[name] = random.Random(f"{self.seed} {name}").choice(options)
        return self.choices[name]

    def _net(self):
        net = nn.Sequential() if self.layer == "sparse" else nn.HybridSequential()
        with net.name_scope():
            if self.layer == "sparse":
                net.add(gluon.contrib.nn.SparseEmbedding(WORDS, 2))
            elif self.layer not in ("dense", "images"):
                net.add(nn.Embedding(WORDS, 2, sparse_grad=self.layer == "sparse grad"))
            net.add(nn.Dense(5, "tanh", in_units={"dense": 3, "images": 12}.get(self.layer, 6)))
            if self.maybe("batch norm"):
                net.add(nn.BatchNorm(in_channels=5))
            if self.maybe("dropout"):
                net.add(nn.Dropout(0.2))
            net.add(
                nn.Dense(3, in_units=self.pick("last inputs", 0, 5) if self.layer == "dense" else 5)
            )
        net.initialize(mx.init.Xavier(), ctx=self.contexts)
        if self.maybe("hybrid", 2):
            for block in net if self.layer == "sparse" else [net]:
                block.hybridize()
        if self.maybe("frozen", 4):
            net[0].collect_params().setattr("grad_req", "null")
        return net

    def _trainer(self, parameters):
        is_sparse = self.layer.startswith("sparse")
        names = SPARSE_OPTIMIZERS if is_sparse else OPTIMIZERS
        # Adamax divides 0 by 0 where a first gradient is zero, as for a row that no batch has used.
        all_move = self.layer == "dense" and not self.choices["dropout"]
        name = self.pick("optimizer", *names, *["adamax"] * all_move)
        settings = {"learning_rate": 0.05}
        if name in ("sgd", "nag"):
            settings["momentum"] = self.pick("momentum", 0.0, 0.9)
        if name == "rmsprop":
            settings["centered"] = self.pick_apart("centered", False, True)
        if not is_sparse and self.maybe("wd"):
            settings["wd"] = 0.01
        if self.maybe("scheduler"):
            settings["lr_scheduler"] = mx.lr_scheduler.FactorScheduler(4, 0.7, base_lr=0.05)
        store = self.pick(
            "kvstore", "device", "local", "object", *[None] * (self.layer != "sparse")
        )
        has_store = store == "object" or (store and len(self.contexts) > 1)
        where = [None] if self.layer == "sparse" else [None, False, *[True] * bool(has_store)]
        options = {
            "kvstore": mx.kv.create("local") if store == "object" else store,
            "update_on_kvstore": self.pick("update_on_kvstore", *where),
        }
        return gluon.Trainer(parameters, name, settings, **options)

    def _estimator(self, seed):
        net, options = self._net(), {"seed": seed} if self.extras else {}
        parameters = list(net.collect_params().values())
        if self.maybe("second trainer", 5):
            parameters, last = parameters[:-2], parameters[-2:]
            self.listed.append(self._stepping(gluon.Trainer(last, "adam", kvstore="local")))
        if self.maybe("own metrics", 2):
            options["train_metrics"] = [mx.metric.Accuracy(), mx.metric.Loss("error")]
            options["train_metrics"] += [metrics.ConfusionMatrix()] * self.extras
        loss, trainer = gluon.loss.SoftmaxCrossEntropyLoss(), self._trainer(parameters)
        est = self.package.Estimator(net, loss, trainer=trainer, context=self.contexts, **options)
        est.logger.handlers[:] = [Lines()]
        return est

    def _stepping(self, trainer):
        return call("batch_end", lambda est, **_: trainer.step(BATCH), self.package, -1950)

    def _arrays(self, count, seed):
        rng = np.random.RandomState(seed)
        x = rng.randn(count, 3) if self.layer == "dense" else rng.randint(WORDS, size=(count, 3))
        return x.astype("float32"), x.argmax(axis=1).astype("float32")

    def _dataset(self, count, seed):
        if self.layer != "images":
            return gluon.data.ArrayDataset(*self._arrays(count, seed))
        steps = [transforms.ToTensor(), transforms.Normalize(0.5, 0.3)]
        shape = self.pick(f"image {seed}", (2, 2, 3), (8, 6, 3))
        steps[:0] = [transforms.Resize(2)] * (shape[0] > 2)
        steps[:0] = [transforms.RandomFlipLeftRight()] * (seed == 1 and self.maybe("flips", 2))
        return Images(count + 2, shape, seed).take(count).transform_first(transforms.Compose(steps))

    def _loader(self):
        order = self.pick("order", "fixed", "shuffled", "rollover", "buckets", "with replacement")
        count = SAMPLES + 4 * (order == "rollover")
        dataset = self._dataset(count, 1)
        options = {
            "fixed": lambda: {},
            "shuffled": lambda: {"shuffle": True},
            "rollover": lambda: {"shuffle": True, "last_batch": "rollover"},
            "buckets": lambda: {"batch_sampler": Buckets(count, BATCH), "batch_size": None},
            "with replacement": lambda: {"sampler": WithReplacement(count)},
        }[order]()
        if self.layer != "images" and self.maybe("workers", 4):  # whose random flips would race
            options.update(num_workers=2, thread_pool=not self.pick_apart("processes", True, False))
        elif self.layer == "dense" and self.maybe("noise"):
            dataset = dataset.transform_first(lambda x: x + np.float32(np.random.rand() / 9))
        return gluon.data.DataLoader(dataset, **{"batch_size": BATCH, **options})

    def _data(self):
        kinds = ["loader", *["wrapped", "function", "endless", "iterator", "list"] * self.extras]
        kinds = kinds[:2] if self.layer == "images" else kinds
        kind, (x, y) = self.pick("data", "loader", "loader", *kinds), self._arrays(SAMPLES, 1)
        if kind == "loader":
            return self._loader()

        def shuffled():
            order = random.sample(range(SAMPLES), SAMPLES)
            for start in range(0, SAMPLES, BATCH):
                rows = np.random.permutation(order[start : start + BATCH])
                yield x[rows], y[rows]

        def endless():
            while True:
                yield from shuffled()

        source = {
            "wrapped": self._loader,
            "function": lambda: shuffled,
            "endless": lambda: endless if self.maybe("called", 2) else endless(),
            "iterator": lambda: mx.io.NDArrayIter(x, y, BATCH, shuffle=True),
            "list": lambda: list(shuffled()),
        }[kind]()
        lengths = [4, 7] + [None, None] * (kind != "endless")
        return ours.Batches(source, epoch_length=self.pick("epoch_length", *lengths))

    def _validation_data(self):
        dataset = self._dataset(12, 2)
        order = self.pick("validation order", "fixed", "shuffled", "buckets")
        if order == "buckets":
            return gluon.data.DataLoader(dataset, batch_sampler=Buckets(12, BATCH))
        return gluon.data.DataLoader(dataset, BATCH, shuffle=order == "shuffled")

    def _add_common_handlers(self):
        package, est = self.package, self.est
        self.monitor = next(x for x in est.val_metrics if isinstance(x, mx.metric.Loss))
        validating = self.pick(
            "validation periods", (1, None), (1, None), (1, 2), (None, 4), (2, 5)
        )
        self.listed.append(package.ValidationHandler(self.val, est.evaluate, *validating))
        saving = self.pick("saving periods", (1, None), (1, 1), (None, 2), (1, 5), (2, 3))
        options = {"epoch_period": saving[0], "batch_period": saving[1]}
        if self.extras:
            options.update(monitor=self.monitor, save_best=True, resume_from_checkpoint=True)
            options.update(keep_best=self.pick("keep_best", None, None, 2))
        # Stock's saves of sparse weights are often corrupt, but it does not read them.
        self.saver = package.CheckpointHandler(self.folder, max_checkpoints=2, **options)
        self.listed.append(self.saver)
        if validating[0] == 1 and self.maybe("early stopping", 4):
            stopping = {"restore_best": True} if self.extras else {}
            self.listed.append(package.EarlyStoppingHandler(self.monitor, 0, 2, "min", **stopping))
        if self.maybe("log"):
            self.listed.append(package.LoggingHandler(2, est.train_metrics))
        if self.maybe("reset_local", 4):
            self.listed.append(call("batch_end", _reset_local, package, 10))

    def _add_our_handlers(self):
        has_scheduler = self.choices["scheduler"]
        update = {
            "accumulate": self.pick("accumulate", 1, 1, 2, 4),
            "clip_global_norm": self.pick("clip", None, None, 0.3),
            "skip_nonfinite": self.maybe("skip_nonfinite", 5),
            "ignore_stale_grad": self.maybe("ignore_stale_grad", 5),
        }
        self.listed.append(handlers.GradientUpdateHandler(**update))
        optional = {
            "average": lambda: handlers.WeightAveragingHandler(decay=0.8, debias=True),
            "constraint": lambda: handlers.ConstraintHandler(constraints.MaxNorm(0.9)),
            "statistics": lambda: handlers.StatisticsHandler(batch_period=4),
            "nan": lambda: handlers.TerminateOnNaNHandler(parameters=True, metrics=True),
            "draws": lambda: handlers.on("batch_end", 2)(
                lambda: random.random() + np.random.rand()
            ),
            "thaw": lambda: handlers.on("epoch_end", priority=5)(_thaw),
            "clip_gradient": lambda: handlers.on("epoch_end", priority=5)(_toggle_clipping),
        }
        if not has_scheduler:
            optional["plateau"] = lambda: handlers.ReduceLROnPlateauHandler(
                self.monitor, factor=0.5, patience=1, min_delta=0.05, restore_best=True
            )
        self.listed += [make() for name, make in optional.items() if self.maybe(name, 4)]


def _reset_local(est, **_):
    if est.train_metrics[0].num_inst >= 4 * BATCH:
        for metric in est.train_metrics:
            metric.reset_local()


def _thaw(est):
    est.net[0].collect_params().setattr("grad_req", "write")


def _toggle_clipping(est):
    optimizer = est.trainer.optimizer
    optimizer.clip_gradient = None if optimizer.clip_gradient else 0.05
