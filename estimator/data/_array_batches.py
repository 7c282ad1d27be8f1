"""Builds a batch of a dataset in memory with one gather a field, in place of one read a sample."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .._mxnet import Data, NDArray, mx
from .._mxnet.arrays import TYPE_FLAGS, from_numpy
from .._mxnet.unmodified import untouched
from ._transforms import Step, looked_up, steps_of, transformed

_data = mx.gluon.data
_is_plain_loader = untouched(_data.DataLoader, "__iter__", "_prefetch_iter")
_is_arrays = untouched(_data.ArrayDataset, "__getitem__")
_is_downloaded = untouched(_data.dataset._DownloadedDataset, "__getitem__", exact=False)
_is_sampled = untouched(_data.dataset._SampledDataset, "__getitem__")
_is_transformed = untouched(_data.dataset._LazyTransformDataset, "__getitem__")
_is_of_first = untouched(_data.dataset._TransformFirstClosure, "__call__")


class _Recipe(NamedTuple):
    fields: list[Any]
    selections: list[list[int]]  # each maps the indices of one dataset to those of the next inside
    steps: list[Step]  # for the first field


def can_gather(loader: Data) -> bool:
    return (
        _is_plain_loader(loader)
        and loader._batchify_fn is _data.dataloader.default_batchify_fn
        and loader._num_workers == 0
        and not loader._pin_memory
        and loader._iter is None
        and not loader.auto_reload
        and _recipe_for(loader._dataset) is not None
    )


def gathered(loader: Data, index_batches: Iterator[Any]) -> Iterator[Any]:
    for samples in index_batches:
        dataset = loader._dataset  # read anew, like its fields: a handler may have replaced them
        recipe = _recipe_for(dataset)
        batch = None if recipe is None else _gather(recipe, samples)
        yield loader._batchify_fn([dataset[i] for i in samples]) if batch is None else batch


def _recipe_for(dataset: Any) -> _Recipe | None:
    if _is_arrays(dataset):
        return _Recipe(dataset._data, [], [])
    if _is_downloaded(dataset) and dataset._transform is None:  # MNIST, CIFAR and their like
        return _Recipe([dataset._data, dataset._label], [], [])
    if _is_sampled(dataset) and (inner := _recipe_for(dataset._dataset)):
        return inner._replace(selections=[dataset._indices, *inner.selections])
    if _is_transformed(dataset) and _is_of_first(dataset._fn):
        inner, steps = _recipe_for(dataset._data), steps_of(dataset._fn._fn)
        if inner and steps is not None and type(inner.fields[0]) is NDArray:
            return inner._replace(steps=[*inner.steps, *steps])
    return None


def _gather(recipe: _Recipe, samples: Any) -> Any:
    """None where the plain path must say what the batch is, or what is wrong with it."""
    if not isinstance(samples, (list, np.ndarray)):
        return None
    for selection in recipe.selections:
        samples = [selection[index] for index in samples]
    indices = np.asarray(samples)
    if indices.ndim != 1 or indices.dtype.kind not in "iu" or not indices.size:
        return None
    indices = indices.astype(np.intp, copy=False)
    others = [_take(field, indices) for field in recipe.fields[1:]]
    if any(field is None for field in others):
        return None
    if (first := _first_field(recipe, indices)) is None:  # last, for it may draw random numbers
        return None
    fields = [first, *others]
    if mx.is_np_array():
        fields = [field.as_np_ndarray() for field in fields]
    return fields if len(fields) > 1 else fields[0]


def _first_field(recipe: _Recipe, indices: np.ndarray) -> Any:
    field, steps = recipe.fields[0], recipe.steps
    if steps and (batch := looked_up(field, indices, steps)) is not None:
        return batch
    batch = _take(field, indices)
    return transformed(batch, steps) if steps and batch is not None else batch


def _take(field: Any, indices: np.ndarray) -> Any:
    if type(field) is np.ndarray:
        if field.dtype not in TYPE_FLAGS or not field.size:
            return None
        # `take` would first copy the whole of an array that is not contiguous.
        rows = field.take(indices, axis=0) if field.flags.c_contiguous else field[indices]
        return from_numpy(np.ascontiguousarray(rows), mx.current_context())
    if type(field) is (mx.np.ndarray if mx.is_np_array() else NDArray):
        shape, context = field.shape, field.context
        if len(shape) < 2 or np.dtype(field.dtype) not in TYPE_FLAGS:
            return None
        if indices.min() < 0 or indices.max() >= shape[0]:
            return None
        positions = from_numpy(indices.astype(np.int64, copy=False), context)
        return mx.nd.take(field.as_nd_ndarray(), positions)
    return None
