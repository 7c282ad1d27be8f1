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
        second_argument = given["val_data"] if first == "train_data" else batch_axis
        _check_not_apart(given[first], second_argument)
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


def _check_not_apart(first: Any, second: Any) -> None:
    """Keras takes the labels as the second argument."""
    one, other = (getattr(each, "shape", ()) for each in (first, second))
    if one and other and one[0] == other[0] and one != other:
        raise ValueError(
            f"The first two arguments are arrays of shapes {one} and {other}. "
            "Give the inputs and the labels together, as one tuple: (x, y)."
        )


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
    if isinstance(values, tuple):
        raise ValueError(
            f"{name} holds a tuple within its tuple. Give the arrays side by side, as (x1, x2, y), "
            "and choose with BatchProcessor(inputs=[0, 1], labels=2)."
        )
    if isinstance(values, NDArray):
        if values.stype != "default":
            raise _not_dense_numbers(values, name)
        return values
    array = np.asarray(values)
    if array.dtype == object and _is_table_of_numbers(values):  # with a column of truths
        array = array.astype(np.float64)
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise _not_dense_numbers(values, name)
    return _as_floats(array, _float_type(net))


def _not_dense_numbers(values: Any, name: str) -> ValueError:
    return ValueError(
        f"{name} holds a {type(values).__name__} that is not a dense array of numbers, with a "
        "row for each sample. Convert it, or pass a DataLoader."
    )


def _is_table_of_numbers(values: Any) -> bool:
    return hasattr(values, "columns") and all(each.kind in "biuf" for each in values.dtypes)


def _as_floats(array: np.ndarray, of_net: Any) -> np.ndarray:
    """MXNet casts nothing, and reads indices as floats too. No index may change, nor overflow."""
    if array.dtype == of_net:
        return array
    is_whole = array.dtype.kind != "f" or np.array_equal(array, np.trunc(array), equal_nan=True)
    for kind in (of_net, np.float32):
        with np.errstate(over="ignore"):
            cast = array.astype(kind, copy=False)
        if is_whole and np.array_equal(cast, array, equal_nan=True):
            return cast
        if not is_whole and np.array_equal(np.isinf(cast), np.isinf(array)):
            return cast
    return array if array.dtype.kind == "f" else array.astype(np.int64, copy=False)


def _float_type(net: Block) -> Any:
    kinds = (np.dtype(parameter.dtype) for parameter in net.collect_params().values())
    return next((kind for kind in kinds if kind.kind == "f"), np.float32)
