"""A net's layers, each with the arrays that its Keras twin has and how to convert them."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import combinations
from typing import NamedTuple

import numpy as np

from ..._io.params_file import misfit
from ..._mxnet import Block, Parameter, layers, mx
from .._formats import Listing, Stored
from .._matching import role_of
from .stored import StoredLayer

# The roles of a Keras layer's arrays, in Keras's order. A kernel's role is that of a scale.
Form = tuple[str, ...]
SCALE, SHIFT, STATISTICS = "gamma", "beta", ("running_mean", "running_var")
_KNOWN_ROLES = {SCALE, SHIFT, *STATISTICS, "recurrent_kernel", "pointwise_kernel", "alpha"}


class Step(NamedTuple):
    """A block on the way from the net to a layer."""

    key: str
    chosen_name: str | None


class Target:
    """A layer of the net. This base class serves a user's own, whose arrays go in as they are."""

    kind = "custom"

    def __init__(self, block: Block, steps: tuple[Step, ...], own: dict[str, Parameter]) -> None:
        self.block, self.steps = block, steps
        self.path = tuple(step.key for step in steps)
        self.parameters = list(own.values())
        self.roles = dict(zip(_roles(own), self.parameters))
        self.forms: list[Form] = [tuple(self.roles)]
        self._fits: dict[object, bool] = {}

    @property
    def name(self) -> str:
        return ".".join(self.path) or "the net"

    @property
    def widths(self) -> tuple[int, ...]:
        """How many features or channels it may put out. Empty if it keeps its input's."""
        return ()

    def accepts(self, layer: StoredLayer) -> bool:
        """Whether the stored layer may be of this kind, whatever its sizes."""
        return self.kind == "custom" or layer.kind in (None, self.kind)

    def roles_in(self, layer: StoredLayer) -> Form:
        """What each of the stored layer's arrays is for. Empty if that cannot be told."""
        named = _roles(layer.array_names)
        if named and set(named) <= (set() if self.kind == "custom" else _KNOWN_ROLES):
            return named
        if any(sorted(named) == sorted(form) for form in self.forms if form):
            return named
        return next((form for form in self.forms if len(form) == len(layer.keys)), ())

    def fits(self, layer: StoredLayer) -> bool:
        """Whether the stored layer has just the arrays that this one needs, in their shapes."""
        if layer.signature not in self._fits:
            self._fits[layer.signature] = self.accepts(layer) and self._has_shapes(layer)
        return self._fits[layer.signature]

    def has_ranks(self, layer: StoredLayer) -> bool:
        """Whether the stored layer could be this one at another size."""
        ranks = [len(shape) for shape in layer.shapes]
        return ranks == [len(each.shape or ()) for each in self.parameters[: len(ranks)]]

    def _has_shapes(self, layer: StoredLayer) -> bool:
        roles = self.roles_in(layer)
        if not (roles and any(sorted(roles) == sorted(form) for form in self._named_forms(layer))):
            return False
        headers = {
            role: Stored(shape, partial(np.empty, 0)) for role, shape in zip(roles, layer.shapes)
        }
        return not any(misfit(p, array.shape) for p, array in self.convert(headers).items())

    def _named_forms(self, layer: StoredLayer) -> list[Form]:
        return self.forms

    def convert(self, arrays: Listing) -> dict[Parameter, Stored]:
        """Each parameter's value, from Keras's arrays by their roles. Nothing is read yet."""
        return {self.roles[role]: array for role, array in arrays.items() if role in self.roles}

    def fault(self, arrays: Listing, layer: StoredLayer) -> str | None:
        """Why arrays that fit still cannot give Keras's results. This may read them."""
        return None

    def differences(self, layer: StoredLayer) -> Iterator[str]:
        """The settings that the file records, and that this layer does not share."""
        return iter(())

    def _differs(self, layer: StoredLayer, setting: str, ours: object) -> Iterator[str]:
        theirs = layer.settings.get(setting, ours)
        if (
            isinstance(theirs, float)
            and isinstance(ours, float)
            and math.isclose(theirs, ours, rel_tol=1e-4)
        ):
            return
        if theirs != ours:
            yield f"{setting}={theirs!r} in the file and {ours!r} in the net"


