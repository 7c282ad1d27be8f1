"""Finds the features that a net has in another order than its Keras twin.

Keras flattens a map with its channels last, and Gluon with its channels first. So the layers after
a flatten need their inputs reordered, and those before a reshape into a map need their outputs
reordered. This follows the layout of each value through the graph.
"""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from ..._mxnet import Parameter
from ..._mxnet.blocks import GraphJson


class Run(NamedTuple):
    """Adjacent features that are one flattened map. With one channel, the order is Keras's."""

    channels: int  # 0 if unknown
    size: int = 0  # 0 if unknown


class Layout(NamedTuple):
    """How a value is laid out. By default it is as in Keras."""

    axes: tuple[int, ...] = ()  # for a map, which of Keras's axes each is, if they differ
    channels: int = 0  # of a map, or the width of a vector; 0 if unknown
    runs: tuple[Run, ...] = ()  # for a vector, its parts, if any is a flattened map
    is_lost: bool = False  # an operator has done something that is not followed
    makers: tuple[Parameter, ...] = ()  # for a vector, those that have a value for each feature
    reshaped: tuple[tuple[Parameter, Run], ...] = ()  # makers of a vector that is now a map

    @property
    def differs(self) -> bool:
        return bool(self.axes or self.runs or self.is_lost)

    @property
    def is_channels_first(self) -> bool:
        return bool(self.axes) and self.axes == _channels_first(len(self.axes))


_SPATIAL = re.compile("(Dec|C)onvolution|Pooling|UpSampling|_contrib_(AdaptiveAvg|BilinearRes).*")
_BY_FEATURE = re.compile("(_contrib_)?(Sync)?BatchNorm.*|(Layer|Group|Instance)Norm|LeakyReLU")
_KEEPING = re.compile(
    "Activation|Dropout|Pad|Crop|LRN|L2Normalization|BlockGrad|Cast|amp_.*|_copy|identity|clip|"
    "relu|(hard_)?sigmoid|tanh|softsign|erf|exp|log|sqrt|square|abs|negative|(log_)?softmax|"
    "_.*_scalar|(elemwise|broadcast)_(add|sub|mul|div|maximum|minimum)|_(maximum|minimum)|add_n"
)


class Orders:
    """The runs of features that each parameter reads, or makes. None where they are unknown."""

    def __init__(self) -> None:
        self.read: dict[Parameter, tuple[Run, ...] | None] = {}
        self.made: dict[Parameter, tuple[Run, ...]] = {}

    def follow(self, graph: GraphJson, variables: dict[str, Parameter], is_whole: bool) -> None:
        """Add a graph. Unless it is the whole net's, the layout of its inputs is unknown."""
        layouts: dict[int, Layout] = {}
        held: dict[int, list[Parameter]] = {}  # for the nodes that depend on no input
        readers = {}
        for index, node in enumerate(graph["nodes"]):
            sources = [entry[0] for entry in node["inputs"]]
            inputs = [layouts[source] for source in sources if source in layouts]
            own = [parameter for source in sources for parameter in held.get(source, ())]
            if inputs:
                layouts[index] = self._apply(node["op"], node.get("attrs", {}), inputs, own)
                if node["op"] == "FullyConnected" and own:
                    readers[own[0]] = inputs[0].makers
            elif node["op"] != "null":
                held[index] = own
            elif node["name"] in variables:
                held[index] = [variables[node["name"]]]
            else:
                layouts[index] = Layout(is_lost=not is_whole)
        for weight, makers in readers.items():  # a vector may be reshaped, and also read as it is
            if makers and makers[0] in self.made:
                self.read[weight] = self.made[makers[0]]

    def _apply(
        self, op: str, attrs: dict[str, str], inputs: list[Layout], own: list[Parameter]
    ) -> Layout:
        first = inputs[0]
        if op in ("FullyConnected", "RNN"):
            if flattens := op == "FullyConnected" and attrs.get("flatten", "True") == "True":
                first = _flattened(first)
            elif first.axes:  # it reads the last axis, which should be Keras's last too
                first = Layout(is_lost=first.axes[-1] != len(first.axes) - 1)
            self._note_reading(own[:1], None if first.is_lost else first.runs)
            if op == "RNN":
                return Layout()
            return Layout(channels=int(attrs["num_hidden"]) if flattens else 0, makers=tuple(own))
        if op == "Embedding":
            return Layout()
        if _SPATIAL.fullmatch(op):
            return self._spatial(attrs, first)
        if _BY_FEATURE.fullmatch(op):
            self._note_reading(own if first.runs else [], first.runs)
            return first._replace(makers=(*first.makers, *own)) if first.makers else first
        if _KEEPING.fullmatch(op):
            self._note_reading(own if first.runs else [], first.runs)
            return _combined(inputs)
        if op == "Concat":
            return _joined(inputs, int(attrs.get("dim", 1)))
        return _rearranged(op, attrs, inputs)

    def _note_reading(self, parameters: list[Parameter], runs: tuple[Run, ...] | None) -> None:
        for parameter in parameters:  # a shared layer cannot suit two orders
            self.read[parameter] = runs if self.read.get(parameter, runs) == runs else None

    def _spatial(self, attrs: dict[str, str], first: Layout) -> Layout:
        channels = int(attrs.get("num_filter", 0)) or first.channels
        if attrs.get("layout", "").endswith("C"):
            return Layout()
        self.made.update({parameter: (run,) for parameter, run in first.reshaped})
        if attrs.get("global_pool") == "True" or set(_numbers(attrs, "output_size")) == {1}:
            return Layout(channels=channels)
        rank = len(_numbers(attrs, "kernel")) + 2 if "kernel" in attrs else 4
        return Layout(_channels_first(rank), channels)


