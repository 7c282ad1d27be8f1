"""Writes a net's weights as the `state_dict` of the same architecture in PyTorch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from ..._checks import warn
from ..._mxnet import Block, Parameter
from ..._mxnet.blocks import convolution_settings
from ..._mxnet.layers import is_a, is_transposed, scales_and_centres
from .._formats import Arrays, write_safetensors
from .._matching import COUNTER
from .layers import (
    BATCH_NORMS,
    NORMS,
    RECURRENT,
    Layer,
    keeps_shape,
    layers_of,
    warn_of_flattened_images,
)


def write(path: Path, arrays: Arrays) -> None:
    # Hugging Face's loaders look for this format, and so does ours.
    write_safetensors(path, arrays, format="pt")


def state_dict(net: Block, values: Mapping[Parameter, np.ndarray]) -> Arrays:
    """PyTorch's arrays. A shared parameter is there under each name, as strict loading needs."""
    layers, state = list(layers_of(net)), {}
    for layer in layers:
        if layer.is_a("SymbolBlock") and layer.parameters:
            raise ValueError(
                f"There are no layers to give PyTorch's names to in {layer.label}, which is a "
                "SymbolBlock. Load its weights into the net that it was exported from, and save "
                "that; or use export_onnx."
            )
        arrays = {key: values[parameter] for key, parameter in layer.parameters.items()}
        if layer.is_a(*NORMS):
            arrays = _of_norm(layer, arrays)
        if layer.scales_by_group and arrays:
            repeats = _channels(layer, layers) // len(arrays["weight"])
            arrays.update({key: arrays[key].repeat(repeats) for key in ("weight", "bias")})
        if layer.has_channels_last:
            arrays["weight"] = np.moveaxis(arrays["weight"], -1, 1)
        if layer.is_a(*RECURRENT) and _has_no_biases(layer, arrays):
            arrays = {key: array for key, array in arrays.items() if not key.startswith("bias")}
        state.update({layer.prefix + key: np.asarray(x, order="C") for key, x in arrays.items()})
    warn_of_flattened_images(layers)
    if unnamed := [each.name for each in net.collect_params().values() if each not in values]:
        warn(
            f"The file leaves out {', '.join(unnamed)}, which no block has as an attribute. "
            "Assign each to one, with the name that it has in PyTorch."
        )
    return state


def _of_norm(layer: Layer, arrays: Arrays) -> Arrays:
    """Gluon keeps a scale and a shift that are switched off, and PyTorch does not."""
    scales, centres = scales_and_centres(layer.block)
    if layer.is_a(*BATCH_NORMS):
        arrays[COUNTER] = np.zeros((), np.int64)
        if not scales:  # the other layers apply their gamma all the same
            arrays["weight"] = np.ones_like(arrays["weight"])
    if not centres and not arrays["bias"].any():
        if not scales and (arrays["weight"] == 1).all():
            del arrays["weight"], arrays["bias"]
        elif layer.is_a("LayerNorm"):
            del arrays["bias"]
    return arrays


def _has_no_biases(layer: Layer, arrays: Arrays) -> bool:
    """Gluon's way to say `bias=False` is to freeze the biases at zero, and only the biases."""
    biases = {key for key in arrays if key.startswith("bias")}
    frozen = {key for key, parameter in layer.parameters.items() if parameter.grad_req == "null"}
    return frozen == biases and not any(arrays[key].any() for key in biases)


def _channels(norm: Layer, layers: list[Layer]) -> int:
    """How many channels a GroupNorm gets, which only the layers around it record.

    A wrong number cannot go unnoticed, as `load_state_dict` refuses an array of the wrong shape.
    """
    groups = norm.parameters["weight"].shape[0]
    remedy = "Give that layer an attribute in_channels with the number."
    if told := getattr(norm.block, "in_channels", 0):
        if told % groups:
            raise ValueError(f"{told} channels do not make the {groups} groups of {norm.label}.")
        return told
    place = next(index for index, layer in enumerate(layers) if layer is norm)
    sides = [_nearest(reversed(layers[:place])), _nearest(layers[place + 1 :])]
    found = [
        (each, count)
        for each, outputs in zip(sides, (True, False))
        if each and (count := _channels_of(each.block, outputs)) and count % groups == 0
    ]
    if not found:
        raise ValueError(
            f"PyTorch's GroupNorm has a scale for each channel, and nothing shows how many "
            f"channels {norm.label} gets. {remedy}"
        )
    siblings = [count for each, count in found if _parent(each) == _parent(norm)]
    channels = siblings[0] if siblings else found[0][1]
    if not siblings and [count for _, count in found] != [channels, channels]:
        warn(f"The GroupNorm in {norm.label} is taken to get {channels} channels. {remedy}")
    return channels


def _parent(layer: Layer) -> str:
    return layer.prefix[:-1].rpartition(".")[0]


def _nearest(layers: Iterable[Layer]) -> Layer | None:
    """The first layer with weights that may change the number of channels."""
    return next((x for x in layers if x.parameters and not keeps_shape(x.block)), None)


def _channels_of(block: Block, outputs: bool) -> int:
    """The channels that a layer gives or takes, or 0 if they are not known."""
    if is_a(block, "Dense"):
        return block.weight.shape[0 if outputs else 1]
    if not (settings := convolution_settings(block)):
        return 0
    if outputs:
        return settings[0]
    if is_transposed(block):
        return block.weight.shape[0]
    return block.weight.shape[settings[2].index("C")] * settings[1]