def _roles(names: Iterable[str]) -> Form:
    """A layer may have both a kernel and a scale, so a role that is taken gets a mark."""
    roles: list[str] = []
    for role in map(role_of, names):
        roles.append(f"{role}{len(roles)}" if role in roles else role)
    return tuple(roles)


def viewed(array: Stored, view: Callable[[np.ndarray], np.ndarray]) -> Stored:
    # A view of one zero has the shape that the header claims, and takes no memory.
    shape = array.shape if array.fault else view(np.broadcast_to(np.int8(0), array.shape)).shape
    return array._replace(shape=shape, read=lambda: view(array.read()))


def filled(shape: tuple[int, ...], value: float) -> Stored:
    return Stored(shape, partial(np.full, shape, value))


class Embedding(Target):
    kind = "embedding"

    @property
    def widths(self) -> tuple[int, ...]:
        return self.parameters[0].shape[1:]


class Dense(Target):
    kind = "dense"

    @property
    def widths(self) -> tuple[int, ...]:
        return self.parameters[0].shape[:1]

    def convert(self, arrays: Listing) -> dict[Parameter, Stored]:
        kernel = {SCALE: viewed(arrays[SCALE], self._kernel)} if SCALE in arrays else {}
        return super().convert({**arrays, **kernel})

    def _kernel(self, kernel: np.ndarray) -> np.ndarray:
        return kernel.T


class Convolution(Dense):
    kind = "convolution"

    def __init__(self, block: Block, steps: tuple[Step, ...], own: dict[str, Parameter]) -> None:
        super().__init__(block, steps, own)
        self.options = layers.options_of(block)
        self.is_transposed = layers.convolution_operator(block) == "Deconvolution"
        self.is_channels_first = not self.options["layout"].endswith("C")

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.options["num_filter"],)

    def accepts(self, layer: StoredLayer) -> bool:
        if layer.variant == "depthwise" and self.options["num_group"] == 1:
            return layer.kind == self.kind and layer.shapes[0][-2:-1] == (1,)
        is_same_way = layer.variant is None or (layer.variant == "transposed") == self.is_transposed
        return super().accepts(layer) and is_same_way

    def _kernel(self, kernel: np.ndarray) -> np.ndarray:
        """From (..., in, out) to (out, in, ...). A transposed kernel has both the other way."""
        if kernel.ndim < 3:
            return kernel
        groups, channels = self.options["num_group"], self.options["num_filter"]
        is_depthwise = 1 < groups == kernel.shape[-2] and kernel.shape[-1] * groups == channels
        if is_depthwise and not self.is_transposed:
            kernel = kernel.reshape(*kernel.shape[:-2], 1, -1)
        if not self.is_channels_first:
            return np.moveaxis(kernel, -1, 0)
        return np.moveaxis(kernel, (-1, -2), (0, 1))


class Separable(Target):
    """A depthwise convolution and the pointwise one after it, which are one layer in Keras."""

    kind = "separable"

    def __init__(self, depthwise: Convolution, pointwise: Convolution) -> None:
        steps = tuple(a for a, b in zip(depthwise.steps, pointwise.steps) if a == b)
        own = {"weight": depthwise.roles[SCALE], "pointwise_kernel": pointwise.roles[SCALE]}
        own.update({role: each for role, each in pointwise.roles.items() if role == SHIFT})
        super().__init__(depthwise.block, steps, own)
        self.parts = depthwise, pointwise

    @property
    def name(self) -> str:
        return self.parts[0].name

    def convert(self, arrays: Listing) -> dict[Parameter, Stored]:
        first = {role: array for role, array in arrays.items() if role == SCALE}
        second = {
            SCALE if r == "pointwise_kernel" else r: x for r, x in arrays.items() if r != SCALE
        }
        return {**self.parts[0].convert(first), **self.parts[1].convert(second)}


