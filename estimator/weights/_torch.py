"""Pairs the arrays of a PyTorch `state_dict` with the parameters of a net."""

from __future__ import annotations

import re
from typing import NamedTuple

from .._mxnet import Block
from .._mxnet.parameters import distinct_parameters
from ._formats import Listing


class Pairing(NamedTuple):
    listing: Listing  # the file's arrays, as the net needs them
    pairs: dict[str, str]  # from the net's structural names to the listing's names
    spare: set[str]  # the parameters that need no array


def paired(net: Block, listing: Listing, match: str | None, layout: str) -> Pairing | None:
    """Pair the arrays as PyTorch's, or return None if the file is not to be read as PyTorch's."""
    pairs = {}
    for name in distinct_parameters(net):
        key = re.sub(r"_unfused\.(\d+)\.([ih])2h_(\w+)", r"\3_\2h_l\1", name)
        if key != name and key in listing:
            pairs[name] = key
    if layout == "tensorflow" or match == "order" or not pairs:
        return None
    same = {name: name for name in distinct_parameters(net) if name in listing}
    return Pairing(listing, {**same, **pairs}, set())
