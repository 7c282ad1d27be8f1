"""Loads the weights and the optimizer of a checkpoint, once they are known to fit."""

from __future__ import annotations

import pickle
import re
from collections import defaultdict
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from .._io import codec, params_file
from .._io.npz import Archive
from .._mxnet import (
    Array,
    Context,
    Model,
    NDArray,
    Optimizer,
    Parameter,
    Trainer,
    mx,
    optimizer_state,
    trainers,
)
from .._mxnet.arrays import arrays_in
from .._mxnet.parameters import (
    all_parameters,
    computes_value,
    structural_names,
    trainer_parameters,
    trainers_of,
)
from .._mxnet.values import put_weights
from ..data._columns import columns_of
from . import trainer_state
from .manifest import ARRAYS, PARAMS, STATES, Damaged
from .store import Checkpoint


def manifest_entries(model: Model) -> dict[str, Any]:
    """What a load needs to match optimizer states to parameters, and columns to inputs."""
    return {
        "optimizer": type(model.trainer.optimizer).__name__,
        "parameters": list(trainer_parameters(model, model.trainer)),
        "columns": list(columns_of(model)),
    }


def beside_net(model: Model) -> dict[str, Parameter]:
    """The parameters that `load_checkpoint` loads although they are not in the `.params` file.

    These are the loss's, and with several trainers, any that they train outside the net. They are
    also those that compute their value, since the file has that value and not the stored one.
    """
    kinds = ("loss:", "other:") if len(trainers_of(model)) > 1 else ("loss:",)
    beside = {name: p for name, p in all_parameters(model).items() if name.startswith(kinds)}
    return {**beside, **computing_values(model)}


def computing_values(model: Model) -> dict[str, Parameter]:
    return {name: p for name, p in structural_names(model.net).items() if computes_value(p)}


def weights_beside_file(checkpoint: Checkpoint, names: Container[str]) -> dict[str, list[Any]]:
    """Each device's value of those of `names` that the checkpoint has apart from its `.params`."""
    manifest = checkpoint.manifest or {}
    # A best model has them by themselves. A numbered checkpoint has them in the run's state.
    first_worker = (manifest.get("workers") or [{}])[0]
    saved = manifest.get("loss_weights") or first_worker.get("weights", {})
    wanted = {name: x for name, x in saved.items() if name in names}
    if not wanted:
        return {}
    with Archive(checkpoint.files[ARRAYS]) as arrays:
        return codec.decode(wanted, arrays)


class _Unpickler(pickle.Unpickler):
    """Puts arrays from GPUs that this run does not use, or this machine lacks, on `contexts`."""

    def __init__(self, file: BinaryIO, contexts: list[Context]) -> None:
        super().__init__(file)
        self._contexts = contexts

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if not (isinstance(found, type) and issubclass(found, NDArray)):
            return found
        contexts = self._contexts

        def choose(gpu: Context) -> Context:
            return gpu if gpu in contexts else contexts[gpu.device_id % len(contexts)]

        def restore(array: Array, state: dict[str, Any]) -> None:
            saved = state["handle"]
            array.__class__ = found  # the subclass below exists only to get this call
            array.__setstate__({"handle": saved and params_file.with_gpu_replaced(saved, choose)})

        return type(name, (found,), {"__slots__": (), "__setstate__": restore})


