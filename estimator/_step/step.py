"""One training step, as `fit` and `train_step` both take it: a pass, and then an update.

The pass computes the gradients, and the update changes the weights. Handlers run between the two,
so the loop asks for the pass and `GradientUpdateHandler` asks for the update. Each is either eager,
by MXNet's own calls, or compiled. Both give the same bits, and only `Step` chooses.
"""

from __future__ import annotations

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from .._checks import warn
from .._distributed import replicas
from .._distributed.workers import IDLE
from .._mxnet import BACKWARD_RACES, Array, Batch, Block, Model, NDArray, generators, mx, trainers
from .._mxnet.blocks import release_static_memory, static_parameters
from .._mxnet.branches import examine_older_graphs, following, keeping_first_graphs, modes_followed
from .._mxnet.gpu_memory import is_gpu
from .._mxnet.loss_scaling import follow_loss_scale, scaled_alike
from .._mxnet.parameters import is_deferred, trained_by, trainers_of
from .._mxnet.throttle import python_operators_are_running
from .._mxnet.unmodified import NotYet
from .._run import Run, run_of
from .batch_norm import SyncGuard, VarianceGuard, fence_statistics, model_in_training
from .fields import first_input
from .labels import LabelReader, LearningPass
from .loss_checks import checked_pass, warn_of_heads
from .passes.eager import EagerPass
from .passes.job import Job, Output, Outputs, SplitBatch
from .passes.staged import PassStages
from .shards import Shard, Splitter, zero_idle_gradients
from .training_branch import TRAINS_FIRST_GRAPH, TrainingBranch
from .training_options import OptionsGuard, TrainingOptions, options_of, transform_of, transformed
from .transfer import Transfer
from .updates.eager import EagerUpdate
from .updates.policy import UpdateOptions, update_weights
from .updates.staged import UpdateStage
from .updates.sums import even_out_stale

if TYPE_CHECKING:
    from ..estimator import Estimator

Update = UpdateOptions  # handlers pickled by earlier releases look for it under this name


