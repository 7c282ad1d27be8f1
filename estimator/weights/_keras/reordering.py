"""Puts the features of flattened maps in the net's order."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..._mxnet import Parameter
from .._formats import Stored
from .dataflow import Dataflow
from .flattening import Run
from .targets.base import Target
from .targets.kernels import Convolution

Arrays = dict[Parameter, Stored]


def reorder(
    arrays: Arrays, targets: list[Target], flow: Dataflow, is_channels_last: bool
) -> tuple[Arrays, list[Parameter]]:
    """The arrays that change, and the parameters whose order cannot be told.

    `is_channels_last` says whether the Keras model can be taken to have flattened its maps so.
    """
    changed: Arrays = {}
    unknown = list(_unexplained(arrays, targets, flow))
    for axis, orders in ((-1, flow.orders.read), (0, flow.orders.made)):
        for parameter, runs in orders.items():
            array = changed.get(parameter, arrays.get(parameter))
            if not runs or array is None or array.shape[axis] == 1:
                continue
            indices = _keras_indices(runs, array.shape[axis])
            if indices is not None and (np.diff(indices) == 1).all():
                continue
            if indices is not None and is_channels_last:
                changed[parameter] = _taken(array, indices, axis)
            else:
                unknown.append(parameter)
    return changed, unknown


def _taken(array: Stored, indices: np.ndarray, axis: int) -> Stored:
    return array._replace(read=lambda: array.read().take(indices, axis))


def _unexplained(arrays: Arrays, targets: list[Target], flow: Dataflow) -> Iterator[Parameter]:
    """Where the graph does not show a layer's input, it should have the last layer's width."""
    if not any(isinstance(each, Convolution) and each.is_channels_first for each in targets):
        return
    sized = [target for target in targets if target.widths]
    for before, target in zip([None, *sized], sized):
        weight = target.parameters[0]
        if weight not in arrays:
            continue
        shape = arrays[weight].shape
        if target.kind in ("dense", "recurrent", "forward"):
            is_same_width = before is not None and shape[-1] in before.widths
            if flow.orders.read.get(weight) is None and not is_same_width:
                yield weight
        elif isinstance(target, Convolution) and before and before.kind == "dense":
            channels = shape[0] if target.is_transposed else shape[1] * target.options["num_group"]
            maker = before.parameters[0]
            if not (flow.is_whole or maker in flow.orders.made or channels in before.widths):
                yield maker


def _keras_indices(runs: tuple[Run, ...], total: int) -> np.ndarray | None:
    """For each of Gluon's features, its index in Keras. None if the runs' sizes cannot be told."""
    if not all(run.channels for run in runs):
        return None
    if not runs or sum(run.size or run.channels for run in runs) == total:
        return np.arange(total)  # each map has a single position
    rest = total - sum(run.size for run in runs)
    unknown = [run for run in runs if not run.size]
    if len(unknown) != 1 or rest <= 0 or rest % unknown[0].channels:
        return None
    parts = np.split(np.arange(total), np.cumsum([run.size or rest for run in runs])[:-1])
    return np.concatenate([x.reshape(-1, run.channels).T.ravel() for x, run in zip(parts, runs)])
