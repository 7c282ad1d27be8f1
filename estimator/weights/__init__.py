"""Saves and loads a net's weights as `.params`, `.npz`, `.h5` or `.safetensors`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._checks import warn
from .._io import atomic, params_file
from .._mxnet import Block, Parameter
from .._mxnet.arrays import BFLOAT16, as_type
from .._mxnet.parameters import arrays_of, distinct_parameters, structural_names
from .._mxnet.values import distinct_values, put_weights
from . import _matching
from ._formats import Listing, Stored, format_of

__all__ = ["Report", "load", "save"]


class Report(NamedTuple):
    """What `load` did, by the net's structural names."""

    loaded: list[str]
    missing: list[str]  # in the net only
    unexpected: list[str]  # in the file only, by the file's names
    mismatched: dict[str, str]  # in both, with the reason that it did not fit


def save(net: Block, path: str | os.PathLike[str]) -> None:
    """Write the weights under their structural names. The file is replaced whole or not at all."""
    path, arrays = Path(path), {}
    _, write = format_of(path)
    for name, parameter in distinct_parameters(net).items():
        if not arrays_of(parameter):
            raise ValueError(f"{name} has no value yet. Initialise the net and run it once.")
        arrays[name] = _value(parameter)
        if arrays[name].dtype == BFLOAT16 and path.suffix.lower() != ".params":  # numpy lacks it
            arrays[name] = as_type(arrays[name], np.float32)
    with atomic.replacing(path) as staged:
        write(staged, arrays)


def load(
    net: Block,
    path: str | os.PathLike[str],
    *,
    match: str | None = None,
    skip: bool = False,
    layout: str = "mxnet",
) -> Report:
    """Load weights, cast to each parameter's type. If it raises, nothing has changed.

    `match` is "name" or "order"; the default is by name unless the file has none. With `skip`,
    what fits is loaded and the rest reported. `layout="tensorflow"` converts dense and
    convolution kernels.
    """
    _check_options(match, layout)
    path = Path(path)
    listed, _ = format_of(path)
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path} to load weights from.")
    with _reading(path), listed(path) as listing:
        report, values = _plan(net, listing, match, skip, layout == "tensorflow")
    return _apply(report, values, skip, str(path))


def _check_options(match: str | None, layout: str) -> None:
    if match not in (None, "name", "order") or layout not in ("mxnet", "tensorflow"):
        raise ValueError(
            f"match is {match!r} and layout is {layout!r}. "
            "Choose match from 'name' and 'order', and layout from 'mxnet' and 'tensorflow'."
        )


def _copy(net: Block, source: Any, match: str | None, skip: bool) -> Report:
    """`load`, from another net."""
    parameters = distinct_parameters(source).items()
    arrays = {name: _value(each) for name, each in parameters if arrays_of(each)}
    listing = {name: Stored(array.shape, array.view) for name, array in arrays.items()}
    return _apply(*_plan(net, listing, match or "name", skip, False), skip, "the source net")


def _value(parameter: Parameter) -> np.ndarray:
    """The mean over devices, which would round values that are alike on all."""
    first, *others = (array.asnumpy() for array in distinct_values(parameter))
    if all(other.tobytes() == first.tobytes() for other in others):
        return first
    return as_type(np.mean([as_type(x, np.float64) for x in (first, *others)], 0), first.dtype)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (ImportError, PermissionError, Warning):
        raise
    except Exception as error:  # each library has errors of its own for a damaged file
        raise ValueError(
            f"{path} is not a whole {path.suffix} file: {error}. Nothing was loaded. "
            "Check its suffix, or copy it again."
        ) from error


def _paired(net: Block, listing: Listing, match: str | None, tensorflow: bool) -> dict[str, str]:
    if tensorflow and (pairs := _matching.from_keras_3(net, list(listing))):
        return pairs
    if not (match == "order" or (match is None and _matching.is_positional(listing))):
        return _matching.by_name(net, list(listing), tensorflow)
    pairs = _matching.by_order(list(distinct_parameters(net)), list(listing))
    shapes = {key: stored.shape for key, stored in listing.items()}
    is_sorted = any(stored.is_sorted for stored in listing.values())
    if is_sorted and (alike := _matching.order_is_a_guess(pairs, shapes)):
        warn(
            f"The file records no order, so its arrays are taken by their sorted names, and "
            f"{' and '.join(alike)} would fit in each other's place. If that is not the net's "
            "order, name the net's layers as the file does, and match by name."
        )
    return pairs


def _plan(
    net: Block, listing: Listing, match: str | None, skip: bool, tensorflow: bool
) -> tuple[Report, dict[Any, np.ndarray]]:
    parameters = distinct_parameters(net)
    listing = _matching.weights_among(listing, net)
    pairs = _paired(net, listing, match, tensorflow)
    conversions = _matching.from_tensorflow(net) if tensorflow else {}
    mismatched = {}
    for name, key in pairs.items():
        stored, convert = listing[key], conversions.get(parameters[name], np.asarray)
        # A view of one zero has the shape that the header claims, and takes no memory.
        fault = stored.fault or params_file.misfit(
            parameters[name], convert(np.broadcast_to(np.int8(0), stored.shape)).shape
        )
        if fault:
            mismatched[name] = fault
    used = {*pairs.values(), *(alias for alias in structural_names(net) if alias not in parameters)}
    report = Report(
        [name for name in parameters if name in pairs and name not in mismatched],
        [name for name in parameters if name not in pairs],
        [key for key in listing if key not in used],
        mismatched,
    )
    report.unexpected[:] = [
        f"{key}, which {listing[key].fault}," if listing[key].fault and not skip else key
        for key in report.unexpected
    ]
    values = {}
    for name in report.loaded if skip or not any(report[1:]) else ():
        parameter = parameters[name]
        array = conversions.get(parameter, np.asarray)(listing[pairs[name]].read())
        values[parameter] = np.ascontiguousarray(as_type(array, parameter.dtype))
    return report, values


def _apply(report: Report, values: dict[Any, np.ndarray], skip: bool, source: str) -> Report:
    if any(report[1:]) and not skip:
        lines = [f"{name} {fault}" for name, fault in report.mismatched.items()]
        lines += [f"{name} is not in the file" for name in report.missing]
        lines += [f"{name} is not in the net" for name in report.unexpected]
        raise ValueError(
            "\n  ".join([f"The weights of {source} do not fit, so none was loaded:", *lines])
            + "\nPass skip=True to load what fits, match='order' if only the names differ, "
            "or layout='tensorflow' for TensorFlow's kernels."
        )
    put_weights(None, {each: [params_file.as_mxnet(array)] for each, array in values.items()})
    return report