def _channels_first(rank: int) -> tuple[int, ...]:
    return (0, rank - 1, *range(1, rank - 1))


def _numbers(attrs: dict[str, str], name: str) -> list[int]:
    return [int(number) for number in re.findall("-?[0-9]+", attrs.get(name, ""))]


def _flattened(layout: Layout) -> Layout:
    if layout.is_channels_first:
        return Layout(runs=(Run(layout.channels),))
    return Layout(is_lost=True) if layout.axes else layout._replace(reshaped=())


def _combined(inputs: list[Layout]) -> Layout:
    """A map may be combined with a value for each channel, as in squeeze and excitation."""
    differing = [each for each in inputs if each.differs]
    if not differing:
        return inputs[0]._replace(
            makers=tuple(dict.fromkeys(x for each in inputs for x in each.makers)),
            reshaped=tuple(dict.fromkeys(x for each in inputs for x in each.reshaped)),
        )
    widest = max(differing, key=lambda each: each.channels)
    others = inputs if widest.runs else differing
    is_alike = all((x.axes, x.runs, x.is_lost) == (widest.axes, widest.runs, False) for x in others)
    return widest if is_alike else Layout(is_lost=True)


def _joined(inputs: list[Layout], axis: int) -> Layout:
    widths = [each.channels for each in inputs]
    total = sum(widths) if all(widths) else 0
    reshaped = tuple(x for each in inputs for x in each.reshaped)
    if not any(each.differs for each in inputs):
        return Layout(channels=total if axis == 1 else 0, reshaped=reshaped)
    if all(each.is_channels_first for each in inputs):
        return inputs[0]._replace(channels=total) if axis == 1 else inputs[0]
    if axis not in (1, -1) or any(each.axes or each.is_lost for each in inputs):
        return Layout(is_lost=True, reshaped=reshaped)
    return Layout(runs=tuple(x for each in inputs for x in each.runs or [Run(1, each.channels)]))


def _rearranged(op: str, attrs: dict[str, str], inputs: list[Layout]) -> Layout:
    first, shape = inputs[0], _numbers(attrs, "shape")
    rank = len(first.axes)
    if op == "Flatten" or (op == "Reshape" and len(shape) == 2 and min(shape) >= -1):
        return _flattened(first)
    if op == "Reshape" and first.makers and len(shape) > 2:
        is_plain = min(shape[2:]) > 0 and shape[1] == -1
        size = first.channels // math.prod(shape[2:]) if is_plain else max(shape[1], 0)
        return Layout(channels=size, reshaped=tuple((x, Run(size)) for x in first.makers))
    if not any(each.differs for each in inputs):
        return Layout(channels=first.channels if op in ("squeeze", "expand_dims") else 0)
    if op in ("transpose", "SwapAxis") and rank:
        order = _numbers(attrs, "axes") or list(range(rank))[:: 1 if op == "SwapAxis" else -1]
        if op == "SwapAxis":
            a, b = (int(attrs.get(name, 0)) % rank for name in ("dim1", "dim2"))
            order[a], order[b] = b, a
        axes = tuple(first.axes[axis % rank] for axis in order)
        return Layout() if list(axes) == sorted(axes) else first._replace(axes=axes)
    if first.is_channels_first:
        axes = tuple(axis % rank for axis in _numbers(attrs, "axis"))
        is_reduction = op in ("mean", "sum", "max", "min") and attrs.get("exclude") != "True"
        if is_reduction and sorted(axes) == list(range(2, rank)):
            return Layout(channels=first.channels)
        if op == "slice_axis" and axes != (1,):
            return first
        if op == "Reshape" and shape in ([0, 0, -1], [0, 0, -3]):
            return first._replace(axes=_channels_first(3))
    return Layout(is_lost=True)