class Step:
    """Runs an estimator's passes and updates, and holds all that has been compiled for them.

    It keeps no reference to the estimator, so that it is freed as soon as the estimator is.

    Attributes:
        passes: The compiled passes for training, evaluation and prediction.
        updates: A stage for each trainer.
        has_trained: Whether this worker has ever had a batch to train on.
    """

    def __init__(self) -> None:
        self.passes, self._transfer = PassStages(), Transfer()
        # Threads take turns to queue a pass, as an executor serves one batch at a time. MXNet's
        # engine can also deadlock if two threads queue work on the same arrays at once, or if one
        # frees an executor meanwhile.
        self._queueing = threading.RLock()
        self._loops = 0  # how many loops over batches are under way
        self.updates: list[UpdateStage] = []
        self.variance_guard, self.sync_guard = VarianceGuard(), SyncGuard()
        self.has_trained = False
        # The net and the loss whose first batch has been checked, for training and for evaluation.
        self._checked_losses: dict[bool, tuple[Block, Block]] = {}
        self._label_readers: dict[bool, LabelReader] = {}  # for training and for evaluation too
        self.options_guard, self.branch = OptionsGuard(), TrainingBranch()

    def __reduce__(self) -> tuple[type[Step], tuple[()]]:
        return Step, ()  # a deep copy or a pickle of the estimator starts afresh

    def splitter(self, estimator: Estimator, first: object, batch_axis: int) -> Splitter:
        """What is to divide one batch among the devices. `first` is the batch's first input."""
        if _may_compile(estimator):
            return self._transfer.splitter(first, estimator.context, batch_axis)
        return Splitter(first, estimator.context, batch_axis)

    def run_pass(self, estimator: Estimator, job: Job, batch: SplitBatch) -> Outputs:
        """Run the job on a batch. The first pass of a net and a loss is checked for mistakes."""
        with self._queueing:
            if job.loss is None or self._checked_losses.get(job.is_training) == (job.net, job.loss):
                return self._run_pass(estimator, job, batch)
            outputs = checked_pass(partial(self._run_pass, estimator, job, batch), job.loss, batch)
            if job.is_training:
                warn_of_heads(job.net)
            self._checked_losses[job.is_training] = job.net, job.loss
            return outputs

    def run_pass_on_classes(
        self, estimator: Estimator, job: Job, batch: SplitBatch, options: TrainingOptions
    ) -> tuple[list[Shard], list[Output], list[Array]]:
        """`run_pass`, for labels that may be soft or weighed by class. It returns those first."""
        with self._queueing:
            reader = self._label_readers.get(job.is_training)
            if reader is None or not reader.is_current(job, options):
                reader = LabelReader(job, options, estimator.loss)
                self._label_readers[job.is_training] = reader
            if reading := reader.reading_for(batch):
                job = job._replace(loss=reading.loss)
                pred, loss = self._run_pass(estimator, job, reading.prepared(batch))
            else:
                self.passes.memory.release_for_eager_pass()
                run = partial(LearningPass(job, reader).run, batch)
                pred, loss = checked_pass(run, job.loss, batch, reader.prepared)
                if job.is_training:
                    warn_of_heads(job.net)
                if job.is_training and _may_compile(estimator):
                    self.passes.record.note_eager(NotYet())
            self.options_guard.has_weighed |= job.is_training
            return reader.for_metrics(batch, pred), pred, loss

    def _run_pass(self, estimator: Estimator, job: Job, batch: SplitBatch) -> Outputs:
        if _may_compile(estimator):
            # A compiled pass always takes the branch of its job's mode.
            if not keeping_first_graphs.get():
                return self.passes.run(job, batch, is_gpu(estimator.context[0]))
            if job.is_training:
                self.passes.record.note_eager(TRAINS_FIRST_GRAPH)
        return EagerPass(job).run(batch)

    def forget_labels(self) -> None:
        """Drop what has been learnt of the training labels from the net's output."""
        self._label_readers.pop(True, None)

    def update(self, estimator: Estimator, options: UpdateOptions, size: float) -> bool:
        """Update the weights of every trainer, with the gradients divided by `size`.

        Returns False if `skip_nonfinite` skipped the update.
        """
        all_trainers, run = trainers_of(estimator), run_of(estimator)
        if options.ignore_stale_grad:
            for trainer in all_trainers:
                even_out_stale(trainer, run.workers)
                trainers.start(trainer)
        if _may_compile(estimator):
            if len(self.updates) != len(all_trainers):
                self.updates = [UpdateStage() for _ in all_trainers]
            updates = list(map(UpdateStage.update_for, self.updates, all_trainers))
        else:
            self.updates, updates = [], list(map(EagerUpdate, all_trainers))
        finite = update_weights(updates, options, size)
        for trainer in all_trainers:
            trainers.zero_added_gradients(trainer)
        # With AMP the update is not counted here, as the loss scaler may have skipped it unseen.
        if finite and trainers.loss_scaler(all_trainers[0]) is None:
            run.updates += 1
        for stage, trainer in zip(self.updates, all_trainers):
            if stage.compiled is None:
                stage.after_step(trainer, partial(self._release_memory, estimator))
        return finite or not options.skip_nonfinite

    @contextmanager
    def fitting(self) -> Iterator[None]:
        """Surrounds a `fit`. It is `looping`, with the records and the guards started afresh."""
        self.passes.start_run()
        self._label_readers, self.options_guard = {}, OptionsGuard()
        self.branch = TrainingBranch()
        self.variance_guard, self.sync_guard = VarianceGuard(), SyncGuard()
        for stage in self.updates:
            stage.start_run()
        with self.looping(), modes_followed():
            yield

    @contextmanager
    def looping(self) -> Iterator[None]:
        """Surrounds a loop over batches. When the last such loop ends, GPU memory is given back."""
        with self._queueing:
            self._loops += 1
        try:
            yield
        finally:
            with self._queueing:
                self._loops -= 1
                if not self._loops:
                    self.passes.memory.release_after_loop()

    def _release_memory(self, estimator: Estimator) -> None:
        """Drop the graphs that refer to the parameters' arrays, which are about to be moved."""
        with self._queueing:
            self.passes.memory.release()
        names = ("net", "loss", "val_net", "val_loss")
        release_static_memory(*(getattr(estimator, name, None) for name in names))


def step_of(estimator: Estimator) -> Step:
    """The estimator's `Step`. It is made on first use, as subclasses need not call `__init__`."""
    attributes = vars(estimator)
    return attributes.get("_compiled_step") or attributes.setdefault("_compiled_step", Step())


def _may_compile(estimator: Estimator) -> bool:
    return getattr(estimator, "fast_paths", False)


class StepResult(NamedTuple):
    """What `fit_batch` returns: four lists, each with an entry for each device that got samples.

    All four are None on a worker that has run out of batches before the others.
    """

    data: list[Shard] | None = None
    label: list[Shard] | None = None
    pred: list[Output] | None = None
    loss: list[Array] | None = None


