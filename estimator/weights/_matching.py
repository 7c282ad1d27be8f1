"""Pairs the arrays of a file with the parameters of a net."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from .._mxnet import Block, mx
from .._mxnet.blocks import convolution_settings
from .._mxnet.parameters import distinct_parameters, structural_names

_TENSORFLOW_NAMES = {
    "kernel": "weight",
    "depthwise_kernel": "weight",
    "embeddings": "weight",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}


def is_positional(names: Iterable[str]) -> bool:
    return all(re.fullmatch(r"(arr_)?[0-9]+", name) for name in names)


def _without_counters(names: Iterable[str]) -> dict[str, str]:
    """Renumber the layers from 0, so that "dense7_bias" of one process is "dense0_bias"."""
    tokens = {name: name.split("_") for name in names}
    for depth in range(max(map(len, tokens.values()), default=0)):
        families = defaultdict(list)
        for parts in tokens.values():
            if match := re.fullmatch(r"([a-z].*?)([0-9]+)", "".join(parts[depth : depth + 1])):
                families[(*parts[:depth], match[1])].append((int(match[2]), parts))
        for family, members in families.items():
            numbers = sorted({number for number, _ in members})
            for number, parts in members:
                parts[depth] = f"{family[-1]}{numbers.index(number)}"
    return {name: "_".join(parts) for name, parts in tokens.items()}


def by_name(net: Block, stored: list[str], tensorflow: bool) -> dict[str, str]:
    """From the net's structural names to the file's."""
    own = {parameter: name for name, parameter in distinct_parameters(net).items()}
    if stored and all(name.startswith(("arg:", "aux:")) for name in stored):  # from `export`
        plain = _without_counters(name[4:] for name in stored)
        in_file = {plain[name[4:]]: name for name in stored}
        ours = _without_counters(parameter.name for parameter in own)
        return {own[p]: in_file[ours[p.name]] for p in own if ours[p.name] in in_file}
    aliases = {parameter.name: parameter for parameter in own}
    aliases.update({p.name.removeprefix(getattr(net, "prefix", "")): p for p in own})
    aliases.update(structural_names(net))
    pairs: dict[str, str] = {}
    for name in stored:
        key = name
        if tensorflow and name not in aliases:
            layer, dot, last = name.removesuffix(":0").replace("/", ".").rpartition(".")
            key = layer + dot + _TENSORFLOW_NAMES.get(last, last)
        if key in aliases:
            pairs.setdefault(own[aliases[key]], name)
    return pairs


def from_tensorflow(net: Block) -> dict[Any, Callable[[np.ndarray], np.ndarray]]:
    """For each kernel, what turns TensorFlow's (..., in, out) into MXNet's (out, in, ...)."""
    conversions: dict[Any, Callable[[np.ndarray], np.ndarray]] = {}

    def visit(block: Block) -> None:
        if isinstance(block, mx.gluon.nn.Dense):
            conversions[block.weight] = np.transpose
        elif settings := convolution_settings(block):
            channels, groups, last = *settings[:2], settings[2].endswith("C")

            def convert(kernel: np.ndarray) -> np.ndarray:
                if kernel.ndim < 3:
                    return kernel
                if 1 < groups == kernel.shape[-2] and kernel.shape[-1] != channels:
                    kernel = kernel.reshape(*kernel.shape[:-2], 1, -1)  # depthwise
                return np.moveaxis(kernel, -1, 0) if last else np.moveaxis(kernel, (-1, -2), (0, 1))

            conversions[block.weight] = convert

    net.apply(visit)
    return conversions
