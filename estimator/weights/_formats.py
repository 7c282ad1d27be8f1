"""Lists and writes the arrays of each file format. No array is read until it is asked for."""

from __future__ import annotations

import io
import math
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._extras import require
from .._io import params_file
from .._io.npz import Archive
from .._mxnet.arrays import BFLOAT16

Arrays = dict[str, np.ndarray]

# Deflate cannot compress by more than this factor, so a header that claims more data is false.
_BEST_COMPRESSION = 1100


class Stored(NamedTuple):
    """An array in a file, which has not been read yet."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]
    fault: str | None = None  # why it cannot be loaded
    is_sorted: bool = False  # the file records no order, so its arrays were sorted by name
    is_torch: bool = False  # the file says that it is PyTorch's


Listing = dict[str, Stored]


def filled(shape: tuple[int, ...], value: float) -> Stored:
    """An array that the file does without, as its value has no effect."""
    return Stored(shape, partial(np.full, shape, value))


def _stored(path: Path, shape: Any, dtype: np.dtype, read: Callable[[], np.ndarray]) -> Stored:
    fault = None
    if dtype.hasobject:
        fault = "holds pickled objects, which are never loaded"
    elif dtype.kind not in "biuf" and dtype != BFLOAT16:
        fault = f"holds {dtype}, and not numbers"
    elif math.prod(shape) * dtype.itemsize > _BEST_COMPRESSION * path.stat().st_size:
        fault = f"claims the shape {tuple(shape)}, which the file is too small to hold"
    return Stored(tuple(shape), read, fault)


def naturally(name: str) -> list[int | str]:
    """A key that sorts "layer2" before "layer10"."""
    return [int(x) if i % 2 else x for i, x in enumerate(re.split(r"([0-9]+)", name))]


@contextmanager
def _list_params(path: Path) -> Iterator[Listing]:
    entries = params_file.contents(path)
    everything = cache(lambda: params_file.load(path, entries))

    def read(name: str) -> np.ndarray:
        if entries[name].offset is None:
            return everything()[name].asnumpy()
        return params_file.read(path, entries[name])

    yield {name: Stored(entry.shape, partial(read, name)) for name, entry in entries.items()}


def _write_params(path: Path, arrays: Arrays) -> None:
    params_file.save(path, {name: params_file.as_mxnet(array) for name, array in arrays.items()})


@contextmanager
def _list_npz(path: Path) -> Iterator[Listing]:
    with Archive(path) as archive:
        read = archive.__getitem__
        yield {name: _stored(path, *archive.header(name), partial(read, name)) for name in archive}


def _write_npz(path: Path, arrays: Arrays) -> None:
    with zipfile.ZipFile(path, "w") as archive:  # np.savez would take "file" for its own argument
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def recorded_names(group: Any) -> list[str] | None:
    """The layers or arrays that Keras has listed in an HDF5 group. It cuts a long list in parts."""
    parts = [key for key in group.attrs if re.fullmatch("(layer|weight)_names[0-9]*", key)]
    names = (name for key in sorted(parts, key=naturally) for name in group.attrs[key])
    return [x.decode() if isinstance(x, bytes) else str(x) for x in names] if parts else None


def _members(group: Any, h5py: Any, seen: set[Any]) -> Iterator[tuple[str, Any]]:
    """Each dataset under an HDF5 group, with its path.

    They come in the order that Keras or TensorLayerX recorded; failing that, in the order of their
    creation; and failing that, sorted by name.
    """
    if (recorded := recorded_names(group)) is not None:
        names = recorded
    elif group.id.get_create_plist().get_link_creation_order():
        names = list(group)
    else:
        names = sorted(group, key=naturally)
    for name in names:
        if not isinstance(group.get(name, getlink=True), h5py.HardLink):
            continue  # any other link may lead out of the file
        member = group[name]
        if isinstance(member, h5py.Dataset):
            yield name, member
        elif isinstance(member, h5py.Group) and member.id not in seen:
            seen.add(member.id)
            for inner, dataset in _members(member, h5py, seen):
                yield (inner if inner.startswith(f"{name}/") else f"{name}/{inner}"), dataset


def _read_h5(dataset: Any, dtype: np.dtype) -> np.ndarray:
    return np.array(dataset).view(dtype)


@contextmanager
def opened_h5(path: Path) -> Iterator[Any]:
    """An HDF5 file, or the one in a `.keras` archive."""
    h5py = require("h5py", "An .h5 file")
    source: Path | io.BytesIO = path
    if path.suffix.lower() == ".keras":
        with zipfile.ZipFile(path) as archive:
            source = io.BytesIO(archive.read("model.weights.h5"))
    with h5py.File(source, "r") as file:
        yield file


@contextmanager
def _list_h5(path: Path) -> Iterator[Listing]:
    h5py, listing = require("h5py", "An .h5 file"), {}
    with opened_h5(path) as file:
        root = file["model_weights" if "model_weights" in file else "/"]
        is_keras_3 = isinstance(root.get("vars"), h5py.Group) or "optimizer/vars" in root
        is_sorted = not (
            recorded_names(root) or root.id.get_create_plist().get_link_creation_order()
        )
        for name, dataset in _members(root, h5py, {root.id}):
            if is_keras_3 and name.startswith(("optimizer/", "metrics/", "compile_metrics/")):
                continue
            is_bfloat16 = dataset.attrs.get("dtype") == "bfloat16" and dataset.dtype.itemsize == 2
            dtype = BFLOAT16 if is_bfloat16 else dataset.dtype
            stored = _stored(path, dataset.shape or (), dtype, partial(_read_h5, dataset, dtype))
            if dataset.external or dataset.is_virtual:
                stored = stored._replace(fault="is stored outside the file")
            listing[name.replace("/", ".")] = stored._replace(is_sorted=is_sorted)
        yield listing


def _write_h5(path: Path, arrays: Arrays) -> None:
    # h5py is given a Python file, so that a full disk raises here and not when the process exits.
    h5py = require("h5py", "An .h5 file")
    with open(path, "w+b") as raw, h5py.File(raw, "w", track_order=True) as file:
        for name, array in arrays.items():
            file[name] = array


@contextmanager
def _list_safetensors(path: Path) -> Iterator[Listing]:
    library = require("safetensors", "A .safetensors file")
    raw = cache(lambda: dict(library.deserialize(path.read_bytes())))

    def read_bfloat16(name: str) -> np.ndarray:
        return np.frombuffer(raw()[name]["data"], BFLOAT16).reshape(raw()[name]["shape"])

    with library.safe_open(str(path), "numpy") as file:
        recorded = (file.metadata() or {}).get("order", "").split("\n")
        names = sorted(file.keys(), key=naturally)
        listing = {}
        is_sorted = sorted(recorded, key=naturally) != names
        for name in names if is_sorted else recorded:
            header = file.get_slice(name)
            kind = header.get_dtype()
            fault = f"is {kind}, which MXNet lacks" if re.match("F[468](_|$)|C", kind) else None
            read = read_bfloat16 if kind == "BF16" else file.get_tensor
            listing[name] = Stored(tuple(header.get_shape()), partial(read, name), fault, is_sorted)
        if (file.metadata() or {}).get("format") == "pt":
            listing = {name: each._replace(is_torch=True) for name, each in listing.items()}
        yield listing


def write_safetensors(path: Path, arrays: Arrays, **metadata: str) -> None:
    library = require("safetensors.numpy", "A .safetensors file")
    path.write_bytes(library.save(arrays, {**metadata, "order": "\n".join(arrays)}))


def _refuse_keras(path: Path, arrays: Arrays) -> None:
    raise ValueError("A .keras file holds a Keras model, so it can only be read. Save as .h5.")


class Format(NamedTuple):
    open_listing: Callable[[Path], AbstractContextManager[Listing]]
    write: Callable[[Path, Arrays], None]


_FORMATS = {
    ".params": Format(_list_params, _write_params),
    ".npz": Format(_list_npz, _write_npz),
    ".h5": Format(_list_h5, _write_h5),
    ".hdf5": Format(_list_h5, _write_h5),
    ".keras": Format(_list_h5, _refuse_keras),
    ".safetensors": Format(_list_safetensors, write_safetensors),
}


def format_of(path: Path) -> Format:
    """The format that a file's suffix names, in any letter case."""
    if path.suffix.lower() not in _FORMATS:
        known = ", ".join(_FORMATS)
        message = f"{path.name} has no suffix that names a format. Use one of {known}."
        if path.suffix.lower() in (".pt", ".pth", ".bin", ".ckpt"):
            message += (
                " PyTorch's own files are pickles, which are never read or written. In PyTorch, "
                "use safetensors.torch.save_model(model, 'model.safetensors') and load_model."
            )
        elif path.name.lower().endswith(".weights.json"):
            message += " For Keras's shards, call save_weights again without max_shard_size."
        raise ValueError(message)
    return _FORMATS[path.suffix.lower()]


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blame the file for an error. So this must hold only the code that reads it."""
    try:
        yield
    except (ImportError, PermissionError, Warning):
        raise
    except Exception as error:  # each library has errors of its own for a damaged file
        raise ValueError(
            f"{path} is not a whole {path.suffix} file: {error}. Nothing was loaded. "
            "Check its suffix, or copy it again."
        ) from error


@contextmanager
def listed(path: Path) -> Iterator[Listing]:
    """A file's arrays, which can be read within this."""
    open_listing = format_of(path).open_listing
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path} to load weights from.")

    def read(stored: Stored) -> np.ndarray:
        with reading(path):
            return stored.read()

    with ExitStack() as stack:
        with reading(path):
            listing = stack.enter_context(open_listing(path))
        yield {key: stored._replace(read=partial(read, stored)) for key, stored in listing.items()}
