"""The compiled update: sum the gradients, apply the optimizer's formula, copy the weights back.

The checks and look-ups that `Trainer.step` repeats for each parameter are made once. What is left
is an `Exchange`, which sums and copies, and `Kernels`, which apply the formula.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from ..._mxnet import Array, Context, Optimizer, Parameter, Trainer, mx, trainers
from ..._mxnet.arrays import arrays_in
from ..._mxnet.gpu_memory import empty_pools, free_bytes, is_gpu, recover_from_error
from ..._mxnet.parameters import has_sparse_gradient, is_sparse
from ..._mxnet.stores import StoredArrays, arrays_in_store
from ..._mxnet.trainers import UpdateSite
from ..._mxnet.unmodified import NotYet, Unsupported, check_parameter, name_of, unmodified_check
from .._driver import HAS_KERNELS, Watch, all_fresh, set_all_fresh
from .buckets import Bucket, one_bucket_each, plan_buckets
from .eager import EagerUpdate
from .exchanges import (
    Exchange,
    HostExchange,
    StoreExchange,
    check_sums_are_known,
    make_store_dormant,
)
from .kernels import Kernels, Row
from .optimizers import Schedule, has_momentum_or_centering, kind_of, spec_for
from .sums import Reduced

_STEP_METHODS = ("step", "update", "allreduce_grads", "_update", "_check_and_rescale_grad")
_takes_mxnets_step = unmodified_check(mx.gluon.Trainer, *_STEP_METHODS, exact=False)
_is_unmodified_updater = unmodified_check(mx.optimizer.Updater, "__call__")
_NO_MEMORY = "There is too little free memory to lay the parameters out in buckets."


def check_update(trainer: Trainer) -> None:
    """Raise `Unsupported` unless a `CompiledUpdate` will serve once a step has made the states."""
    if not _takes_mxnets_step(trainer):
        raise Unsupported(f"{name_of(trainer)} takes its own step.")
    kind_of(trainer.optimizer)
    parameters = trainers.parameters_of(trainer)
    for parameter in parameters:
        is_trained = parameter.grad_req != "null"
        if is_sparse(parameter) or (is_trained and has_sparse_gradient(parameter)):
            raise Unsupported(f"{parameter.name} is sparse, or its gradient is.")
        check_parameter(parameter)
    if all(parameter.grad_req == "null" for parameter in parameters):
        raise Unsupported("Every parameter is frozen.")
    if len({*parameters}) < len(parameters):
        raise Unsupported("The trainer lists a parameter twice.", "List each once.")
    if trainers.update_site(trainer).is_store:
        check_sums_are_known(trainer)
        if trainers.loss_scaler(trainer) is not None:
            raise Unsupported(
                "The kvstore updates the weights before AMP's loss scaler has seen the gradients.",
                "Give the Trainer update_on_kvstore=False.",
            )


class _Updater(NamedTuple):
    """What stands in for one of the trainer's updaters."""

    schedule: Schedule
    kernels: list[Kernels]  # one for each type of weight