class PReLU(Target):
    """Keras has a slope for each element of a sample, unless `shared_axes` says otherwise."""

    kind = "prelu"

    def convert(self, arrays: Listing) -> dict[Parameter, Stored]:
        return super().convert({role: viewed(x, self._slopes) for role, x in arrays.items()})

    def _slopes(self, slopes: np.ndarray) -> np.ndarray:
        last_axis = np.atleast_1d(slopes[(0,) * (slopes.ndim - 1)])
        return last_axis[:1] if self.parameters[0].shape == (1,) else last_axis

    def fault(self, arrays: Listing, layer: StoredLayer) -> str | None:
        slopes = arrays["alpha"].read()
        if (slopes == self._slopes(slopes)).all():
            return None
        if (slopes == slopes[(0,) * (slopes.ndim - 1)]).all():
            return f"is one slope, and the file has {slopes.shape[-1]}: give PReLU in_channels"
        return (
            f"has a slope for each channel, and the file has one for each position too, "
            f"{slopes.shape}: that needs a block of your own, or shared_axes in Keras"
        )


class Norm(Target):
    """Keras leaves out a scale or a shift that is turned off, and Gluon keeps ones or zeros."""

    kind = "norm"

    def __init__(self, block: Block, steps: tuple[Step, ...], own: dict[str, Parameter]) -> None:
        super().__init__(block, steps, own)
        self.options = layers.options_of(block)
        is_on = {
            SCALE: self.options.get("scale", not self.options.get("fix_gamma")),
            SHIFT: self.options.get("center", layers.is_differentiable(self.roles[SHIFT])),
        }
        whole = self.forms[0]
        self.forms = list(dict.fromkeys([tuple(x for x in whole if is_on.get(x, True)), whole]))

    def accepts(self, layer: StoredLayer) -> bool:
        variant = "layer" if isinstance(self.block, mx.gluon.nn.LayerNorm) else "group"
        return super().accepts(layer) and layer.variant in (None, variant)

    def _named_forms(self, layer: StoredLayer) -> list[Form]:
        if not layer.array_names:
            return self.forms
        always = self.forms[-1][2:]
        return [(*x, *always) for size in range(3) for x in combinations((SCALE, SHIFT), size)]

    def convert(self, arrays: Listing) -> dict[Parameter, Stored]:
        shape = next(iter(arrays.values())).shape if arrays else self.parameters[0].shape
        complete = {SCALE: filled(shape, 1), SHIFT: filled(shape, 0), **arrays}
        return super().convert({role: viewed(x, self._by_group) for role, x in complete.items()})

    def _by_group(self, values: np.ndarray) -> np.ndarray:
        """MXNet 1's GroupNorm has a scale and a shift for each group, not for each channel."""
        groups = self.options.get("num_groups")
        is_by_group = self.parameters[0].shape == (groups,) and values.ndim == 1
        if not (groups and is_by_group) or len(values) % groups:
            return values
        return values[:: len(values) // groups or 1]

    def fault(self, arrays: Listing, layer: StoredLayer) -> str | None:
        if self.options.get("fix_gamma") and SCALE in arrays and (arrays[SCALE].read() != 1).any():
            return "belongs to a BatchNorm that would ignore the file's scale: give it scale=True"
        for array in arrays.values() if "num_groups" in self.options else ():
            values = array.read()
            kept = self._by_group(values)
            if (values != np.repeat(kept, len(values) // len(kept))).any():
                return (
                    "has one value for each group, as GroupNorm has in MXNet 1, and the file's "
                    "differ within a group: use a block with a gamma and a beta for each channel"
                )
        return None

    def differences(self, layer: StoredLayer) -> Iterator[str]:
        yield from self._differs(layer, "epsilon", self.options.get("eps"))
        if "num_groups" in self.options and layer.settings.get("groups", -1) > 0:
            yield from self._differs(layer, "groups", self.options["num_groups"])


class BatchNorm(Norm):
    kind = "batch_norm"


class Recurrent(Target):
    """A cell, or one direction of one layer of a recurrent block."""

    def __init__(
        self, block: Block, steps: tuple[Step, ...], own: dict[str, Parameter], kind: str
    ) -> None:
        super().__init__(block, steps, own)
        self.kind, self.mode = kind, layers.recurrent_mode(block) or ""
        # The last form is Gluon's own, for arrays that a script has converted already.
        self.forms = [(SCALE, "recurrent_kernel", SHIFT), (SCALE, "recurrent_kernel"), *self.forms]

    @property
    def widths(self) -> tuple[int, ...]:
        size = self.roles["h2h_weight"].shape[1]
        return size, 2 * size

    def convert(self, arrays: Listing) -> dict[Parameter, Stored]:
        if not {SCALE, "recurrent_kernel"} <= set(arrays):
            return super().convert(arrays)
        bias = arrays.get(SHIFT, filled(self.roles["i2h_bias"].shape, 0))
        if len(bias.shape) == 2 and bias.shape[0] == 2:  # a GRU has one for each kernel
            biases = viewed(bias, lambda x: x[0]), viewed(bias, lambda x: x[1])
        else:
            biases = bias, filled(bias.shape, 0)
        kernels = (viewed(arrays[role], np.transpose) for role in (SCALE, "recurrent_kernel"))
        return {
            parameter: array._replace(read=partial(self._in_gate_order, array))
            for parameter, array in zip(self.parameters, (*kernels, *biases))
        }

    def _in_gate_order(self, array: Stored) -> np.ndarray:
        if self.mode != "gru":
            return array.read()
        update, reset, new = np.split(array.read(), 3)
        return np.concatenate([reset, update, new])

    def fault(self, arrays: Listing, layer: StoredLayer) -> str | None:
        has_one_bias = SHIFT in arrays and len(arrays[SHIFT].shape) == 1
        if self.mode == "gru" and (has_one_bias or layer.settings.get("reset_after") is False):
            return (
                "cannot take a GRU with reset_after=False, whose formula MXNet lacks: "
                "train the Keras model with reset_after=True"
            )
        return None

    def differences(self, layer: StoredLayer) -> Iterator[str]:
        yield from self._differs(layer, "activation", self.mode.partition("_")[2] or "tanh")
        yield from self._differs(layer, "recurrent_activation", "sigmoid")
        yield from self._differs(layer, "go_backwards", False)


def targets_in(net: Block) -> list[Target]:
    """The net's layers in the order that it declares them. A shared parameter counts once."""
    targets: list[Target] = []
    seen: set[Parameter] = set()

    def visit(block: Block, steps: tuple[Step, ...], direction: str) -> None:
        own = layers.parameters_of(block)
        fresh = {name: each for name, each in own.items() if each not in seen}
        seen.update(own.values())
        if fresh and fresh == own and layers.recurrent_mode(block):
            targets.extend(_recurrent_targets(block, steps, own, direction))
        elif fresh:
            targets.append(_class_for(block, fresh)(block, steps, fresh))
        for key, child in layers.children_of(block).items():
            if isinstance(block, mx.gluon.rnn.BidirectionalCell):
                direction = "forward" if key == "l_cell" else "backward"
            visit(child, (*steps, Step(key, layers.chosen_name(child, block))), direction)

    visit(net, (), "recurrent")
    return targets


def _class_for(block: Block, own: dict[str, Parameter]) -> type[Target]:
    nn = mx.gluon.nn
    if {"gamma", "beta", *STATISTICS} == set(own) and "eps" in layers.options_of(block):
        return BatchNorm
    if isinstance(block, (nn.LayerNorm, nn.GroupNorm, nn.InstanceNorm)) and len(own) == 2:
        return Norm
    if layers.convolution_operator(block) and "weight" in own:
        return Convolution
    classes = {nn.Dense: Dense, nn.Embedding: Embedding, nn.PReLU: PReLU}
    return next((ours for theirs, ours in classes.items() if isinstance(block, theirs)), Target)


def _recurrent_targets(
    block: Block, steps: tuple[Step, ...], own: dict[str, Parameter], direction: str
) -> Iterator[Target]:
    """A layer's parameters are called "l0_i2h_weight" and so on, and a cell's "i2h_weight"."""
    parts: dict[str, dict[str, Parameter]] = {}
    for name, parameter in own.items():
        part, role = re.fullmatch("([lr][0-9]+_)?(.*)", name).groups("")  # type: ignore[union-attr]
        parts.setdefault(part, {})[role] = parameter
    for part, parameters in parts.items():
        if "r0_" in parts:
            direction = "forward" if part.startswith("l") else "backward"
        yield Recurrent(block, steps, parameters, direction)


def separable_pairs(targets: list[Target]) -> list[Separable]:
    """Each two neighbours that could be the halves of one of Keras's separable convolutions."""
    return [
        Separable(first, second)
        for first, second in zip(targets, targets[1:])
        if isinstance(first, Convolution) and SHIFT not in first.roles
        if isinstance(second, Convolution) and math.prod(second.options["kernel"]) == 1
    ]
