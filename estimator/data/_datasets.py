"""Makes loaders of the data sets and arrays that are given with `batch_size`."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._checks import check_count
from .._mxnet import Block, Data, NDArray, mx
from ._batches import Batches, check_data

_DATA = mx.gluon.data


def batched(net: Block, batch_size: int | None, batch_axis: int, **given: Any) -> list[Data]:
    """The data by their arguments' names. The first is required, and `train_data` is shuffled."""
    first = next(iter(given))
    if batch_size is not None:
        size = check_count("batch_size", batch_size)
        names = [name for name, data in given.items() if _lacks_batches(data)]
        if not names:
            check_data(given[first], first)
            raise ValueError("batch_size is given, but the data has its own batches. Leave it out.")
        if batch_axis != 0:
            raise ValueError(
                f"batch_size puts the samples along axis 0, but batch_axis is {batch_axis}. "
                "Make the batches yourself, and wrap them in estimator.Batches(...)."
            )
        for name in names:
            dataset = _dataset(given[name], name, net)
            given[name] = _DATA.DataLoader(dataset, size, shuffle=name == "train_data")
    check_data(given[first], first)
    return list(given.values())


def _lacks_batches(data: Any) -> bool:
    return not (data is None or data is False or isinstance(data, (_DATA.DataLoader, Batches)))


def _dataset(data: Any, name: str, net: Block) -> Any:
    if isinstance(data, _DATA.Dataset):
        return data
    if not (isinstance(data, tuple) or hasattr(data, "shape")):  # a list may be one of samples
        raise ValueError(
            f"With batch_size, {name} must be a Dataset, an array, or a tuple of arrays such as "
            f"(x, y), but it is a {type(data).__name__}."
        )
    fields = [_field(x, name, net) for x in (data if isinstance(data, tuple) else [data])]
    lengths = [len(field) for field in fields]
    if len(set(lengths)) != 1:
        raise ValueError(
            f"The arrays of {name} have the lengths {lengths}. Give each an entry for every sample."
        )
    return _DATA.ArrayDataset(*fields)


def _field(values: Any, name: str, net: Block) -> Any:
    if isinstance(values, NDArray):
        return values
    array = np.asarray(values)
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise ValueError(
            f"{name} holds a {type(values).__name__} that is not a dense array of numbers, with a "
            "row for each sample. Convert it, or pass a DataLoader."
        )
    if array.dtype.kind in "bf":  # numpy's default is float64, and MXNet casts nothing
        return array.astype(_float_type(net), copy=False)
    return (
        array
        if array.dtype in (np.uint8, np.int8, np.int32)
        else array.astype(np.int64, copy=False)
    )


def _float_type(net: Block) -> Any:
    kinds = (np.dtype(parameter.dtype) for parameter in net.collect_params().values())
    return next((kind for kind in kinds if kind.kind == "f"), np.float32)
