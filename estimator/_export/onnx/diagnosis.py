"""Finds out why ONNX Runtime's outputs differ from MXNet's."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

import numpy as np

from ..._mxnet.blocks import VARIABLE, NodeJson
from ..._mxnet.operator_settings import settings_of
from .agreement import Values, all_agree, session_of
from .graph import Arrays, Entry, Graph, describe, entries_in
from .translation import Translation

# Words in the names of the operators that choose. The least rounding can change their choice.
_CHOOSING = re.compile("argm|sort|topk|nms|greater|lesser|equal|floor|ceil|round|rint|trunc|fix")
Known = Mapping[Entry, np.ndarray]


def differs_only_by_close_calls(translation: Translation, graph: Graph, inputs: Arrays) -> bool:
    """Whether each choice is right for its own input, and all else is right given the choices.

    Two scores may be all but equal, as those of a detector's boxes often are, and each library may
    round them into another order.
    """
    choosers = [number for number, node in enumerate(graph.nodes) if chooses(node)]
    if not choosers:
        return False
    choices = [entry for number in choosers for entry in graph.outputs_of(number)]
    read = [entry for number in choosers for entry in entries_in(graph.nodes[number]["inputs"])]
    actual = _values(translation, inputs, [*choices, *read, *graph.outputs])
    rest = [entry for entry in actual if entry not in choices]
    expected = graph.run(inputs, rest, {entry: actual[entry] for entry in choices}) if rest else []
    return all_agree([actual[entry] for entry in rest], expected) and all(
        _is_right(graph, number, actual) for number in choosers
    )


def cause(translation: Translation, graph: Graph, inputs: Arrays) -> str:
    """Say at which node the values part, and what to do about it."""
    expected = dict(zip(graph.entries, graph.run(inputs, graph.entries)))
    computed = (x for x in translation.entries if graph.nodes[x[0]]["op"] != VARIABLE)
    actual = {**expected, **_values(translation, inputs, computed)}
    differing = [
        entry[0]
        for entry, value in expected.items()
        if chooses(graph.nodes[entry[0]]) or not all_agree([actual[entry]], [value])
    ]
    wrong = next((number for number in differing if not _is_right(graph, number, actual)), None)
    if wrong is None:
        first = next((x for x in differing if not chooses(graph.nodes[x])), graph.outputs[0][0])
        return (
            f"Each operator agrees by itself, but rounding has grown too large at "
            f"{describe(graph.nodes[first])}. Pass an example like the data that it was trained on."
        )
    node = graph.nodes[wrong]
    if node["op"].startswith(("_random", "_sample")):
        return f"The net draws random numbers at {describe(node)}. Take the noise as an input."
    if any(np.isnan(expected[entry]).any() for entry in entries_in(node["inputs"])):
        return (
            f"The net has computed NaN before {describe(node)}. Check its weights and the example."
        )
    return (
        f"The exporter has translated the net wrongly at {describe(node)}. "
        "If the example is valid input for it, build that part otherwise, or use export."
    )


def _values(translation: Translation, inputs: Arrays, entries: Iterable[Entry]) -> Known:
    wanted = list(dict.fromkeys(entries))
    return dict(zip(wanted, session_of(translation.putting_out(wanted)).run(None, dict(inputs))))


def chooses(node: NodeJson) -> bool:
    return _CHOOSING.search(node["op"]) is not None


def _is_right(graph: Graph, number: int, actual: Known) -> bool:
    """Whether MXNet gives a node's outputs too, when it has ONNX Runtime's inputs to that node."""
    node, entries = graph.nodes[number], graph.outputs_of(number)
    read = entries_in(node["inputs"])
    if not read:  # it draws random numbers, or it would not differ
        return False
    outputs = [actual[entry] for entry in entries]
    expected = graph.run({}, entries, {entry: actual[entry] for entry in read})
    if not chooses(node):
        return all_agree(outputs, expected)
    if node["op"] in ("argsort", "topk"):
        outputs, expected = (_by_value(node, actual[read[0]], x) for x in (outputs, expected))
    # Compare each value by itself, or a row's large box would hide its wrong class.
    return all_agree(outputs, expected) and all(
        np.allclose(x, y, 1e-4, 1e-4, equal_nan=True) for x, y in zip(outputs, expected)
    )


def _by_value(node: NodeJson, keys: np.ndarray, outputs: Values) -> list[np.ndarray]:
    """A sort's outputs with values for its indices, as MXNet leaves the order of equals open."""
    settings = settings_of(node["op"], node.get("attrs", {}))
    if settings.get("ret_typ") == "value":
        return list(outputs)
    return [*outputs[:-1], np.take_along_axis(keys, outputs[-1].astype(np.int64), settings["axis"])]
