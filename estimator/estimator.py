"""`Estimator`: checks its arguments, picks the defaults, and starts the loop."""

from __future__ import annotations

import copy
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, cast

from . import _checks
from ._checkpoints import lookup
from ._checks import warn
from ._distributed.workers import Workers, workers_for
from ._export.onnx import export_onnx
from ._export.symbol import export
from ._loop.attributes import HistoryAttribute, TrainersAttribute
from ._loop.errors import errors_explained
from ._loop.evaluate import evaluate
from ._loop.explain import explain
from ._loop.find_lr import find_lr, rates_between
from ._loop.fit import fit
from ._loop.lockstep import lockstep_for
from ._loop.predict import Prediction, Predictor
from ._loop.range_test import RangeTest
from ._loop.summary import summary
from ._mxnet import Array, Batch, Block, Context, Data, Handler, Metric, Trainer, generators, mx
from ._mxnet.blocks import is_mxnets_loss
from ._mxnet.branches import watch_traces
from ._mxnet.file_readers import watch_readers
from ._mxnet.loss_scaling import scaler_lent
from ._mxnet.parameters import arrays_of, is_deferred, trained_by, trainers_of
from ._mxnet.unseeded import take_unseeded, watch_draws
from ._run import Dispatcher, Ending, Evaluation, Run, Stop, check_handlers, is_a, run_of
from ._run.gluoncv_metrics import deep_copy
from ._run.logger import new_logger
from ._run.seeds import Seeds
from ._run.tracker import apart_from, default_metrics, name_for_role, tracker_for
from ._step import trainer_list
from ._step.fields import own_val_processor
from ._step.mean_gradients import mean_gradients
from ._step.step import compute_gradients, infer_shapes, step_of
from ._step.training_options import warn_of_validation_weights
from .batch_processor import BatchProcessor, Result, fields_of
from .data._batches import source_of
from .data._casting import Readers
from .data._columns import Columns, columns_of, remembered
from .data._datasets import batched
from .data._first_batches import FirstBatches
from .data._source import Source
from .events import EVENTS
from .handlers import (  # noqa: F401 (scripts import these from MXNet's module of this name)
    GradientUpdateHandler,
    LoggingHandler,
    MetricHandler,
    StoppingHandler,
    ValidationHandler,
    _defaults,
)
from .handlers.validation import data_lent, leaves_data_to_us
from .history import History

__all__ = ["Estimator"]

# The methods by which a subclass of `Estimator` or of `BatchProcessor` can take over the step.
_STEP_METHODS = ("fit_batch", "evaluate_batch", "_get_data_and_label")

# MXNet forgets whether weights were drawn before a seed, how a file reader was set up, and whether
# a block's graph depends on the mode that it was traced in.
watch_draws()
watch_readers()
watch_traces()