class CompiledUpdate(EagerUpdate):
    """Gives the same result as the trainer's own step, or its constructor raises `Unsupported`.

    Args:
        trainer: A trainer that has taken a step, and so has its kvstore and optimizer states.
        release_memory: Is called before parameters are moved into buckets, to drop the graphs that
            refer to their old arrays.
    """

    def __init__(self, trainer: Trainer, release_memory: Callable[[], None]) -> None:
        super().__init__(trainer)
        check_update(trainer)
        self._optimizer = optimizer = trainer.optimizer
        self._kind = kind_of(optimizer)
        self._has_momentum_or_centering = has_momentum_or_centering(optimizer, self._kind)
        self._in_store = trainers.update_site(trainer).is_store
        self._scaler = trainers.loss_scaler(trainer)
        parameters = trainers.parameters_of(trainer)
        trained = {index: each for index, each in enumerate(parameters) if each.grad_req != "null"}
        _check_states(trainer, trained)
        self._exchange = Exchange(trainer)
        contexts = trainers.contexts_of(trainer)
        if any(map(is_gpu, contexts)):
            empty_pools(contexts)  # this also raises any earlier error, outside the `try`
        try:
            with mx.autograd.pause():
                self._updaters = self._lay_out(trained, release_memory)
        except mx.MXNetError as error:
            if "memory" not in str(error).lower():
                raise
            recover_from_error(contexts)
            self.release()
            raise Unsupported(_NO_MEMORY) from None
        self._weights = [array for each in trained.values() for array in each._data]
        self._watch = _watch(trainer)

    def is_current(self, trainer: Trainer) -> bool:
        return (
            trainer is self.trainer
            and self._watch.sees_no_change()
            and self._exchange.is_current()
            and has_momentum_or_centering(self._optimizer, self._kind)
            == self._has_momentum_or_centering
        )

    def has_every_gradient(self) -> bool:
        """If a gradient is stale, the trainer must take the step, to raise or to leave it out."""
        return all_fresh(self._weights)

    def release(self) -> None:
        self._updaters = []
        self._exchange.release()

    def computing_gradients(self) -> list[Parameter]:
        return []  # or it would not have been compiled

    def _sum_on_each_device(self) -> None:
        self._exchange.sum()

    def apply(self, size: float, reduced: Reduced | None, ignore_stale_grad: bool) -> None:
        optimizer = self._optimizer
        optimizer.rescale_grad = trainers.gradient_scale(self.trainer) / size
        if reduced is None or self._in_store:
            self._exchange.sum()
        if self._scaler and self._scaler.has_overflow(trainers.parameters_of(self.trainer)):
            return
        for schedule, kernels in self._updaters:
            rates = schedule.advance()
            for each in kernels:
                each.push(each.spec.options(optimizer), rates)
        self._exchange.copy_back()
        if not self._in_store or reduced is not None or ignore_stale_grad:  # as in `EagerUpdate`
            set_all_fresh(self._weights, False)

    def describe(self) -> str:
        """How the weights are updated, in words for `explain`."""
        kernels = self._updaters[0].kernels
        if all(each.is_c_kernel for each in kernels):
            return "in one compiled kernel"
        return "by MXNet's operator, " + (
            "on flat buckets" if self._is_flat else "without its Python"
        )

    def _lay_out(
        self, trained: Mapping[int, Parameter], release_memory: Callable[[], None]
    ) -> list[_Updater]:
        """Choose the exchange, move the optimizer's states into its buckets, and make kernels."""
        trainer = self.trainer
        stored = {}
        if self._in_store:
            store = trainers.store_of(trainer)
            stored = {i: arrays_in_store(store, i, each._grad) for i, each in trained.items()}
            del store  # so that its memory can be freed when it is made dormant
        schedules = _schedules(trainer, trained, stored)
        buckets = self._choose_exchange(trained, stored, release_memory)
        self._is_flat = any(bucket.is_flat for bucket in buckets)
        updaters = []
        for device, (updater, schedule) in enumerate(zip(trainers.updaters(trainer), schedules)):
            pairs: Sequence[tuple[Array, Array]] = self._exchange.stored or [
                (bucket.gradients[device], bucket.weights[device]) for bucket in buckets
            ]
            rows: dict[type, list[Row]] = {}
            for bucket, (gradient, weights) in zip(buckets, pairs):
                columns = zip(*(arrays_in(updater.states[index]) for index in bucket.indices))
                states = [bucket.adopt(column, weights.context) for column in columns]
                rows.setdefault(bucket.dtype, []).append(Row(bucket, [weights, gradient, *states]))
                if is_gpu(weights.context):
                    empty_pools([weights.context])
            kernels = [Kernels(spec_for(self._optimizer, key), each) for key, each in rows.items()]
            updaters.append(_Updater(schedule, kernels))
        if any(map(is_gpu, trainers.contexts_of(trainer))):
            empty_pools(trainers.contexts_of(trainer))
        return updaters

    def _choose_exchange(
        self,
        trained: Mapping[int, Parameter],
        stored: dict[int, StoredArrays],
        release_memory: Callable[[], None],
    ) -> list[Bucket]:
        """Set `_exchange` to the quickest that serves, and return the buckets that it works on.

        This may empty `stored`, so that the memory of the trainer's own kvstore is freed.
        """
        trainer = self.trainer
        contexts, buckets = trainers.contexts_of(trainer), one_bucket_each(trained)
        has_store = trainers.update_site(trainer) is not UpdateSite.NO_STORE
        try:
            check_sums_are_known(trainer)
        except Unsupported:
            return buckets  # the trainer sums the gradients, so they must stay where they are
        on_gpus = all(map(is_gpu, contexts))
        if has_store and HAS_KERNELS and not on_gpus:
            with suppress(ValueError):
                self._exchange = HostExchange(trainer, buckets, list(stored.values()))
                return buckets
        # Only GPUs get flat buckets. On the CPU oneDNN changes an array's layout in place, which
        # it cannot do to a view.
        if on_gpus:
            release_memory()
            counts = {
                index: max(table.get(index, 0) for table in trainers.update_counts(self._optimizer))
                for index in trained
            }
            del buckets
            buckets = plan_buckets(trainers.parameters_of(trainer), counts)
            _check_room(buckets, contexts, self._optimizer)
        if has_store:
            dormant = make_store_dormant(trainer, stored)
            stored.clear()
            if on_gpus:
                empty_pools(contexts)
        for bucket in buckets:
            bucket.flatten()
        if has_store:
            self._exchange = StoreExchange(dormant, buckets, self._in_store)
        return buckets


