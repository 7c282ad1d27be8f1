"""What one of Gluon's layers consists of, and the settings that it was made with."""

from __future__ import annotations

import weakref
from typing import Any

from . import Block, Parameter, mx


def is_a(block: Block, *kinds: str) -> bool:
    """Like `isinstance`, by the names of MXNet's classes, which move between its releases."""
    bases = type(block).__mro__
    return any(x.__name__ in kinds and x.__module__.startswith("mxnet.") for x in bases)


def children_of(block: Block) -> dict[str, Block]:
    children = block._children.items()
    return {key: x() if isinstance(x, weakref.ref) else x for key, x in children}


def attribute_parameters(block: Block) -> dict[str, Parameter]:
    """The parameters that are the block's own attributes, by the names of those."""
    return dict(block._reg_params)


def scales_and_centres(norm: Block) -> tuple[bool, bool]:
    """A normalisation layer's `scale` and `center` arguments, which freezing does not change."""
    settings = norm._kwargs
    if "fix_gamma" in settings:
        return not settings["fix_gamma"], norm.beta._differentiable
    return settings.get("scale", True), settings.get("center", True)


def flattens(block: Block) -> bool:
    """Whether this is a dense layer that flattens its input first."""
    return is_a(block, "Dense") and block._flatten


def options_of(block: Block) -> dict[str, Any]:
    """What a convolution or a normalisation layer passes to its operator."""
    return dict(getattr(block, "_kwargs", {}))


def is_transposed(block: Block) -> bool:
    return is_a(block, "_Conv") and block._op_name == "Deconvolution"


def recurrent_mode(block: Block) -> str | None:
    """ "lstm", "gru", "rnn_tanh" and so on, or None if it is no plain recurrent layer or cell."""
    rnn = mx.gluon.rnn
    if isinstance(block, rnn.rnn_layer._RNNLayer):
        return None if block._projection_size else block._mode
    if isinstance(block, rnn.RNNCell):
        return f"rnn_{block._activation}"
    modes = {"lstm": rnn.LSTMCell, "gru": rnn.GRUCell}
    return next((mode for mode, cell in modes.items() if isinstance(block, cell)), None)


def chosen_name(block: Block, parent: Block) -> str | None:
    """The name that the user gave with `prefix=`, or None if it looks like one of Gluon's own."""
    name = getattr(block, "prefix", "").removeprefix(getattr(parent, "prefix", "")).rstrip("_")
    return name if name and not name.rstrip("0123456789").endswith(block._alias()) else None