class Estimator:
    """Trains a Gluon net, evaluates it and predicts with it, on one device or several.

    Each batch is split among the devices in `context` as evenly as it can be. Everything else that
    happens during a run, such as logging, validating, saving and stopping, is done by *handlers*,
    which you pass to `fit`.

    Args:
        net: The `gluon.Block` to train.
        loss: A `gluon.loss.Loss`, or any function of the net's output and the labels. If it
            returns a tuple or a dict, the sum of those parts is trained, and the history has each
            part too.
        train_metrics: A metric or a list of them, to measure on the training data. The default is
            the loss, and the accuracy too for `SoftmaxCrossEntropyLoss`. The history has the loss
            in any case.
        val_metrics: The metrics to measure on the validation data. The default is a copy of
            `train_metrics`.
        initializer: An `mx.init.Initializer` for the parameters that are not yet initialised. A
            `Trainer` needs an initialised net, so if you pass `trainer`, call `net.initialize`
            yourself.
        trainer: A `gluon.Trainer`, or a list of them with no parameter in common. The default is
            SGD with a learning rate of 0.001, and draws a warning.
        context: A device, such as `mx.gpu(0)`, or a list of them. The net must be initialised on
            the same devices. The default is the first GPU, or else the CPU.
        val_net: The block for validation, prediction and export, if it is not `net`. It should
            share its parameters with `net`.
        val_loss: The loss for validation, if it is not `loss`. Where there is none to measure, as
            on a detector's boxes, pass a function that returns None.
        batch_processor: A `BatchProcessor`, to choose the fields of a batch or to change the step.
            Any object with its `fit_batch` and `evaluate_batch` methods will do.
        val_batch_processor: The processor for validation and prediction, if it is not
            `batch_processor`, as when those batches have other fields. It needs no `fit_batch`.
            A `class_weight` of its own has no effect, and draws a warning.
        device: MXNet 2's name for `context`. Give only one of the two.
        seed: Seeds MXNet's, numpy's and Python's generators now. MXNet's is seeded again at each
            epoch and checkpoint, so that a run with Dropout resumes exactly. A loader's workers
            are seeded for each batch. It comes too late for weights that `net.initialize` has
            already drawn, so call `mx.random.seed` before that.
        fast_paths: Whether to take the fast paths, which speed a run up and change no result.
            The default is yes, unless the environment has `ESTIMATOR_FAST_PATHS=0`.

    Attributes:
        net: As given. So are `val_net`, `loss`, `val_loss` and `batch_processor`.
        val_batch_processor: As given, or None. If one was given, assign to this to replace it.
        context: The list of devices.
        trainer: The trainer, or the first of a list.
        trainers: All the trainers, as a tuple. If `trainer` was a list, assign a new list to this
            to replace them.
        history: The `History` of the run under way, or of the last one, even if that raised.
        logger: The `logging.Logger` that writes the run's log to standard output. To silence it,
            set its level or `logger.disabled = True`.

    Raises:
        ValueError: If an argument is of the wrong kind, `context` repeats a device, or two
            trainers share a parameter, an optimizer, a scheduler or a local kvstore.
        AssertionError: If `context` has a GPU that is not available. This is MXNet's type too.

    Example:
        >>> import estimator
        >>> import mxnet as mx
        >>> from mxnet import gluon
        >>> x = mx.nd.array([[-2], [-1], [1], [2]])
        >>> y = mx.nd.array([0, 0, 1, 1])
        >>> net = gluon.nn.Dense(2)
        >>> net.initialize("zeros", ctx=mx.cpu())
        >>> trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.1})
        >>> loss = gluon.loss.SoftmaxCrossEntropyLoss()
        >>> est = estimator.Estimator(net, loss, trainer=trainer, context=mx.cpu())
        >>> est.logger.disabled = True
        >>> history = est.fit((x, y), val_data=(x, y), epochs=3, batch_size=4)
        >>> history["validation accuracy"][-1]
        1.0
    """

    # These defaults are on the class, because a subclass need not call __init__.
    trainer: Trainer
    logger: Any = None
    fast_paths = True
    val_batch_processor: Any = None
    history = HistoryAttribute()
    trainers = TrainersAttribute()
    _seed_of_runs: int | None = None
    __drawn_before_seed: dict[Any, Any] | None = None
    __calls_outside_runs = 0

    def __init__(
        self,
        net: Block,
        loss: Block,
        train_metrics: Metric | Iterable[Metric] | None = None,
        val_metrics: Metric | Iterable[Metric] | None = None,
        initializer: Any = None,
        trainer: Trainer | Sequence[Trainer] | None = None,
        context: Context | Sequence[Context] | None = None,
        val_net: Block | None = None,
        val_loss: Block | None = None,
        batch_processor: BatchProcessor | None = None,
        *,
        val_batch_processor: BatchProcessor | None = None,
        device: Context | Sequence[Context] | None = None,
        seed: int | None = None,
        fast_paths: bool | None = None,
    ) -> None:
        if not hasattr(net, "collect_params"):
            raise ValueError(f"net must be a gluon.Block, but got {net!r}.")
        self.net = net
        self.val_net = net if val_net is None else val_net
        self.loss = self._check_loss(loss)
        self.val_loss = self.loss if val_loss is None else self._check_loss(val_loss)
        self._train_metrics = _checks.check_metrics(train_metrics)
        validation = _checks.check_metrics(val_metrics)
        self._val_metrics = apart_from(self._train_metrics, validation)
        self._has_default_metrics = not (self._train_metrics or self._val_metrics)
        self._add_default_training_metrics()
        self._add_validation_metrics()
        self.logger = new_logger()
        if context and device:
            raise ValueError("context and device are two names for one argument. Give one of them.")
        self.context = self.device = self._check_context(context or device)
        if fast_paths is None:
            fast_paths = os.environ.get("ESTIMATOR_FAST_PATHS") != "0"
        self.fast_paths = fast_paths
        if seed is not None:
            self._seed_of_runs = _checks.check_count("seed", seed, least=0)
            generators.seed_all(self._seed_of_runs)
            self.__drawn_before_seed = take_unseeded(net.collect_params().values())
        self._initialize(initializer)
        if isinstance(trainer, (list, tuple)):
            trainer_list.adopt(self, trainer)
            trainer = trainer[0]
        self.trainer = self._check_trainer(trainer)
        self.batch_processor = self._check_batch_processor(batch_processor)
        if val_batch_processor is not None:
            self.val_batch_processor = _checks.check_val_processor(val_batch_processor)
            self._was_given_val_processor = True
            if val_batch_processor is not self.batch_processor:
                warn_of_validation_weights(val_batch_processor)

    @property
    def train_metrics(self) -> list[Metric]:
        """The list of training metrics, whose names begin with "training"."""
        return self._train_metrics

    @property
    def val_metrics(self) -> list[Metric]:
        """The list of validation metrics, whose names begin with "validation"."""
        return self._val_metrics

    def fit(
        self,
        train_data: Data,
        val_data: Data | None = None,
        epochs: int | None = None,
        event_handlers: Handler | Iterable[Handler] | None = None,
        batches: int | None = None,
        batch_axis: int = 0,
        *,
        batch_size: int | None = None,
        limit_batches: int | None = None,
        limit_val_batches: int | None = None,
    ) -> History:
        """Train the net for a number of epochs or of batches.

        Each call is a new run with a new history, which goes on from the present weights and
        optimizer.

        Args:
            train_data: A `DataLoader` or `Batches`. With `batch_size`, it may also be a `Dataset`
                or a tuple of arrays or data frames such as `(x, y)`, which is shuffled each epoch.
            val_data: Data of the same kinds, to validate on after each epoch. It is not shuffled.
            epochs: How many epochs to train. Give either this or `batches`.
            event_handlers: A handler or a list of them. A `StoppingHandler` is always added. So are
                a `GradientUpdateHandler`, a `MetricHandler`, a `LoggingHandler` and, for
                `val_data`, a `ValidationHandler`, each unless you give one of its kind.
            batches: How many batches to train, over as many epochs as that takes.
            batch_axis: The axis of a batch along which its samples lie. Pass 1 for time-major
                data.
            batch_size: The size of a batch, for data that is a `Dataset` or arrays. It also serves
                the data of a `ValidationHandler`.
            limit_batches: End each epoch after so many batches, for a quick trial. Data that
                shuffles gives other batches in each epoch. On several machines it counts each
                worker's batches.
            limit_val_batches: End each validation after so many batches, also those of a
                `ValidationHandler` that you pass.

        Returns:
            The `History`, with a list of values for each metric's name. It always has "training
            loss" and, with validation, "validation loss". Its `stop_reason` says why the run ended.

        Raises:
            ValueError: If neither or both of `epochs` and `batches` are given, a limit is not an
                integer of at least 1, the data is of another kind, or the net is not on the devices
                in `context`.
            SystemExit: After a signal, if the run has a `SignalHandler(exit=True)`.

        Example:
            >>> import estimator
            >>> from mxnet import gluon, nd
            >>> net = gluon.nn.Dense(1, in_units=1)
            >>> net.initialize("zeros")
            >>> trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1})
            >>> est = estimator.Estimator(net, gluon.loss.L2Loss(), trainer=trainer)
            >>> est.logger.disabled = True
            >>> x, y = nd.ones((8, 1)), nd.ones((8, 1))
            >>> history = est.fit((x, y), epochs=3, batch_size=4)
            >>> [round(value, 2) for value in history["training loss"]]
            [0.41, 0.17, 0.07]
            >>> history.stop_reason
            'reached the limit of 3 epochs'
        """
        limit_batches = _checks.check_limit("limit_batches", limit_batches)
        limit_val_batches = _checks.check_limit("limit_val_batches", limit_val_batches)
        validators = []  # the handlers whose own data must be put into batches too
        if batch_size is not None:
            event_handlers = check_handlers(event_handlers)
            validators = [x for x in event_handlers if leaves_data_to_us(x)]
        handlers_data = {
            f"val_data of handler {i + 1}": each.val_data for i, each in enumerate(validators)
        }
        columns = list(columns_of(self))
        train_data, val_data, *loaders = self.__batched(
            self.net,
            batch_size,
            batch_axis,
            columns,
            train_data=train_data,
            val_data=val_data,
            **handlers_data,
        )
        if bool(epochs) == bool(batches):
            raise ValueError(
                f"fit got epochs={epochs!r} and batches={batches!r}. "
                "Please specify one and only one of: epochs or batches."
            )
        self.max_epoch = _checks.check_period("epochs", epochs)
        self.max_batch = _checks.check_period("batches", batches)
        self.batch_axis = batch_axis
        handlers = self._prepare_default_handlers(val_data, event_handlers)
        outer = run_of(self)  # it is active if one of its handlers has called `fit`
        workers = workers_for(*trainers_of(self))
        drawn, self.__drawn_before_seed = self.__drawn_before_seed or {}, None
        run = self._run_state = Run(
            active=True,
            handlers=Dispatcher(self, handlers),
            source=source_of(train_data, self.fast_paths, limit_batches),
            validation_limit=limit_val_batches,
            tracker=tracker_for(self, "training"),
            workers=workers,
            seeds=Seeds(self._seed_of_runs, workers.rank, drawn_earlier=drawn),
        )
        lockstep = lockstep_for(self, run)
        # Our update needs a gradient from every device that the net is on.
        has_our_update = any(
            _checks.inherits(handler, GradientUpdateHandler, "batch_end") for handler in handlers
        )
        try:
            with (
                lockstep.joined(),
                self.__placement_checked(self.net, exactly=has_our_update),
                step_of(self).fitting(),
                scaler_lent(trainers_of(self)),
                data_lent(validators, loaders),
                remembered(self, columns, lambda: run.position.batch),
            ):
                fit(self, run, lockstep, batch_axis)
        finally:
            # Only the history is kept: handlers and loaders may hold files and processes.
            self._run_state = outer if outer.active else Run(history=run.history)
        if run.interrupts.exit_status is not None:
            sys.exit(run.interrupts.exit_status)
        return run.history

    def evaluate(
        self,
        val_data: Data,
        batch_axis: int = 0,
        event_handlers: Handler | Iterable[Handler] | None = None,
        *,
        batch_size: int | None = None,
    ) -> dict[str, Any]:
        """Measure the validation loss and `val_metrics` on some data, without training.

        Args:
            val_data: A `DataLoader` or `Batches`; or, with `batch_size`, a `Dataset` or a tuple of
                arrays.
            batch_axis: The axis of a batch along which its samples lie.
            event_handlers: A handler or a list of them, which get this pass's epoch and batch
                events. A `MetricHandler` and a `LoggingHandler` are added unless you give one.
            batch_size: The size of a batch, for data that is a `Dataset` or arrays.

        Returns:
            A dict of the values, under the names that a `History` uses, such as "validation loss".

        Raises:
            ValueError: If the data is of another kind, or the net is not on the devices in
                `context`.

        Example:
            >>> import estimator
            >>> from mxnet import gluon, nd
            >>> net = gluon.nn.Dense(1, in_units=1)
            >>> net.initialize("zeros")
            >>> trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1})
            >>> est = estimator.Estimator(net, gluon.loss.L2Loss(), trainer=trainer)
            >>> est.logger.disabled = True
            >>> values = est.evaluate((nd.ones((8, 1)), nd.ones((8, 1))), batch_size=4)
            >>> values["validation loss"]
            0.5
        """
        (val_data,) = self.__batched(self.val_net, batch_size, batch_axis, val_data=val_data)
        handlers = self._prepare_default_validation_handlers(event_handlers)
        run, source = run_of(self), source_of(FirstBatches.whole_of(val_data), self.fast_paths)
        with ExitStack() as stack:
            name, workers = "validation", Workers()
            if run.validation is not None:
                name, workers = run.validation.name, run.validation.workers
            elif source.is_sharded:  # the only sign that the other workers make this call too
                workers = run.workers
            if source.is_sharded and not run.active:
                workers = workers_for(*trainers_of(self))
                stack.enter_context(workers.joined(self.logger))
            stack.enter_context(self.__workers_seeded(source))
            stack.enter_context(self.__placement_checked(self.val_net))
            stack.enter_context(step_of(self).looping())
            evaluation = Evaluation(name, batch_axis, workers)
            return evaluate(self, run, evaluation, source, Dispatcher(self, handlers))

    def predict(self, data: Data, batch_axis: int = 0, *, batch_size: int | None = None) -> Any:
        """Run the validation net on some data, and return all of its outputs in order.

        It warns if the loader shuffles or leaves out samples, since the rows would then not be
        those of the dataset. An `evaluate_batch` of your own is used only for batches with labels.

        Args:
            data: A `DataLoader` or `Batches`; or, with `batch_size`, a `Dataset`, one array or a
                tuple of arrays. Labels are ignored, if there are any. A batch that is one array is
                the net's only input, even if training has more.
            batch_axis: The axis of a batch along which its samples lie.
            batch_size: The size of a batch, for data that is a `Dataset` or arrays.

        Returns:
            One `NDArray` on the CPU, or one for each output if the net has several. These are the
            net's raw outputs, with no softmax applied.

        Raises:
            ValueError: If the data is empty, or the outputs of its batches have shapes that cannot
                be joined. For those, use `predict_batches`.

        Example:
            >>> import estimator
            >>> from mxnet import gluon, nd
            >>> net = gluon.nn.Dense(1, in_units=1)
            >>> net.initialize("ones")
            >>> trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1})
            >>> est = estimator.Estimator(net, gluon.loss.L2Loss(), trainer=trainer)
            >>> est.predict(nd.array([[1], [2], [3]]), batch_size=2).asnumpy().tolist()
            [[1.0], [2.0], [3.0]]
        """
        (data,) = self.__batched(self.val_net, batch_size, batch_axis, data=data)
        source = source_of(data, self.fast_paths)
        with (
            self.__placement_checked(self.val_net),
            step_of(self).looping(),
            self.__workers_seeded(source),
        ):
            return self.__predictor(batch_axis).joined(source)

    def predict_batches(
        self, data: Data, batch_axis: int = 0, *, batch_size: int | None = None
    ) -> Iterator[Prediction]:
        """Run the validation net a batch at a time, and yield each batch with its outputs and loss.

        Use it for data whose outputs do not fit in memory, or to find the samples with the highest
        loss. A batch is computed only when you ask for it.

        Args:
            data: Any data that `predict` takes, with labels or without.
            batch_axis: The axis of a batch along which its samples lie.
            batch_size: The size of a batch, for data that is a `Dataset` or arrays.

        Yields:
            A named tuple `(batch, pred, label, loss)`. `batch` is as it was loaded. The other three
            are joined over the devices, on the CPU. `loss` has a value for each sample; if the loss
            function gives none, it is None, with a warning. Without labels, `label` and `loss` are
            None.

        Example:
            >>> import estimator
            >>> from mxnet import gluon, nd
            >>> net = gluon.nn.Dense(1, in_units=1)
            >>> net.initialize("ones")
            >>> trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1})
            >>> est = estimator.Estimator(net, gluon.loss.L2Loss(), trainer=trainer)
            >>> x, y = nd.array([[1], [2], [3]]), nd.array([1, 2, 5])
            >>> for record in est.predict_batches((x, y), batch_size=2):
            ...     print(record.pred.shape, record.loss.asnumpy().tolist())
            (2, 1) [0.0, 0.0]
            (1, 1) [2.0]
        """
        (data,) = self.__batched(self.val_net, batch_size, batch_axis, data=data)

        def records() -> Iterator[Prediction]:
            source = source_of(data, self.fast_paths)
            with (
                self.__placement_checked(self.val_net),
                step_of(self).looping(),
                self.__workers_seeded(source),
            ):
                yield from self.__predictor(batch_axis).records(source)

        return records()

    def explain(self, data: Data, *, batch_size: int | None = None) -> str:
        """Say which fast paths `fit` takes on this data, why not the others, and what would help.

        It trains nothing and loads no batch. Of your code, it calls only the `hybrid_forward` of a
        hybridized block that has not run yet. It cannot see the handlers that `fit` will be given,
        nor the batches of a loader that it does not know. So ask again after a short run: it then
        says how many steps took each fast path, and the commonest reason why others did not.

        Args:
            data: The training data, as `fit` takes it.
            batch_size: The size of a batch, for data that is a `Dataset` or arrays.

        Returns:
            Text to print, with a line for each fast path. It is for reading, and its wording may
            change between releases.

        Example:
            >>> import estimator
            >>> from mxnet import gluon, nd
            >>> net = gluon.nn.Dense(1, in_units=1)
            >>> net.initialize("zeros")
            >>> trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1})
            >>> est = estimator.Estimator(net, gluon.loss.L2Loss(), trainer=trainer)
            >>> report = est.explain((nd.ones((8, 1)), nd.ones((8, 1))), batch_size=4)
            >>> print(report)  # doctest: +ELLIPSIS
            Gathering batches: yes.
            The step as one graph: yes...
            The optimizer's update: yes.
            Running ahead: yes.
            Compiled metrics: yes.
        """
        (data,) = self.__batched(self.net, batch_size, 0, validates=False, data=data)
        return explain(self, data, self.__users_method("fit_batch"))

    def summary(self, example: Any) -> str:
        """List the net's layers, with the shape of each one's output and its number of parameters.

        It runs the net once, in inference mode and a layer at a time, even if it is hybridized.
        Afterwards the net is as it was: still hybridized, and with any deferred initialisation
        still to come.

        Args:
            example: One batch of the net's input, or a list with one for each input.

        Returns:
            The table, as text to print. A notebook shows it without `print`. It is for reading,
            and its layout may change between releases.

        Raises:
            ValueError: If `example` is not an array, or the net does not run on it.

        Example:
            >>> import estimator
            >>> from mxnet import gluon, nd
            >>> net = gluon.nn.HybridSequential()
            >>> net.add(gluon.nn.Dense(8, activation="relu"), gluon.nn.Dense(3))
            >>> net.initialize()
            >>> trainer = gluon.Trainer(net.collect_params(), "sgd")
            >>> est = estimator.Estimator(net, gluon.loss.L2Loss(), trainer=trainer)
            >>> print(est.summary(nd.ones((2, 4))))
            Layer  Type   Output shape  Parameters
            --------------------------------------
            0      Dense  (2, 8)                40
            1      Dense  (2, 3)                27
            --------------------------------------
            Input: (2, 4)
            Output: (2, 3)
            Parameters: 67 (0.3 KiB), of which 67 are trained
        """
        return summary(self, example)

    def find_lr(
        self,
        data: Data,
        batch_axis: int = 0,
        *,
        batch_size: int | None = None,
        start: float = 1e-7,
        end: float = 10.0,
        batches: int = 100,
        update: GradientUpdateHandler | None = None,
    ) -> RangeTest:
        """Train at ever higher learning rates until the loss blows up, to find a good one.

        It trains copies of the weights and the optimizer, and puts back the data's order and the
        random generators. So a `fit` after it gives the same result as one without it. It warns of
        data that it cannot put back, such as a generator. The net and the data run on another
        thread, which has generators of its own in MXNet.

        Args:
            data: The training data, as `fit` takes it. It is repeated if it is too short.
            batch_axis: The axis of a batch along which its samples lie.
            batch_size: The size of a batch, for data that is a `Dataset` or arrays.
            start: The first rate. With several trainers it is the first one's, and the others keep
                their proportions to it. A scheduler is left out of the test.
            end: The last rate.
            batches: How many batches to go from `start` to `end` in, by equal factors.
            update: A `GradientUpdateHandler`, if the run is to clip or accumulate gradients.

        Returns:
            The result. Its `suggestion` is the rate at which the loss had come halfway down to its
            lowest, or None, with a warning, if the loss did not clearly fall. Its `plot(path=None)`
            returns a matplotlib `Figure` of the loss against the rate, and saves it to any `path`.

        Raises:
            ValueError: If the range is empty, `batches` is below 10, the data has no batch, the
                first loss is not finite, or the trainer has several workers.

        Example:
            >>> import estimator
            >>> from mxnet import gluon, nd
            >>> net = gluon.nn.Dense(1, in_units=1)
            >>> net.initialize("zeros")
            >>> trainer = gluon.Trainer(net.collect_params(), "sgd")
            >>> est = estimator.Estimator(net, gluon.loss.L2Loss(), trainer=trainer)
            >>> found = est.find_lr((nd.ones((8, 1)), nd.ones((8, 1))), batch_size=4)
            >>> found.suggestion, net.weight.data().asnumpy().tolist()
            (0.038, [[0.0]])
            >>> trainer.set_learning_rate(found.suggestion)
        """
        rates = rates_between(start, end, batches)
        if not (update is None or isinstance(update, GradientUpdateHandler)):
            raise ValueError(f"update is {update!r}, but must be a GradientUpdateHandler.")
        columns, update = list(columns_of(self)), (update or GradientUpdateHandler())._afresh()
        (data,) = self.__batched(
            self.net, batch_size, batch_axis, columns, trained="data", data=data
        )

        def step(batch: Batch) -> Any:
            return Estimator.train_step(self, batch, batch_axis, update=update)[3]

        with self.__placement_checked(self.net, exactly=True):
            return find_lr(self, data, rates, step, self._seed_of_runs)

    def stop(self, reason: str = "stop was called", *, resumable: bool = False) -> None:
        """End the run after the present batch or epoch. Call it from a handler.

        The handlers' `epoch_end` and `train_end` are still called, and `fit` returns as usual.

        Args:
            reason: Why the run ends. It becomes `history.stop_reason`.
            resumable: Whether to pause the run, and not end it. A `CheckpointHandler` then saves at
                once, the epoch is left open with no `epoch_end`, and a resume goes on from the next
                batch. Otherwise a run that is resumed from its checkpoint stays stopped.

        Raises:
            RuntimeError: If no run is under way.

        Example:
            >>> import estimator
            >>> from mxnet import gluon, nd
            >>> net = gluon.nn.Dense(1, in_units=1)
            >>> net.initialize("zeros")
            >>> trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1})
            >>> est = estimator.Estimator(net, gluon.loss.L2Loss(), trainer=trainer)
            >>> est.logger.disabled = True
            >>> class StopWhenGood(estimator.EpochEnd):
            ...     def epoch_end(self, est, *args, **kwargs):
            ...         if est.history["training loss"][-1] < 0.1:
            ...             est.stop("good enough")
            >>> data = nd.ones((8, 1)), nd.ones((8, 1))
            >>> history = est.fit(data, epochs=50, event_handlers=[StopWhenGood()], batch_size=4)
            >>> history.stop_reason, len(history["training loss"])
            ('good enough', 3)
        """
        run = run_of(self)
        if not run.active:
            raise RuntimeError("No run is under way. Call stop from a handler, during fit.")
        run.request_stop(Stop(str(reason), Ending.PAUSE if resumable else Ending.FINAL))

    def fit_batch(self, train_batch: Batch, batch_axis: int = 0) -> Result:
        """Run the forward and backward pass on one batch, without updating the weights.

        `fit` calls this for each batch, and it calls the batch processor's `fit_batch`. To change
        the step, override either of the two.

        Args:
            train_batch: One batch, as the loader yields it.
            batch_axis: The axis of a batch along which its samples lie.

        Returns:
            The tuple `(data, label, pred, loss)`. Each is a list with an entry for each device.

        Example:
            >>> import estimator
            >>> from mxnet import gluon, nd
            >>> net = gluon.nn.Dense(1, in_units=1)
            >>> net.initialize("zeros")
            >>> trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1})
            >>> est = estimator.Estimator(net, gluon.loss.L2Loss(), trainer=trainer)
            >>> data, label, pred, loss = est.fit_batch((nd.ones((2, 1)), nd.ones((2, 1))))
            >>> net.weight.grad().asnumpy().tolist()  # the sum over the samples
            [[-2.0]]
        """
        return self.__processor().fit_batch(self, train_batch, batch_axis)

    def evaluate_batch(self, val_batch: Batch, batch_axis: int = 0) -> Result:
        """Run the validation net and loss on one batch, without updating any metric.

        `evaluate` calls this for each batch, and it calls the batch processor's `evaluate_batch`.
        You may override either of the two.

        Args:
            val_batch: One batch, as the loader yields it.
            batch_axis: The axis of a batch along which its samples lie.

        Returns:
            The tuple `(data, label, pred, loss)`. Each is a list with an entry for each device.

        Example:
            >>> import estimator
            >>> from mxnet import gluon, nd
            >>> net = gluon.nn.Dense(1, in_units=1)
            >>> net.initialize("zeros")
            >>> trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1})
            >>> est = estimator.Estimator(net, gluon.loss.L2Loss(), trainer=trainer)
            >>> data, label, pred, loss = est.evaluate_batch((nd.ones((2, 1)), nd.ones((2, 1))))
            >>> loss[0].asnumpy().tolist()
            [0.5, 0.5]
        """
        return self.__processor(validates=True).evaluate_batch(self, val_batch, batch_axis)

    def train_step(
        self, batch: Batch, batch_axis: int = 0, *, update: GradientUpdateHandler | None = None
    ) -> Result:
        """Compute one batch's gradients and update the weights, for a training loop of your own.

        It calls no handler but `update`, and updates no metric.

        Args:
            batch: One batch, as a loader yields it.
            batch_axis: The axis of a batch along which its samples lie.
            update: A `GradientUpdateHandler`, to clip or accumulate gradients. Pass the same one
                each time. If it accumulates, call its `flush` after the last batch.

        Returns:
            The tuple `(data, label, pred, loss)`. Each is a list with an entry for each device.

        Example:
            >>> import estimator
            >>> from mxnet import gluon, nd
            >>> net = gluon.nn.Dense(1, in_units=1)
            >>> net.initialize("zeros")
            >>> trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1})
            >>> est = estimator.Estimator(net, gluon.loss.L2Loss(), trainer=trainer)
            >>> batch = nd.ones((4, 1)), nd.ones((4, 1))
            >>> for step in range(3):
            ...     data, label, pred, loss = est.train_step(batch)
            ...     print(f"{loss[0].mean().asscalar():.2f}")
            0.50
            0.32
            0.20
        """
        self.batch_axis = batch_axis
        update = update or GradientUpdateHandler()
        with scaler_lent(trainers_of(self)):
            update._prepare_trainer(self)
            data, label, pred, loss = compute_gradients(self, batch, batch_axis)
            update.batch_end(self, batch=batch, pred=pred, label=label, loss=loss)
        return cast(Result, (data, label, pred, loss))  # None is only for an idle worker in `fit`

    def gradients(self, batch: Batch, batch_axis: int = 0) -> dict[str, Array]:
        """Compute the gradients of one batch for you to inspect, without updating the weights.

        Gradients that are being accumulated are left as they were. With AMP the result is
        unscaled, and the loss scale is lowered for this batch if it overflows.

        Args:
            batch: One batch, as a loader yields it.
            batch_axis: The axis of a batch along which its samples lie.

        Returns:
            A dict with the mean gradient of each parameter, over all the samples and devices. Its
            keys are the names that `net.save_parameters` uses, such as "0.weight".

        Example:
            >>> import estimator
            >>> from mxnet import gluon, nd
            >>> net = gluon.nn.Dense(1, in_units=1)
            >>> net.initialize("zeros")
            >>> trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1})
            >>> est = estimator.Estimator(net, gluon.loss.L2Loss(), trainer=trainer)
            >>> gradients = est.gradients((nd.ones((4, 1)), nd.ones((4, 1))))
            >>> gradients["weight"].asnumpy().tolist()
            [[-1.0]]
        """
        self.batch_axis = batch_axis
        infer_shapes(self, batch)
        with scaler_lent(trainers_of(self)):
            return mean_gradients(self, batch, batch_axis)

    def load_checkpoint(
        self,
        model_dir: str | os.PathLike[str],
        which: str = "latest",
        *,
        model_prefix: str = "model",
        optimizer: bool = True,
    ) -> str:
        """Load the weights and the optimizer from a checkpoint that `CheckpointHandler` saved.

        It also loads any parameters of the loss, and all the trainers of a list. It does not
        restore the epoch, the history or the objects in `also=`: to continue a run, use
        `CheckpointHandler(resume_from_checkpoint=True)`. Another process may be saving meanwhile,
        and you still get a whole checkpoint, the old or the new.

        The optimizer is stored as MXNet's pickle, so load only checkpoints that you trust.

        Args:
            model_dir: The folder of checkpoints.
            which: "latest", "best", or a checkpoint's name such as "model-epoch3batch80". If the
                folder has several runs, the first two mean the last run's; if only an earlier run
                has a best, that is loaded, with a warning.
            model_prefix: The prefix that `CheckpointHandler` was given.
            optimizer: Whether to load the optimizer too, if it fits the trainer. That replaces its
                learning rate, its scheduler and its other settings. To fine-tune with your own
                settings pass False, which needs no `.states` file.

        Returns:
            The name of the checkpoint that was loaded.

        Raises:
            FileNotFoundError: If there is no such folder or checkpoint.
            ValueError: If the weights do not fit the net, or the checkpoint is damaged. For
                "latest", a damaged one draws a warning, and the next newest is used.

        Example:
            >>> import estimator
            >>> from mxnet import gluon, nd
            >>> net = gluon.nn.Dense(1, in_units=1)
            >>> net.initialize("zeros")
            >>> trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1})
            >>> est = estimator.Estimator(net, gluon.loss.L2Loss(), trainer=trainer)
            >>> est.logger.disabled = True
            >>> data, saver = (nd.ones((8, 1)), nd.ones((8, 1))), estimator.CheckpointHandler("run")
            >>> history = est.fit(data, epochs=3, event_handlers=[saver], batch_size=4)
            >>> est.load_checkpoint("run")
            'model-epoch2batch6'
        """
        return lookup.load(self, model_dir, model_prefix, which, optimizer, self.logger)

    def export(
        self, path: str | os.PathLike[str], epoch: int = 0, *, example: Any = None
    ) -> tuple[str, str]:
        """Write the validation net's graph and weights, so that it can run without its code.

        Load them with `gluon.SymbolBlock.imports(graph_file, ["data"], weights_file)`. If the net
        has several inputs, they are named "data0", "data1" and so on. The net must be a
        `HybridBlock` or have sparse weights, but need not be hybridized.

        Args:
            path: The start of the two file names, which may include a folder.
            epoch: The number to put in the name of the weights' file.
            example: One batch of the net's input, or a list with one for each input. It is needed
                if the net has no weights yet as it has never run, or if it has several inputs and
                has not run hybridized.

        Returns:
            The names of the graph's file and the weights' file.

        Raises:
            ValueError: If the net has no graph to export, or needs an `example`.
            NotImplementedError: On MXNet 2, where the net's own `export` serves.

        Example:
            >>> import estimator
            >>> from mxnet import gluon, nd
            >>> net = gluon.nn.Dense(1, in_units=1)
            >>> net.initialize("ones")
            >>> trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1})
            >>> est = estimator.Estimator(net, gluon.loss.L2Loss(), trainer=trainer)
            >>> est.export("model")
            ('model-symbol.json', 'model-0000.params')
        """
        return export(self.val_net, os.fspath(path), epoch, example, self.context[0])

    def export_onnx(
        self,
        path: str | os.PathLike[str],
        *,
        example: Any,
        batch_axis: int = 0,
        dynamic_axes: Mapping[str, Sequence[int]] | None = None,
    ) -> str:
        """Write the validation net as an ONNX model, after checking it in ONNX Runtime.

        The model has opset 13. This needs the packages onnx and onnxruntime, which the extra
        `[all]` installs. The model takes any batch size, and its other axes are those of the
        example, unless `dynamic_axes` frees them. Its input is named "data", or "data0", "data1"
        and so on if there are several. A `SymbolBlock`'s inputs keep their names.

        Args:
            path: The file to write.
            example: One batch of the net's input, or a list with one for each input. The model's
                input is float32, unless the example is an `NDArray` or holds integers, whose type
                it keeps.
            batch_axis: The axis of the input along which its samples lie. Pass 1 for time-major
                input.
            dynamic_axes: Further axes that may have any size, by the name of their input, such as
                `{"data": [2, 3]}` for an image's height and width. The model is then checked at
                another size too.

        Returns:
            `path`, as a string.

        Raises:
            ValueError: If one of the net's operators has no ONNX form, if the net takes no other
                size along a free axis, or if ONNX Runtime's outputs differ from MXNet's by more
                than 0.1% of the largest (2% in float16). The message names the operator, and
                nothing is written.
            ImportError: If onnx or onnxruntime is not installed.
            NotImplementedError: On an MXNet other than 1.9.

        Example:
            >>> import estimator
            >>> from mxnet import gluon, nd
            >>> net = gluon.nn.Dense(1, in_units=1)
            >>> net.initialize("ones")
            >>> trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1})
            >>> est = estimator.Estimator(net, gluon.loss.L2Loss(), trainer=trainer)
            >>> path = est.export_onnx("model.onnx", example=nd.ones((2, 1)))
            >>> import onnxruntime
            >>> session = onnxruntime.InferenceSession(path)
            >>> session.run(None, {"data": nd.array([[3]]).asnumpy()})[0].tolist()
            [[3.0]]
        """
        net, context = self.val_net, self.context[0]
        return export_onnx(net, os.fspath(path), example, batch_axis, dynamic_axes, context)

    # Scripts and other libraries call or override the methods below, under MXNet's names.

    def _check_loss(self, loss: Block) -> Block:
        return _checks.check_loss(loss)

    def _check_context(self, context: Context | Sequence[Context] | None) -> list[Context]:
        return _checks.check_context(context)

    def _check_batch_processor(self, batch_processor: Any) -> Any:
        if batch_processor is None:
            return BatchProcessor()
        return _checks.check_batch_processor(batch_processor)

    def _check_trainer(self, trainer: Trainer | None) -> Trainer:
        if not trainer:
            default = mx.gluon.Trainer(self.net.collect_params(), "sgd", {"learning_rate": 0.001})
            warn(
                "No trainer specified, default SGD optimizer with learning rate 0.001 is used.",
            )
            return default
        return _checks.check_trainer(trainer)

    def _is_initialized(self) -> bool:
        parameters = self.net.collect_params().values()
        return all(arrays_of(each) or is_deferred(each) for each in parameters)

    def _initialize(self, initializer: Any) -> None:
        if not self._is_initialized():
            options = {"init": initializer} if initializer else {}
            self.net.initialize(**options, ctx=self.context)
        elif initializer:
            warn(
                "Network already fully initialized, skipping initialization. To apply the "
                "initializer, call net.initialize(init=initializer, force_reinit=True).",
            )

    def _get_data_and_label(
        self, batch: Batch, ctx: Sequence[Context], batch_axis: int = 0
    ) -> tuple[list[Any], list[Any]]:
        return BatchProcessor._get_data_and_label(
            self.__default_processor(), batch, ctx, batch_axis
        )

    def _prepare_default_handlers(
        self, val_data: Data, event_handlers: Handler | Iterable[Handler] | None
    ) -> list[Handler]:
        return _defaults.for_fit(self, val_data, event_handlers)

    def _prepare_default_validation_handlers(
        self, event_handlers: Handler | Iterable[Handler] | None
    ) -> list[Handler]:
        return _defaults.for_evaluate(self, event_handlers)

    def _categorize_handlers(self, event_handlers: Sequence[Handler]) -> tuple[list[Handler], ...]:
        return tuple(
            [handler for handler in event_handlers if is_a(handler, mixin)]
            for mixin in EVENTS.values()
        )

    def _add_default_training_metrics(self) -> None:
        self._train_metrics = self._train_metrics or default_metrics(self.loss, self.loss)
        name_for_role(self._train_metrics, "training")

    def _add_validation_metrics(self) -> None:
        if not self._val_metrics:
            self._val_metrics = [deep_copy(metric) for metric in self._train_metrics]
            if self._has_default_metrics and self.val_loss is not self.loss:
                self._val_metrics = default_metrics(self.loss, self.val_loss)
        name_for_role(self._val_metrics, "validation")

    # The names below are mangled, so that they cannot collide with those of a user's subclass.

    def __batched(
        self,
        net: Block,
        batch_size: int | None,
        batch_axis: int,
        columns: Columns | None = None,
        *,
        validates: bool = True,
        trained: str = "train_data",
        **given: Data,
    ) -> list[Data]:
        """Check the `given` data, and make a loader of any that is a dataset or arrays.

        With `validates`, all but the one that `trained` names have the fields of validation.
        """
        loss_needs_floats = is_mxnets_loss(self.loss) and is_mxnets_loss(self.val_loss)

        def readers(reader: Block, processor: BatchProcessor) -> Readers:
            inputs, labels, weights = fields_of(processor)
            return Readers(reader, inputs, [*labels, *weights] if loss_needs_floats else ())

        if columns is None:
            columns = columns_of(self)
        training = validation = readers(net, self.__default_processor())
        if validates and (own := own_val_processor(self)) is not None:
            chooser = own if isinstance(own, BatchProcessor) else BatchProcessor()
            validation = readers(self.val_net, chooser)
        return batched((training, validation), columns, batch_size, batch_axis, trained, **given)

    def __default_processor(self) -> BatchProcessor:
        """The batch processor, or a new one if the user's is no `BatchProcessor`."""
        given = getattr(self, "batch_processor", None)
        return given if isinstance(given, BatchProcessor) else BatchProcessor()

    def __processor(self, validates: bool = False) -> Any:
        """The batch processor, made to use this estimator's `_get_data_and_label` if it has one.

        That method reads the fields of training, so a validation processor is left as it is.
        """
        if validates and (own := own_val_processor(self)) is not None:
            return own
        processor = self.batch_processor
        has_own_split = _checks.overrides(self, Estimator, "_get_data_and_label")
        if has_own_split and _checks.inherits(processor, BatchProcessor, *_STEP_METHODS):
            processor = copy.copy(processor)  # another estimator may share the original
            vars(processor)["_get_data_and_label"] = self._get_data_and_label
        return processor

    def __users_method(self, *names: str, validates: bool = False) -> str | None:
        """The first of these that the estimator or its processor overrides, as "Class.method"."""
        own = own_val_processor(self) if validates else None
        processor = self.batch_processor if own is None else own
        for owner, base in ((self, Estimator), (processor, BatchProcessor)):
            for name in names:
                if _checks.overrides(owner, base, name):
                    return f"{type(owner).__name__}.{name}"
        return None

    def __workers_seeded(self, source: Source) -> AbstractContextManager[None]:
        if (run := run_of(self)).active:
            return run.seeds.reaching_workers(source, lambda: run.position.batch)
        self.__calls_outside_runs += 1
        seeds = Seeds(self._seed_of_runs)
        return seeds.reaching_workers(source, lambda: 0, self.__calls_outside_runs)

    def __predictor(self, batch_axis: int) -> Predictor:
        has_users_step = self.__users_method("evaluate_batch", validates=True) is not None
        return Predictor(self, self.__processor(validates=True), batch_axis, has_users_step)

    @contextmanager
    def __placement_checked(self, net: Block, exactly: bool = False) -> Iterator[None]:
        """Refuse a net that is not on the estimator's devices.

        A step of the user's own may place a net as it likes, so that is checked only if it fails.
        """
        if not any(self.__users_method(*_STEP_METHODS, validates=x) for x in (False, True)):
            trained = set(trained_by(trainers_of(self))) if net is self.net else None
            _checks.check_placement(net, self.context, exactly, among=trained)
        with errors_explained(self, net):
            yield