def compute_gradients(estimator: Estimator, batch: Batch, batch_axis: int) -> StepResult:
    """Call `fit_batch`, which may be the user's, with the guards that every training pass needs."""
    step = step_of(estimator)
    if batch is IDLE:
        follow_loss_scale(trainers_of(estimator), step.has_trained)
        return StepResult()
    if not step.has_trained:
        examine_older_graphs(estimator.net, estimator.loss)
        step.has_trained = True
    options = options_of(getattr(estimator, "batch_processor", None))
    if options is None:
        return _guarded_pass(estimator, step, batch, batch_axis)
    with step.options_guard.training_on(batch, options) as given:
        return _guarded_pass(estimator, step, given, batch_axis)


def _guarded_pass(estimator: Estimator, step: Step, batch: Batch, batch_axis: int) -> StepResult:
    guard, saved = step.variance_guard, None
    if is_gpu(estimator.context[0]) and isinstance(batch, (list, tuple, dict, NDArray)):
        saved = guard.save(estimator, first_input(estimator, batch), batch_axis)
    _fence_static_graphs(estimator)
    outer, followed = model_in_training.set(estimator), following.set(True)
    try:
        if step.branch.is_usual:
            result = _fit_batch(estimator, batch, batch_axis)
        else:
            run_pass = partial(_fit_batch, estimator, batch, batch_axis)
            result = step.branch.train(estimator, run_pass, step.forget_labels)
    finally:
        following.reset(followed)
        model_in_training.reset(outer)
        step.sync_guard.release()
    _fence_static_graphs(estimator)
    if saved is not None:
        guard.repair(estimator, saved)
    zero_idle_gradients(estimator, result.data)  # a user's own fit_batch may not have done so
    if BACKWARD_RACES or python_operators_are_running():
        mx.nd.waitall()
    return result


def _fit_batch(estimator: Estimator, batch: Batch, batch_axis: int) -> StepResult:
    """With several trainers, they share one loss scale, and `fit_batch` must step none of them."""
    all_trainers = trainers_of(estimator)
    if len(all_trainers) == 1:
        return StepResult(*estimator.fit_batch(batch, batch_axis))
    taken = list(map(trainers.updates_taken, all_trainers))
    with scaled_alike(all_trainers):
        result = StepResult(*estimator.fit_batch(batch, batch_axis))
    for index, before in enumerate(taken):
        if trainers.updates_taken(all_trainers[index]) != before:
            _warn_of_second_step(estimator, index)
    return result


def _fence_static_graphs(estimator: Estimator) -> None:
    if parameters := static_parameters(estimator.net) + static_parameters(estimator.loss):
        fence_statistics(parameters)


def _warn_of_second_step(estimator: Estimator, index: int) -> None:
    if any(traits.takes_the_step for traits in run_of(estimator).handlers.traits()):
        warn(
            f"fit_batch has stepped trainer[{index}], which the estimator steps after it too. "
            "Leave it out of the list, and save it with CheckpointHandler(also=...)."
        )


def updates_so_far(model: Model, run: Run) -> tuple[int, int]:
    """Changes at every update, be it by `Step` or by the user's own call of a trainer."""
    return run.updates, sum(map(trainers.updates_taken, trainers_of(model)))


def infer_shapes(estimator: Estimator, batch: Batch, transforms: bool = True) -> None:
    """Finish a deferred initialisation, by a forward pass that changes nothing else."""

    def is_needed() -> bool:
        return any(map(is_deferred, trained_by(trainers_of(estimator))))

    if not is_needed():
        return
    stand_in = copy.copy(estimator)
    stand_in.val_net, stand_in.val_loss = estimator.net, estimator.loss
    vars(stand_in).pop("_was_given_val_processor", None)  # the batch is one of training
    if transforms:  # `train_transform` may change the inputs' shape
        before = generators.host_state()
        batch = transformed(transform_of(estimator), batch)
        generators.set_host_state(before)
    try:
        with modes_followed():
            stand_in.evaluate_batch(batch, estimator.batch_axis)
    except Exception:
        # In inference a detector takes only the images, and its outputs do not suit the loss. Any
        # other fault will show again in the training pass.
        if is_needed():
            with suppress(Exception), modes_followed():
                estimator.net(first_input(estimator, batch).as_in_context(estimator.context[0]))
        if is_needed():
            raise


def start_workers(estimator: Estimator, run: Run, batch: Batch, transforms: bool = True) -> None:
    """Give all workers the first one's weights and optimizer.

    If the net's initialisation is deferred, `batch` is run through it to find the weights' shapes.
    """
    if batch is not IDLE:
        infer_shapes(estimator, batch, transforms)
    if not run.resumed:
        replicas.send_weights(run.workers, estimator)
        for trainer in trainers_of(estimator):
            replicas.send_optimizer(run.workers, trainer)
    run.workers.start()
