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

from support import (
    Buckets,
    Dropout,
    Images,
    Lines,
    ScalesTheLoss,
    WithReplacement,
    call,
    cpus,
    gpus,
    ours,
    seed_all,
)

_FIRST = int(os.environ.get("RANDOM_RUNS_FROM", 0))
_FOUND_FAULTS = {80, 524, 839, 874, 1698, 1789, 1944, 1991}
_REACH_EVERY_PATH = {0, 1, 7, 12, 13, 25, 32, 87, 92, 97, 109}
_COUNT = int(os.environ.get("RANDOM_RUNS", 60))
SEEDS = sorted({*range(_FIRST, _FIRST + _COUNT), *_FOUND_FAULTS, *_REACH_EVERY_PATH})

BATCH, GPU_BATCH = 6, 8  # they split evenly among 1, 2 or 3 CPUs, and among 1, 2 or 4 GPUs
BATCHES, WORDS, EPOCHS = 6, 20, 3
SPARSE_OPTIMIZERS = ["sgd", "adam", "adagrad", "ftrl"]
OPTIMIZERS = [
    *SPARSE_OPTIMIZERS,
    *["nag", "rmsprop", "adadelta", "nadam", "signum", "ftml", "lamb", "dcasgd", "lars"],
]


class Shrunk(gluon.Parameter):
    """Its value is computed, as that of GluonNLP's weight drop is."""

    def data(self, ctx=None):
        return super().data(ctx) * (0.75 if mx.autograd.is_training() else 1)


class Halved(gluon.Parameter):
    """Its gradient is changed on its way to the trainer, as a pruning mask does."""

    def list_grad(self):
        return [grad * 0.5 for grad in super().list_grad()]


