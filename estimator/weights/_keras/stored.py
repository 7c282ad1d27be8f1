"""Groups the arrays of a Keras file into layers, with all that the file says about each."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from .._formats import Listing, naturally
from .._matching import split_name
from .notes import Notes

# The kind and the variant of each class, by the name that Keras gives its instances.
_CLASSES = {
    "dense": ("dense", None),
    "embedding": ("embedding", None),
    "conv[123]d": ("convolution", "plain"),
    "conv[123]d_?transpose": ("convolution", "transposed"),
    "depthwise_?conv[123]d": ("convolution", "depthwise"),
    "separable_?conv[123]d": ("separable", None),
    "batch_?normalization": ("batch_norm", None),
    "layer_?normalization": ("norm", "layer"),
    "(group|instance)_?normalization": ("norm", "group"),
    "p_?re_?lu": ("prelu", None),
    "(lstm|gru|simple_?rnn)(_?cell)?": ("recurrent", None),
}
# Other files tell a layer's kind by the names of its arrays. The first of these that it has counts.
_TELLING_NAMES = {
    "pointwise_kernel": ("separable", None),
    "depthwise_kernel": ("convolution", "depthwise"),
    "recurrent_kernel": ("recurrent", None),
    "moving_mean": ("batch_norm", None),
    "embeddings": ("embedding", None),
}
_LISTS_OF_LAYERS = ("layers", "_layer_checkpoint_dependencies")
_TRAINING_STATE = {"optimizer", "metrics", "_metrics", "compile_metrics", "seed_generator"}


@dataclass(eq=False)
class StoredLayer:
    """One layer's arrays in a file."""

    path: tuple[str, ...]
    keys: list[str]
    shapes: tuple[tuple[int, ...], ...]
    array_names: tuple[str, ...] = ()  # such as "kernel"; empty if the arrays are only numbered
    names: tuple[tuple[str, ...], ...] = ()  # what each step of the path is called
    kind: str | None = None  # None if the file does not say
    variant: str | None = None
    position: int | None = None  # among the file's layers, if it keeps them in order
    place: int | None = None  # in the model's configuration, if the file has one
    is_in_call_order: bool = False  # as in a functional model, and unlike in a subclassed one
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """Keras's name for the layer where the file has it, or else its place in the file."""
        return self.names[-1][-1] if self.names and self.names[-1] else ".".join(self.path)

    @cached_property
    def signature(self) -> tuple[object, ...]:
        """Layers that have the same signature fit the same layers of a net."""
        return self.kind, self.variant, self.array_names, self.shapes

    def is_before(self, other: StoredLayer) -> bool:
        """Whether the file says that this layer comes first. It may say so of neither."""
        if self.place is not None and other.place is not None and self.place != other.place:
            return self.place < other.place
        if self.position is None or other.position is None:
            return self.is_numbered_lower(other)
        # An .h5 file lists a nested model's frozen layers last, which only their names betray.
        is_nested = self.path[:1] == other.path[:1]
        may_be_frozen = is_nested and other.is_numbered_lower(self)
        return self.position < other.position and not may_be_frozen

    def is_numbered_lower(self, other: StoredLayer) -> bool:
        a, b = next(((a, b) for a, b in zip(self.sort_keys, other.sort_keys) if a != b), ((), ()))
        return a[:1] == b[:1] and a < b

    @cached_property
    def sort_keys(self) -> list[tuple[object, ...]]:
        return [(series(step), *naturally(step)) for step in self.path]


def series(name: str) -> str:
    """The name without its numbers: "conv2d" for "conv2d_7", and "fc" for "fc1"."""
    return re.sub("_?[0-9]+(?!d)", "", name)


def class_named(name: str) -> tuple[str, str | None] | None:
    """The kind and variant for a class's name, or for a name that Keras made up from it."""
    stem = re.sub("_[0-9]+$", "", name).lower()
    return next((kind for pattern, kind in _CLASSES.items() if re.fullmatch(pattern, stem)), None)


