"""Compares the ONNX model with MXNet, and finds the operator at fault where they differ."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime

from ..._checks import warn
from ..._mxnet import mx
from ..._mxnet.operator_settings import settings_of
from .graph import Arrays, Graph, NodeJson, describe, entries_in
from .translation import Translation

Values = Sequence[np.ndarray]

# How far the outputs may differ, as a fraction of the largest, by the number of bytes in a value.
_TOLERANCES = {2: 2e-2, 4: 1e-3, 8: 1e-6}
# The least rounding in the input of one of these can change its output wholly.
_CHOOSING = ("argm", "sort", "topk", "nms", "greater", "lesser", "floor", "ceil", "round", "sign")
_OTHERWISE = "Build that part of the net otherwise, or use export."


class Trial(NamedTuple):
    """Inputs to compare on, words that say which they are, and what to do if they cannot run."""

    inputs: Arrays
    words: str
    remedy: str = _OTHERWISE


def check(translation: Translation, graph: Graph, trials: Iterable[Trial]) -> None:
    """Raise unless ONNX Runtime gives MXNet's outputs in every trial."""
    session, not_compared = None, None
    for trial in trials:
        try:
            session = session or _session(translation.model)
            actual = session.run(None, dict(trial.inputs))
        except Exception as error:  # ONNX Runtime's errors share no other base
            node = translation.node_named_in(str(error))
            raise ValueError(
                f"ONNX Runtime cannot run the exported model on {trial.words}, so nothing was "
                f"written. {f'It stops at {describe(node)}. ' if node else ''}{trial.remedy} "
                f"It says: {error}"
            ) from error
        try:
            expected = graph.run(trial.inputs)
        except mx.MXNetError as error:
            if not _agrees_in_float32(actual, graph, trial):
                not_compared = error
            continue
        if not _all_agree(actual, expected):
            _refuse_unless_a_close_call(translation, graph, trial)
    if not_compared:
        warn(
            f"The ONNX model was not compared with the net, which a CPU cannot run: {not_compared}"
        )


def _session(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # log nothing, since a failure is raised anyway
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )


def _agrees_in_float32(actual: Values, graph: Graph, trial: Trial) -> bool:
    try:
        expected = graph.run_in_float32(trial.inputs)
    except mx.MXNetError:
        return False
    return _all_agree(actual, expected, _TOLERANCES[2])


def _refuse_unless_a_close_call(translation: Translation, graph: Graph, trial: Trial) -> None:
    """Find the first node that differs even when MXNet is given ONNX Runtime's inputs to it.

    If there is none, the outputs may differ only because two scores were all but equal, as those of
    a detector's boxes often are, and each library rounded them into another order.
    """
    model, entries = translation.with_every_entry()
    expected = graph.run_all(trial.inputs)
    actual = {**expected, **dict(zip(entries, _session(model).run(None, dict(trial.inputs))))}
    differing = sorted(
        {x[0] for x in entries if not _node_agrees(graph.nodes[x[0]], [actual[x]], [expected[x]])}
    )

    def is_wrong(number: int) -> bool:
        node = graph.nodes[number]
        inputs = [actual[entry] for entry in entries_in(node["inputs"])]
        if not inputs:
            return True
        outputs, again = (
            [actual[x] for x in entries if x[0] == number],
            graph.run_node(number, inputs),
        )
        return not (_node_agrees(node, outputs, again) or _is_tie(node, inputs[0], outputs, again))

    wrong = next(filter(is_wrong, differing), None)
    if wrong is None and any(_chooses(graph.nodes[number]) for number in differing):
        return
    node = graph.nodes[min(differing, default=graph.outputs[0][0]) if wrong is None else wrong]
    if any(np.isnan(expected[entry]).any() for entry in entries_in(node["inputs"])):
        raise ValueError(
            f"On {trial.words}, the net has computed NaN before {describe(node)}, which ONNX "
            "Runtime treats otherwise. Nothing was written. Check the weights and the example."
        )
    raise ValueError(
        f"The exporter has translated the net wrongly: on {trial.words}, ONNX Runtime's outputs "
        f"differ from MXNet's at {describe(node)}. Nothing was written. {_OTHERWISE}"
    )


def _node_agrees(node: NodeJson, actual: Values, expected: Values) -> bool:
    """A choice is compared value by value, or a row's large box would hide its wrong class."""
    return _all_agree(actual, expected) and (
        not _chooses(node)
        or all(np.allclose(x, y, 1e-4, 1e-4, equal_nan=True) for x, y in zip(actual, expected))
    )


def _is_tie(node: NodeJson, keys: np.ndarray, actual: Values, expected: Values) -> bool:
    """Whether two sorts differ only in the order of equal values, which MXNet leaves open."""
    if node["op"] not in ("argsort", "topk"):
        return False
    settings = settings_of(node["op"], node.get("attrs", {}))
    if settings.get("ret_typ") == "value" or not _all_agree(actual[:-1], expected[:-1]):
        return False
    orders = (each[-1].astype(np.int64) for each in (actual, expected))
    one, other = (np.take_along_axis(keys, order, settings["axis"]) for order in orders)
    return np.array_equal(one, other)


def _chooses(node: NodeJson) -> bool:
    return any(word in node["op"] for word in _CHOOSING)


def _all_agree(actual: Values, expected: Values, tolerance: float | None = None) -> bool:
    return all(_agree(one, other, tolerance) for one, other in zip(actual, expected))


def _agree(actual: np.ndarray, expected: np.ndarray, tolerance: float | None) -> bool:
    if tolerance is None:
        tolerance = _TOLERANCES.get(expected.itemsize, 0) if expected.dtype.kind == "f" else 0
    finite = np.abs(expected[np.isfinite(expected)].astype(np.float64))
    margin = tolerance * finite.max(initial=1e-3)
    return actual.shape == expected.shape and np.allclose(
        actual, expected, rtol=0, atol=margin, equal_nan=True
    )
