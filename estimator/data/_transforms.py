"""Runs MXNet's own image transforms on a whole batch, as one graph, with the same bits.

Those that accept a batch get it whole. Random ones are laid out once for each sample, in the
samples' order, so they make the same draws, with no Python between them. Where each byte
maps to one float, as with `ToTensor` and `Normalize`, MXNet's operators fill a table once.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from .._mxnet import Array, Block, NDArray, amp_is_on, mx
from .._mxnet.arrays import TYPE_FLAGS, memory_of, unwritten
from .._mxnet.unmodified import untouched
from ._pixels import look_up

_nn, _transforms = mx.gluon.nn, mx.gluon.data.vision.transforms
_CALLS = ("__call__", "forward")
# Each with the attributes that its graph depends on.
_WHOLE_BATCH = {
    _transforms.Cast: ("_dtype",),
    _transforms.ToTensor: (),
    _transforms.Normalize: ("_mean", "_std"),
    _transforms.Resize: ("_size", "_keep", "_interpolation"),
}
_FLIPS = (_transforms.RandomFlipLeftRight, _transforms.RandomFlipTopBottom)
_RANDOM = {
    **dict.fromkeys(_FLIPS, ()),
    _transforms.RandomBrightness: ("_args",),
    _transforms.RandomContrast: ("_args",),
    _transforms.RandomSaturation: ("_args",),
    _transforms.RandomHue: ("_args",),
    _transforms.RandomColorJitter: ("_args",),
    _transforms.RandomLighting: ("_alpha",),
}
_SETTINGS = {**_WHOLE_BATCH, **_RANDOM}
_IS_PLAIN = {
    **{
        kind: untouched(kind, *_CALLS, "hybrid_forward")
        for kind in (*_SETTINGS, _nn.HybridSequential)
    },
    **{kind: untouched(kind, *_CALLS) for kind in (_transforms.Compose, _nn.Sequential)},
}
_PLAIN_VALUES = (int, float, bool, str)


class Step(NamedTuple):
    kind: Any
    settings: tuple[Any, ...]


def steps_of(transform: Block) -> list[Step] | None:
    """None if any part of it is not known to be MXNet's own, unchanged."""
    kind = type(transform)
    if kind not in _IS_PLAIN or not _IS_PLAIN[kind](transform):
        return None
    if transform._forward_hooks or transform._forward_pre_hooks:
        return None
    if kind in _SETTINGS:
        settings = tuple(_hashable(getattr(transform, name)) for name in _SETTINGS[kind])
        return None if None in settings else [Step(kind, settings)]
    parts = [steps_of(child) for child in transform._children.values()]
    return None if None in parts else [step for part in parts for step in part or ()]


def _hashable(value: Any) -> Any:
    if type(value) in (list, tuple) and all(type(each) in _PLAIN_VALUES for each in value):
        return tuple(value)
    return value if type(value) in _PLAIN_VALUES else None


def _is_on_host(images: Array) -> bool:
    is_classic = not (mx.is_np_shape() or amp_is_on() or mx.autograd.is_recording())
    return is_classic and type(images) is NDArray and images.context.device_type == "cpu"


def looked_up(images: Array, rows: np.ndarray, steps: list[Step]) -> Array | None:
    """These rows of all the images, transformed; or None if no table can do that."""
    if not (_is_on_host(images) and images.dtype == np.uint8 and len(shape := images.shape) == 4):
        return None
    count, height, width, channels = shape
    table = _table(tuple(steps), channels)
    if table is None or rows.min() < 0 or rows.max() >= count:
        return None
    images.wait_to_read()
    result = unwritten(
        (len(rows), channels, height, width), TYPE_FLAGS[table.dtype], images.context
    )
    source = memory_of(images, (count, height * width, channels), np.uint8)
    target = memory_of(result, (len(rows), channels, height * width), np.float32)
    look_up(source, np.ascontiguousarray(rows, np.int64), table, target)
    return result


@lru_cache(maxsize=32)
def _table(steps: tuple[Step, ...], channels: int) -> np.ndarray | None:
    """What each byte of each channel becomes."""
    kinds = [step.kind for step in steps if step.kind is not _transforms.Cast]
    if kinds[:1] != [_transforms.ToTensor] or set(kinds[1:]) - {_transforms.Normalize}:
        return None
    every_byte = np.arange(256, dtype=np.uint8).repeat(channels).reshape(1, 256, 1, channels)
    values = transformed(mx.nd.array(every_byte, mx.cpu(), np.uint8), list(steps))
    if values is None or values.dtype != np.float32:
        return None
    return values.asnumpy().reshape(channels, 256)


def transformed(images: Array, steps: list[Step]) -> Array | None:
    """None where the plain path must run. Then no random number has been drawn."""
    if not _is_on_host(images):
        return None
    operator = _graph(tuple(steps), images.shape, images.dtype) if images.ndim == 4 else None
    return None if operator is None else operator(images)


@lru_cache(maxsize=32)
def _graph(steps: tuple[Step, ...], shape: tuple[int, ...], dtype: Any) -> Any:
    random = [index for index, step in enumerate(steps) if step.kind in _RANDOM]
    first, last = (random[0], random[-1] + 1) if random else (0, 0)
    # A name manager of our own, or the user's next unnamed layer would be numbered differently.
    with mx.name.NameManager():
        try:
            graph = _applied(steps[:first], mx.sym.var("images", shape=shape, dtype=dtype))
            if random:
                samples = mx.sym.split(graph, shape[0], axis=0, squeeze_axis=True)
                if not _flips_are_sound(steps[first:last], samples[0]):
                    return None
                graph = mx.sym.stack(*(_applied(steps[first:last], each) for each in samples))
            graph = _applied(steps[last:], graph)
            graph.infer_shape()
            graph.infer_type()
        except mx.MXNetError:  # the plain path raises the error that users know
            return None
    return mx.nd.CachedOp(graph, [("static_alloc", True), ("static_shape", True)] * bool(random))


def _applied(steps: tuple[Step, ...], graph: Any) -> Any:
    for kind, settings in steps:
        twin = object.__new__(kind)
        vars(twin).update(zip(_SETTINGS[kind], settings))
        graph = twin.hybrid_forward(mx.sym, graph)
    return graph


def _flips_are_sound(steps: tuple[Step, ...], sample: Any) -> bool:
    """MXNet's flip leaves the middle of an odd length unwritten, unless it works in place."""
    for index, step in enumerate(steps):
        if step.kind in _FLIPS:
            (shape,) = _applied(steps[:index], sample).infer_shape()[1]
            if shape[1 - _FLIPS.index(step.kind)] % 2:
                return False
    return True
