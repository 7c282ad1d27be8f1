"""What a Keras file records besides its arrays: the layers' names, and perhaps their settings."""

from __future__ import annotations

import json
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from .._formats import opened_h5, recorded_names


class Entry(NamedTuple):
    """A layer in a model's configuration. For a wrapper, the class and settings are the inner's."""

    place: int
    class_name: str
    settings: dict[str, Any]


@dataclass
class Notes:
    """Any of these may be empty. A path is that of an HDF5 group."""

    names: dict[tuple[str, ...], str] = field(default_factory=dict)  # of each layer, by its path
    graph_models: set[tuple[str, ...]] = field(default_factory=set)  # functional or Sequential
    layers: dict[str, Entry] = field(default_factory=dict)  # by name
    has_permute: bool = False  # going by the layers' names, as the file may have no classes

    @property
    def may_flatten_otherwise(self) -> bool:
        """Whether the model shows signs of flattening a map whose channels are not last."""
        entries = self.layers.values()
        first = {x.class_name for x in entries if x.settings.get("data_format") == "channels_first"}
        # A Flatten that knows the channels to be first moves them last.
        is_first = bool(first) and "Flatten" not in first
        return (
            is_first or self.has_permute or any(entry.class_name == "Permute" for entry in entries)
        )


def notes_of(path: Path) -> Notes:
    notes, suffix = Notes(), path.suffix.lower()
    if suffix not in (".h5", ".hdf5", ".keras"):
        return notes
    with opened_h5(path) as file:
        configuration = file.attrs.get("model_config", "{}")
        if any(name.startswith("input") for name in recorded_names(file) or ()):
            notes.graph_models.add(())
        file.visititems(partial(_note_group, notes))
    if suffix == ".keras":
        with zipfile.ZipFile(path) as archive:
            configuration = archive.read("config.json")
    try:
        found = list(_layers_of(json.loads(configuration)))
    except (ValueError, LookupError, TypeError, AttributeError):
        return notes  # the arrays can be loaded without it
    counts = Counter(name for name, *_ in found)  # a nested model may repeat another's names
    notes.layers = {x[0]: Entry(i, *x[1:]) for i, x in enumerate(found) if counts[x[0]] == 1}
    return notes


def _note_group(notes: Notes, name: str, group: Any) -> None:
    *parent, last = name.replace("\\", "/").split("/")
    if re.fullmatch("permute(_[0-9]+)?", last):
        notes.has_permute = True
    if last == "vars":
        own_name = notes.names[tuple(parent)] = str(group.attrs.get("name", ""))
        if any(each.startswith(("sequential", "functional")) for each in (own_name, *parent[-1:])):
            notes.graph_models.add(tuple(parent))
    elif last == "input_layer":
        notes.graph_models.add(tuple(parent[:-1]))


def _layers_of(model: dict[str, Any]) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """The name, class and settings of every layer, with a nested model's in their place."""
    settings = model["config"]
    for layer in settings if isinstance(settings, list) else settings.get("layers", ()):
        inner = layer["config"].get("layer", layer)
        yield layer["config"]["name"], inner["class_name"], inner["config"]
        yield from _layers_of(inner)