class SavedModel:
    """A checkpoint that has been checked against a model. The model is unchanged until `apply`."""

    def __init__(self, model: Model, checkpoint: Checkpoint, with_optimizer: bool = True) -> None:
        self._model, self.checkpoint = model, checkpoint
        self._params_path = checkpoint.files[PARAMS]
        try:
            self._entries = params_file.contents(self._params_path)
        except (OSError, ValueError) as error:
            raise Damaged(f"{checkpoint.name}{PARAMS} cannot be read: {error}") from None
        # A net that overrides `save_parameters` must be loaded by its own `load_parameters`.
        self._own_format = type(model.net).save_parameters is not mx.gluon.Block.save_parameters
        if not self._own_format:
            self._refuse("architecture", self._weight_mismatches())
        self.columns = (checkpoint.manifest or {}).get("columns", [])
        self._indices: dict[int, int] | None = None  # set once the optimizer is known to fit
        self._further = (checkpoint.manifest or {}).get("further_trainers", [])
        if with_optimizer:
            self.read_optimizer()

    def read_optimizer(self) -> None:
        """Read and check the optimizers too. If this raises, the weights can still be applied."""
        self._refuse("optimizer", self._further_mismatches())
        self._states, self._optimizer = self._read_states()
        self._indices = self._match_optimizer()

    def apply(self) -> None:
        """Load the net's weights, and the first trainer's optimizer if that has been read."""
        net, trainer = self._model.net, self._model.trainer
        if self._own_format:
            net.load_parameters(str(self._own_name()), ctx=self._model.context)
        else:
            parameters = structural_names(net)
            values = params_file.load(self._params_path, self._entries)
            put_weights(
                trainers_of(self._model), {parameters[name]: [x] for name, x in values.items()}
            )
        if any(self.columns):
            columns_of(self._model)[:] = self.columns
        if self._indices is not None:
            self._apply_optimizer(trainer, self._indices)

    def apply_further_trainers(self) -> None:
        """Load the trainers after the first. They need their weights' shapes, so do this last."""
        if self._further and self._indices is not None:
            with Archive(self.checkpoint.files[ARRAYS]) as arrays:
                states = codec.decode(self._further, arrays, self._model.context)
            for trainer, state in zip(trainers_of(self._model)[1:], states):
                trainer_state.restore(self._model, trainer, state)

    def apply_beside_net(self) -> None:
        """Load each parameter of `beside_net` that the checkpoint has in the same shape."""
        parameters, in_net = beside_net(self._model), computing_values(self._model)
        for name, values in weights_beside_file(self.checkpoint, parameters).items():
            if name in in_net:  # the file has the net's other weights as their mean over devices
                values = [np.mean(values, axis=0, dtype=np.float64).astype(values[0].dtype)]
            if not params_file.misfit(parameters[name], values[0].shape, values[0].dtype):
                weights = {parameters[name]: list(map(params_file.as_mxnet, values))}
                put_weights(trainers_of(self._model), weights, masters=self._indices is None)

    def _own_name(self) -> Path:
        """The weights' file by its real name, since the net may keep other files beside it.

        If another process has replaced that file, it is the path of the one that we hold open.
        """
        path = self.checkpoint.folder / f"{self.checkpoint.name}{PARAMS}"
        return path if path.exists() and path.samefile(self._params_path) else self._params_path

    def _refuse(self, what: str, mismatches: list[str]) -> None:
        if mismatches:
            more = f"; and {len(mismatches) - 5} more" if len(mismatches) > 5 else ""
            raise ValueError(
                f"The checkpoint {self.checkpoint.folder / self.checkpoint.name} is from "
                f"another {what}: {'; '.join(mismatches[:5])}{more}. Nothing was loaded. "
                "Build what it was saved from, or use another model_dir or model_prefix."
            )

    def _weight_mismatches(self) -> list[str]:
        parameters, entries = structural_names(self._model.net), self._entries
        mismatches = [f"{name} is not in the file" for name in parameters if name not in entries]
        for name, entry in entries.items():
            if name not in parameters:
                mismatches.append(f"{name} is not in the net")
            elif misfit := params_file.misfit(parameters[name], entry.shape, entry.dtype):
                mismatches.append(f"{name} {misfit}")
        return mismatches

    def _further_mismatches(self) -> list[str]:
        further = trainers_of(self._model)[1:]
        if len(further) != len(self._further):
            return [f"its number of trainers is {len(self._further) + 1}, not {len(further) + 1}"]
        return [
            f"for trainer[{index}], {mismatch}"
            for index, (trainer, state) in enumerate(zip(further, self._further), 1)
            for mismatch in trainer_state.mismatches(self._model, trainer, state)
        ]

    def _read_states(self) -> tuple[dict[int, Any], Optimizer]:
        path = self.checkpoint.folder / f"{self.checkpoint.name}{STATES}"
        saved = (self.checkpoint.manifest or {}).get("optimizer")
        self._check_kind(saved)
        try:
            with open(self.checkpoint.files[STATES], "rb") as file:
                states, optimizer = _Unpickler(file, self._model.context).load()
            if not (isinstance(states, dict) and isinstance(optimizer, mx.optimizer.Optimizer)):
                raise TypeError("it holds no optimizer")
        except Exception as error:
            # With a manifest the bytes have been verified. The fault is then in this process,
            # and an older checkpoint would fail in the same way.
            if saved:
                raise ValueError(
                    f"{path} does not load: {error!r}. Define the optimizer and scheduler "
                    "classes that it was saved with before you load it."
                ) from error
            raise Damaged(f"{path.name} cannot be read: {error!r}") from None
        self._check_kind(type(optimizer).__name__)
        return states, optimizer

    def _check_kind(self, saved: str | None) -> None:
        current = type(self._model.trainer.optimizer).__name__
        if saved not in (None, current):
            self._refuse("optimizer", [f"it has {saved}, and the trainer has {current}"])

    def _match_optimizer(self) -> dict[int, int]:
        """Map each parameter's index in the saved trainer to its index in the present one."""
        names = list(trainer_parameters(self._model, self._model.trainer))
        manifest = self.checkpoint.manifest
        saved = manifest["parameters"] if manifest else self._infer_order(names)
        mismatches = [f"only the trainer updates {name}" for name in names if name not in saved]
        mismatches += [f"only the file updates {name}" for name in saved if name not in names]
        self._refuse("optimizer", mismatches)
        index_of = {name: index for index, name in enumerate(names)}
        return {index: index_of[name] for index, name in enumerate(saved)}

    def _infer_order(self, names: list[str]) -> list[str]:
        """Work out which parameter each state of one of MXNet's own checkpoints belongs to.

        A trainer sorts its parameters by name, so "dense10" comes before "dense9". The numbers
        depend on how many layers the saving process had made before, and only the shapes of the
        states can tell that. The present order is preferred if it fits.
        """
        parameters, order = trainers.parameters_of(self._model.trainer), list(names)
        if any(not (isinstance(index, int) and 0 <= index < len(names)) for index in self._states):
            self._refuse("optimizer", ["it has state for more parameters than the trainer has"])

        def fits(index: int, name: str) -> bool:
            shapes = {array.shape for array in arrays_in(self._states.get(index))}
            return not shapes or name not in self._entries or self._entries[name].shape in shapes

        families = defaultdict(list)
        for index, parameter in enumerate(parameters):
            families[re.split("[0-9]", parameter.name)[0]].append(index)
        for slots in families.values():
            for candidate in _orders({index: parameters[index].name for index in slots}):
                if all(fits(slot, names[index]) for slot, index in zip(slots, candidate)):
                    for slot, index in zip(slots, candidate):
                        order[slot] = names[index]
                    break
            else:
                wrong = [names[slot] for slot in slots if not fits(slot, names[slot])]
                self._refuse("optimizer", [f"the state for {name} does not fit" for name in wrong])
        return order

    def _apply_optimizer(self, trainer: Trainer, indices: dict[int, int]) -> None:
        """Fill the existing optimizer and scheduler, so that the user's references stay live."""
        trainers.start(trainer)
        optimizer, saved = trainer.optimizer, dict(vars(self._optimizer))
        scheduler = saved["lr_scheduler"]
        if type(scheduler) is type(optimizer.lr_scheduler) and hasattr(scheduler, "__dict__"):
            vars(optimizer.lr_scheduler).update(vars(saved.pop("lr_scheduler")))
        del saved["param_dict"]
        for table in ("lr_mult", "wd_mult", "idx2name"):
            saved[table] = {indices.get(key, key): value for key, value in saved[table].items()}
        vars(optimizer).update(saved)

        def reindexed(table: dict[int, Any]) -> dict[int, Any]:
            return {indices[index]: value for index, value in table.items()}

        counts = map(reindexed, saved["_all_index_update_counts"].values())
        optimizer_state.set_states(trainer, reindexed(self._states), counts)


def _orders(names: dict[int, str]) -> Iterator[list[int]]:
    """The parameters' present order, then their orders if the first layer had number 0 to 1000."""
    yield list(names)
    parts = {index: re.fullmatch(r"([^0-9]*)([0-9]+)(.*)", name) for index, name in names.items()}
    numbered = {index: match for index, match in parts.items() if match}
    if len(numbered) == len(names):
        first = min(int(match[2]) for match in numbered.values())
        for shift in range(-first, 1001 - first):
            renamed = {index: f"{int(m[2]) + shift}{m[3]}" for index, m in numbered.items()}
            yield sorted(names, key=renamed.__getitem__)