def is_keras_3(listing: Listing) -> bool:
    """Keras 3 numbers each layer's arrays, as in "layers.dense_1.vars.0"."""
    return bool(listing) and all(re.search(r"(^|[.\\])vars\.[0-9]+$", key) for key in listing)


def layers_in(listing: Listing, notes: Notes) -> list[StoredLayer]:
    """The layers in the file's order, without the state of optimizers and metrics."""
    groups = defaultdict(list)
    for key in listing:
        groups[tuple(re.split(r"[.\\]", split_name(key)[0])[:-1])].append(key)
    layers, is_numbered = [], is_keras_3(listing)
    for position, (path, keys) in enumerate(groups.items()):
        layer = StoredLayer(path, keys, tuple(listing[key].shape for key in keys))
        # A metric begins with its total and count, and an optimizer with its step and rate.
        if layer.shapes[:2] == ((), ()) or (is_numbered and _TRAINING_STATE & set(path)):
            continue
        if is_numbered:
            _describe_numbered(layer, notes)
        else:
            _describe_named(layer, notes)
            layer.position = None if listing[keys[0]].is_sorted else position
        _describe_further(layer, notes)
        layers.append(layer)
    if all(layer.place is not None for layer in layers):
        layers.sort(key=lambda layer: layer.place or 0)
    return layers


def _describe_numbered(layer: StoredLayer, notes: Notes) -> None:
    """Each step of the path is an attribute's name, or within a list the name of a class."""
    path = layer.path = layer.path[:-1]
    labels, class_name = [], ""
    for depth, step in enumerate(path):
        parent = path[:depth]
        is_listed = bool(parent) and (parent[-1] in _LISTS_OF_LAYERS or parent not in notes.names)
        own_name = notes.names.get(path[: depth + 1])
        attribute = None if is_listed or step in (*_LISTS_OF_LAYERS, "layer", "cell") else step
        labels.append(tuple(filter(None, (attribute, own_name))))
        class_name = step if is_listed else own_name or ""
    layer.names = tuple(labels)
    layer.kind, layer.variant = class_named(class_name) or (None, None)
    if "cell" in path and len(layer.shapes[0]) == 2:
        layer.kind = "recurrent"
    elif len(layer.shapes) > 1 and min(map(len, layer.shapes[:2])) > 2 and "cell" not in path:
        layer.kind = "separable"
    models = [path[:depth] for depth, step in enumerate(path) if step in _LISTS_OF_LAYERS]
    layer.is_in_call_order = (
        () in models
        and set(models) <= notes.graph_models
        and len(path) - len(models[-1]) == 2  # it is not inside a subclassed layer
    )


def _describe_named(layer: StoredLayer, notes: Notes) -> None:
    names = layer.array_names = tuple(split_name(key)[1] for key in layer.keys)
    layer.names = tuple((step,) for step in layer.path)
    told = next((kind for name, kind in _TELLING_NAMES.items() if name in names), None)
    if told is None and "kernel" in names:
        told = "dense" if len(layer.shapes[names.index("kernel")]) == 2 else "convolution", None
    by_class = class_named(layer.name)
    if by_class and (told is None or told == (by_class[0], None)):
        told = by_class
    layer.kind, layer.variant = told or (None, None)
    # Keras 2 puts a subclassed model's name before those of its layers.
    is_graph = () in notes.graph_models or (len(layer.path) == 1 and layer.keys[0].endswith(":0"))
    layer.is_in_call_order = is_graph and layer.path[:1] == layer.path[-1:]


def _describe_further(layer: StoredLayer, notes: Notes) -> None:
    """Add what the model's configuration says, and the direction of a recurrent layer."""
    names = [name for labels in layer.names for name in labels[-1:]]
    if entry := next((notes.layers[x] for x in reversed(names) if x in notes.layers), None):
        layer.place = entry.place
        if by_class := class_named(entry.class_name):
            layer.is_in_call_order, layer.settings = True, entry.settings
            layer.kind, layer.variant = by_class[0], by_class[1] or layer.variant
    for direction in ("forward", "backward"):
        if layer.kind == "recurrent" and any(x.startswith(f"{direction}_") for x in layer.path[1:]):
            layer.kind = direction
