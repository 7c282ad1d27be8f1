"""Refuses an ONNX model unless ONNX Runtime gives MXNet's outputs with it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from ..._checks import warn
from ..._mxnet import mx
from . import diagnosis
from .agreement import all_agree, session_of
from .graph import Arrays, Graph, describe
from .translation import Translation


class Trial(NamedTuple):
    """Inputs to compare on, words that say which they are, and what to do if they cannot run."""

    inputs: Arrays
    words: str
    remedy: str = "Build that part of the net otherwise, or use export."


def check(translation: Translation, graph: Graph, trials: Iterable[Trial]) -> None:
    session, obstacle = None, None
    for trial in trials:
        try:
            session = session or session_of(translation.model)
            actual = session.run(None, dict(trial.inputs))
        except Exception as error:  # ONNX Runtime's errors share no other base
            node = translation.node_named_in(str(error))
            place = f"It stops at {describe(node)}. " if node else ""
            raise ValueError(
                f"ONNX Runtime cannot run the exported model on {trial.words}, so nothing was "
                f"written. {place}{trial.remedy} It says: {error}"
            ) from error
        try:
            expected = graph.run(trial.inputs, graph.outputs)
        except mx.MXNetError as error:
            obstacle = obstacle or f"on {trial.words}, which MXNet cannot run on a CPU: {error}"
            continue
        case = translation, graph, trial.inputs
        if not (all_agree(actual, expected) or diagnosis.differs_only_by_close_calls(*case)):
            raise ValueError(
                f"On {trial.words}, ONNX Runtime's outputs differ from MXNet's, so nothing was "
                f"written. {diagnosis.cause(*case)}"
            )
    if obstacle:
        warn(f"The ONNX model was not compared with the net {obstacle}")