def _check_states(trainer: Trainer, trained: Mapping[int, Parameter]) -> None:
    """Raise `Unsupported` unless each trained parameter has the states that its operator needs."""
    devices, optimizer = len(trainers.contexts_of(trainer)), trainer.optimizer
    is_placed = all(len(each._data or ()) == devices for each in trained.values())
    if not (trainers.has_started(trainer) and is_placed) or trainer._params_to_init:
        raise NotYet("The trainer has not taken a step with all of its parameters.")
    specs = {index: spec_for(optimizer, each._data[0].dtype) for index, each in trained.items()}
    for updater in trainers.updaters(trainer):
        if not (_is_unmodified_updater(updater) and updater.optimizer is optimizer):
            raise Unsupported("The trainer's updaters have been replaced.")
        for index, parameter in trained.items():
            if not updater.states_synced.get(index):
                raise Unsupported(f"The optimizer has not yet updated {parameter.name}.")
            states, shape = list(arrays_in(updater.states[index])), parameter._data[0].shape
            if [(x.shape, x.stype) for x in states] != [(shape, "default")] * specs[index].states:
                raise Unsupported(
                    "The optimizer's states were made for other settings.", "Create a new Trainer."
                )


def _schedules(
    trainer: Trainer, trained: Mapping[int, Parameter], stored: Mapping[int, StoredArrays]
) -> list[Schedule]:
    """A `Schedule` for each updater, with the calls that the optimizer would get from it.

    A kvstore has one updater, and calls it for one key at a time, on the device that has the key.
    Without one, each device has an updater, which passes SGD several parameters at once.
    """
    optimizer = trainer.optimizer
    if stored:
        calls = [(held.weights.context.device_id, [index]) for index, held in stored.items()]
        return [Schedule(optimizer, calls)]
    schedules = []
    for updater, context in zip(trainers.updaters(trainer), trainers.contexts_of(trainer)):
        groups = [[index] for index in trained]
        if updater.aggregate_updates and kind_of(optimizer) == "SGD":
            by_type: dict[np.dtype, list[int]] = {}
            for index, parameter in trained.items():
                by_type.setdefault(np.dtype(parameter._data[0].dtype), []).append(index)
            most = optimizer.aggregate_num
            groups = [x[i : i + most] for x in by_type.values() for i in range(0, len(x), most)]
        schedules.append(Schedule(optimizer, [(context.device_id, each) for each in groups]))
    return schedules


def _check_room(buckets: Sequence[Bucket], gpus: Sequence[Context], optimizer: Optimizer) -> None:
    """Raise `Unsupported` unless each GPU has room for one more bucket, with all its copies.

    A kvstore gives whole buckets to GPUs, so one may get that much more than it had before.
    """
    flat = [bucket for bucket in buckets if bucket.is_flat]
    if flat:
        largest = max(flat, key=lambda bucket: bucket.nbytes)
        copies = len(gpus) + 1 + 2 * spec_for(optimizer, largest.dtype).states
        if min(map(free_bytes, gpus)) < copies * largest.nbytes:
            raise Unsupported(_NO_MEMORY)


def _watch(trainer: Trainer) -> Watch:
    """Watch all that the update was compiled from. Rates are read at each step, so are left out."""
    watch = Watch()
    watch.add_attributes(
        trainer,
        *("_params", "_params_to_init", "_kvstore", "_update_on_kvstore"),
        *("_optimizer", "_updaters", "_amp_loss_scaler"),
    )
    watch.add_attributes(
        trainer.optimizer,
        *("param_dict", "_all_index_update_counts", "aggregate_num", "multi_precision"),
    )
    if trainers.update_site(trainer).is_store:
        watch.add_attributes(trainers.store_of(trainer), "_updater")
    for updater in trainers.updaters(trainer):
        watch.add_attributes(updater, "optimizer", "states", "states_synced")
    for parameter in trainers.parameters_of(trainer):
        watch.add_attributes(parameter, "_data", "_grad", "_grad_req")
    return watch
