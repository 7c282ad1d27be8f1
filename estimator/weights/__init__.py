"""Saves and loads a net's weights as `.params`, `.npz`, `.h5` or `.safetensors`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .._io import atomic, params_file
from .._mxnet import Block, Parameter
from .._mxnet.arrays import BFLOAT16, as_type
from .._mxnet.parameters import arrays_of, distinct_parameters, structural_names
from .._mxnet.values import distinct_values, put_weights
from . import _matching
from ._formats import Listing, Stored, format_of, listed
from ._matching import Matched

__all__ = ["Report", "load", "save"]


class Report(NamedTuple):
    """What `load` did. Parameters go by their structural names, such as "0.weight".

    Attributes:
        loaded: The parameters that were loaded.
        missing: The parameters for which the file has no array.
        unexpected: The arrays for which the net has no parameter, by their names in the file.
        mismatched: The parameters whose arrays do not fit, each with the reason.

    Example:
        >>> from estimator import weights
        >>> from mxnet import gluon
        >>> net = gluon.nn.Dense(3, in_units=8)
        >>> net.initialize()
        >>> weights.save(net, "net.npz")
        >>> wider = gluon.nn.Dense(3, in_units=9)
        >>> wider.initialize()
        >>> weights.load(wider, "net.npz", skip=True).mismatched
        {'weight': 'has the shape (3, 9) in the net and (3, 8) in the file'}
    """

    loaded: list[str]
    missing: list[str]
    unexpected: list[str]
    mismatched: dict[str, str]


def save(net: Block, path: str | os.PathLike[str], *, layout: str = "mxnet") -> None:
    """Save a net's weights under their structural names, such as "0.weight".

    An existing file is replaced whole or not at all. A weight that differs between devices, as
    running statistics do, is saved as its mean.

    Args:
        net: The block whose parameters to save.
        path: The file to write. Its suffix picks the format: `.params`, `.npz`, `.h5` (or
            `.hdf5`) or `.safetensors`.
        layout: "mxnet"; or "torch", to write a `.safetensors` file with the names and shapes that
            `load_state_dict` expects of the same architecture in PyTorch.

    Raises:
        ValueError: If the layout is unknown, the suffix names no format for it, a parameter has no
            value yet, or a layer cannot be converted.
        OSError: If the file cannot be written.
        ImportError: If the format needs h5py or safetensors, and that is not installed.

    Example:
        >>> from estimator import weights
        >>> import numpy as np
        >>> from mxnet import gluon
        >>> net = gluon.nn.Sequential()
        >>> net.add(gluon.nn.Dense(3, in_units=8))
        >>> net.initialize()
        >>> weights.save(net, "net.npz")
        >>> with np.load("net.npz") as file:
        ...     print({name: array.shape for name, array in file.items()})
        {'0.weight': (3, 8), '0.bias': (3,)}
    """
    path, arrays = Path(path), {}
    if layout not in ("mxnet", "torch"):
        raise ValueError(f"layout is {layout!r}, but weights are saved as 'mxnet' or 'torch'.")
    if layout == "torch" and path.suffix.lower() != ".safetensors":
        raise ValueError(
            f"layout='torch' writes a .safetensors file, so name it {path.stem}.safetensors and "
            f"not {path.name}. In PyTorch, read it with safetensors.torch.load_file."
        )
    write, parameters = format_of(path).write, distinct_parameters(net)
    for name, parameter in parameters.items():
        if not arrays_of(parameter):
            raise ValueError(f"{name} has no value yet. Initialise the net and run it once.")
        arrays[name] = _value(parameter)
        # The other formats are written through numpy, which has no bfloat16.
        if arrays[name].dtype == BFLOAT16 and path.suffix.lower() != ".params":
            arrays[name] = as_type(arrays[name], np.float32)
    if layout == "torch":
        from ._torch import saving

        values = {parameters[name]: array for name, array in arrays.items()}
        write, arrays = saving.write, saving.state_dict(net, values)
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
    """Load weights from a file into a net. If this raises, nothing has changed.

    Values are cast to each parameter's type, and deferred shapes are taken from the file. A net
    that is being trained keeps its optimizer's state, on any number of devices.

    Args:
        net: The block whose parameters to set.
        path: The file to read. Its suffix picks the format: `.params`, `.npz`, `.h5` (or
            `.hdf5`), `.keras` or `.safetensors`.
        match: How to pair the file's arrays with the parameters: by "name", or by their "order".
            The default is by name, unless the arrays are unnamed or called `arr_0`, `arr_1` and
            so on. A Keras file's layers go by name where the net has their names, or else by order.
        skip: Whether to load what fits and only report the rest. Otherwise the file must fit the
            net in full.
        layout: "mxnet"; "torch", for a PyTorch `state_dict`, which the default also recognises in
            most `.safetensors` files; or "tensorflow", to convert the layers of TensorFlow and
            Keras. That warns of any layer whose place or whose order of features is in doubt.

    Returns:
        A `Report` of what was loaded and what was not.

    Raises:
        FileNotFoundError: If there is no such file.
        ValueError: If an option or the suffix is unknown, or the file is damaged. Without `skip`,
            also if anything is missing, unexpected or mismatched; the message lists it all.
        ImportError: If the format needs h5py or safetensors, and that is not installed.

    Example:
        >>> from estimator import weights
        >>> import numpy as np
        >>> from mxnet import gluon
        >>> np.savez("net.npz", weight=[[1, 2]], bias=[3])
        >>> net = gluon.nn.Dense(1)
        >>> net.initialize()
        >>> weights.load(net, "net.npz").loaded
        ['weight', 'bias']
        >>> net.weight.data().asnumpy()
        array([[1., 2.]], dtype=float32)
    """
    _check_options(match, layout)
    path = Path(path)
    with listed(path) as listing:
        if layout == "tensorflow":
            report, values = _convert_and_read(net, path, listing, match, skip)
        else:
            report, values = _read(net, _matched(net, path, listing, match, layout), skip)
    return _apply(report, values, skip, str(path))


def _check_options(match: str | None, layout: str) -> None:
    if match not in (None, "name", "order") or layout not in ("mxnet", "torch", "tensorflow"):
        raise ValueError(
            f"match is {match!r} and layout is {layout!r}. "
            "Choose match from 'name' and 'order', "
            "and layout from 'mxnet', 'torch' and 'tensorflow'."
        )


def _copy(net: Block, source: Block, match: str | None, skip: bool) -> Report:
    """Do as `load` does, from another net in place of a file."""
    parameters = distinct_parameters(source).items()
    arrays = {name: _value(each) for name, each in parameters if arrays_of(each)}
    listing = {name: Stored(array.shape, array.view) for name, array in arrays.items()}
    report, values = _read(net, _matching.matched(net, listing, match or "name"), skip)
    return _apply(report, values, skip, "the source net")


def _value(parameter: Parameter) -> np.ndarray:
    """The value that all devices share, or else their mean. A mean of equal values could round."""
    first, *others = (array.asnumpy() for array in distinct_values(parameter))
    if all(other.tobytes() == first.tobytes() for other in others):
        return first
    return as_type(np.mean([as_type(x, np.float64) for x in (first, *others)], 0), first.dtype)


def _matched(net: Block, path: Path, listing: Listing, match: str | None, layout: str) -> Matched:
    if layout == "torch" or _may_be_from_torch(path, listing):
        from . import _torch

        if from_torch := _torch.matched(net, listing, match, is_told=layout == "torch"):
            return from_torch
    return _matching.matched(net, listing, match)


def _may_be_from_torch(path: Path, listing: Listing) -> bool:
    """`save` marks its own `.safetensors` by an order. An `.npz` shows only by its names."""
    if path.suffix.lower() == ".safetensors":
        return any(each.is_torch or each.is_sorted for each in listing.values())
    return path.suffix.lower() == ".npz" and any(map(_matching.is_only_in_torch, listing))


def _convert_and_read(
    net: Block, path: Path, listing: Listing, match: str | None, skip: bool
) -> tuple[Report, dict[Parameter, np.ndarray]]:
    from ._keras import Conversion

    conversion = Conversion(net, path, _matching.weights_among(listing, net), match, skip)
    report, values = _read(net, conversion.result(), skip)
    if skip or not _has_faults(report):
        conversion.tell()
    return report, values


def _read(net: Block, matched: Matched, skip: bool) -> tuple[Report, dict[Parameter, np.ndarray]]:
    """Work out what fits from the headers, and read the arrays only if they will be loaded."""
    listing, pairs, spare = matched
    parameters = distinct_parameters(net)
    mismatched = {}
    for name, key in pairs.items():
        if fault := listing[key].fault or params_file.misfit(parameters[name], listing[key].shape):
            mismatched[name] = fault
    # A shared parameter has several names, and the file may hold it under each.
    used = {*pairs.values(), *(alias for alias in structural_names(net) if alias not in parameters)}
    report = Report(
        [name for name in parameters if name in pairs and name not in mismatched],
        [name for name in parameters if name not in pairs and name not in spare],
        [key for key in listing if key not in used],
        mismatched,
    )
    report.unexpected[:] = [
        f"{key}, which {listing[key].fault}," if listing[key].fault and not skip else key
        for key in report.unexpected
    ]
    if _has_faults(report) and not skip:
        return report, {}
    values = {}
    for name in report.loaded:
        parameter = parameters[name]
        array = np.asarray(listing[pairs[name]].read())
        values[parameter] = np.ascontiguousarray(as_type(array, parameter.dtype))
    return report, values


def _has_faults(report: Report) -> bool:
    return bool(report.missing or report.unexpected or report.mismatched)


def _apply(report: Report, values: dict[Parameter, np.ndarray], skip: bool, source: str) -> Report:
    if _has_faults(report) and not skip:
        lines = [f"{name} {fault}" for name, fault in report.mismatched.items()]
        lines += [f"{name} is not in the file" for name in report.missing]
        lines += [f"{name} is not in the net" for name in report.unexpected]
        raise ValueError(
            "\n  ".join([f"The weights of {source} do not fit, so none was loaded:", *lines])
            + "\nPass skip=True to load what fits, match='order' if only the names differ, "
            "or layout='torch' or layout='tensorflow' for a file from those libraries."
        )
    put_weights(None, {each: [params_file.as_mxnet(array)] for each, array in values.items()})
    return report