class Script:
    """`extras` allows what MXNet's estimator lacks. `amp` is that module, once it is turned on."""

    def __init__(self, seed, package, folder, extras, on_gpus=False, amp=None):
        self.package, self.folder, self.extras = package, str(folder), extras
        self.seed, self._random, self.choices = seed, random.Random(seed), {}
        seed_all(seed)
        self.layer = self.pick(
            "layer", "dense", "dense", "images", "embedding", "sparse grad", "sparse"
        )
        self.contexts = cpus(self.pick("contexts", 1, 1, 2, 3))
        self.batch, self.dtype, self.amp = BATCH, "float32", amp
        if on_gpus:
            self.contexts, self.batch = gpus(self.pick_apart("gpus", 1, 2, 4)), GPU_BATCH
            if amp is not None and self.layer.startswith("sparse"):  # AMP's casts are dense
                self.layer = "embedding"
            if amp is None and self.layer in ("dense", "embedding"):
                self.dtype = self.pick_apart("dtype", "float16", "float32")
        self.on_gpus, self.samples = on_gpus, self.batch * BATCHES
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
        """The fast paths that it must take, if it has no extras."""
        choices, is_sparse = self.choices, self.layer.startswith("sparse")
        paths = {"gather", "step", "evaluation"}
        keeps_generators = choices.get("static_shape") and choices["dropout"]
        is_subclassed = choices["oddity"] in ("value", "gradient")
        is_tied_apart = choices["oddity"] == "tied" and not choices["hybrid"]
        is_eager = is_sparse or is_subclassed or is_tied_apart or keeps_generators
        if is_eager or choices.get("synchronised"):
            paths = {"gather"}
        if self.layer == "images" and self.amp is not None:  # which replaces their operators
            paths.remove("gather")
        elif self.layer == "images":
            paths.add("table" if choices["image 2"] == (2, 2, 3) else "resizing")
            if choices.get("flips") and choices["image 1"] != (2, 2, 3):  # a flip, then a Resize
                paths.add("transforms")
        if choices.get("workers") and choices["processes"]:
            paths.add("worker processes")
        updates_in_own_store = (
            choices["kvstore"] == "object" and choices["update_on_kvstore"] is not False
        )
        is_eager_update = is_sparse or is_subclassed or updates_in_own_store
        # With the first layer frozen and the last in a second trainer, there may be none to update.
        trains_any = any(each.grad_req != "null" for each in self.est.trainer._params)
        if trains_any and not (is_eager_update or self.on_gpus):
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
                net.add(self._batch_norm())
            if self.maybe("dropout"):
                is_cudnns = self.on_gpus and not self.extras  # where a run has no seed
                net.add(Dropout(0.2) if is_cudnns else nn.Dropout(0.2))
                net[-1].hybridize(is_cudnns)
            oddities = [None] * 5 + ["value", "gradient", "tied"] * (self.amp is None)
            if self.pick_apart("oddity", *oddities) == "tied":
                net.add(first := nn.Dense(5, "tanh", in_units=5))
                net.add(nn.Dense(5, "tanh", in_units=5, params=first.params))
            net.add(
                nn.Dense(3, in_units=self.pick("last inputs", 0, 5) if self.layer == "dense" else 5)
            )
        if kind := {"value": Shrunk, "gradient": Halved}.get(self.choices["oddity"]):
            net[-1].weight.__class__ = kind
        if self.dtype != "float32":
            net.cast(self.dtype)
        net.initialize(mx.init.Xavier(), ctx=self.contexts)
        if self.maybe("hybrid", 2):
            is_static = self.on_gpus and self.pick_apart("static_shape", False, True)
            for block in net if self.layer == "sparse" else [net]:
                block.hybridize(static_alloc=is_static, static_shape=is_static)
        if self.maybe("frozen", 4):
            net[0].collect_params().setattr("grad_req", "null")
        return net

    def _batch_norm(self):
        """SyncBatchNorm has only float32, and on over two GPUs does not repeat its own sums."""
        may_wait = self.on_gpus and len(self.contexts) <= 2 and self.dtype == "float32"
        if may_wait and self.pick_apart("synchronised", False, True):
            return gluon.contrib.nn.SyncBatchNorm(5, num_devices=len(self.contexts))
        return nn.BatchNorm(in_channels=5)

    def _trainer(self, parameters):
        is_sparse = self.layer.startswith("sparse")
        names = SPARSE_OPTIMIZERS if is_sparse else OPTIMIZERS
        # Adamax divides 0 by 0 where a first gradient is zero, as for a row that no batch has used.
        all_move = self.layer == "dense" and not self.choices["dropout"]
        name = self.pick("optimizer", *names, *["adamax"] * all_move)
        settings = {"learning_rate": 0.05, "multi_precision": self.dtype == "float16"}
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
        if self.amp is None:
            return gluon.Trainer(parameters, name, settings, **options)
        store = options["kvstore"] or "device"  # the scaler sees only the first GPU's gradients
        trainer = gluon.Trainer(parameters, name, settings, store, update_on_kvstore=False)
        self.amp._loss_scaler = self.amp.LossScaler()  # every trainer would share one
        self.amp.init_trainer(trainer)
        return trainer

    def _estimator(self, seed):
        net, options = self._net(), {"seed": seed} if self.extras else {}
        parameters = list(net.collect_params().values())
        if self.maybe("second trainer", 5) and self.dtype == "float32" and self.amp is None:
            parameters, last = parameters[:-2], parameters[-2:]
            self.listed.append(self._stepping(gluon.Trainer(last, "adam", kvstore="local")))
        if self.maybe("own metrics", 2):
            options["train_metrics"] = [mx.metric.Accuracy(), mx.metric.Loss("error")]
            options["train_metrics"] += [metrics.ConfusionMatrix()] * self.extras
        if self.amp is not None and self.package is not ours:
            options["batch_processor"] = ScalesTheLoss(self.amp)
        if self.amp is not None and self.extras and self.choices["second trainer"]:
            trainer = [self._trainer(parameters[:-2]), gluon.Trainer(parameters[-2:], "adam")]
        else:
            trainer = self._trainer(parameters)
        loss = gluon.loss.SoftmaxCrossEntropyLoss()
        est = self.package.Estimator(net, loss, trainer=trainer, context=self.contexts, **options)
        est.logger.handlers[:] = [Lines()]
        return est

    def _stepping(self, trainer):
        return call("batch_end", lambda est, **_: trainer.step(self.batch), self.package, -1950)

    def _arrays(self, count, seed):
        rng = np.random.RandomState(seed)
        x = rng.randn(count, 3) if self.layer == "dense" else rng.randint(WORDS, size=(count, 3))
        return x.astype(self.dtype), x.argmax(axis=1).astype("float32")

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
        count = self.samples + 4 * (order == "rollover")
        dataset = self._dataset(count, 1)
        options = {
            "fixed": lambda: {},
            "shuffled": lambda: {"shuffle": True},
            "rollover": lambda: {"shuffle": True, "last_batch": "rollover"},
            "buckets": lambda: {"batch_sampler": Buckets(count, self.batch), "batch_size": None},
            "with replacement": lambda: {"sampler": WithReplacement(count)},
        }[order]()
        if self.layer != "images" and self.maybe("workers", 4):  # whose random flips would race
            options.update(num_workers=2, thread_pool=not self.pick_apart("processes", True, False))
        elif self.layer == "dense" and self.maybe("noise"):
            dataset = dataset.transform_first(lambda x: x + x.dtype.type(np.random.rand() / 9))
        return gluon.data.DataLoader(dataset, **{"batch_size": self.batch, **options})

    def _data(self):
        kinds = ["loader", *["wrapped", "function", "endless", "iterator", "list"] * self.extras]
        kinds = kinds[:2] if self.layer == "images" or self.dtype == "float16" else kinds
        kind, (x, y) = self.pick("data", "loader", "loader", *kinds), self._arrays(self.samples, 1)
        if kind == "loader":
            return self._loader()

        def shuffled():
            order = random.sample(range(self.samples), self.samples)
            for start in range(0, self.samples, self.batch):
                rows = np.random.permutation(order[start : start + self.batch])
                yield x[rows], y[rows]

        def endless():
            while True:
                yield from shuffled()

        source = {
            "wrapped": self._loader,
            "function": lambda: shuffled,
            "endless": lambda: endless if self.maybe("called", 2) else endless(),
            "iterator": lambda: mx.io.NDArrayIter(x, y, self.batch, shuffle=True),
            "list": lambda: list(shuffled()),
        }[kind]()
        lengths = [4, 7] + [None, None] * (kind != "endless")
        return ours.Batches(source, epoch_length=self.pick("epoch_length", *lengths))

    def _validation_data(self):
        dataset = self._dataset(2 * self.batch, 2)
        order = self.pick("validation order", "fixed", "shuffled", "buckets")
        if order == "buckets":
            return gluon.data.DataLoader(dataset, batch_sampler=Buckets(2 * self.batch, self.batch))
        return gluon.data.DataLoader(dataset, self.batch, shuffle=order == "shuffled")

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
