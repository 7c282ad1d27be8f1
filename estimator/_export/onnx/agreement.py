"""Runs a model in ONNX Runtime, and says whether its values agree with MXNet's."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx
import onnxruntime

Values = Sequence[np.ndarray]

# How far values may differ, as a fraction of the largest, by their type.
TOLERANCES = {"float16": 2e-2, "float32": 1e-3, "float64": 1e-6}


def session_of(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # log nothing, since a failure is raised anyway
    content = model.SerializeToString()
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])


def all_agree(actual: Values, expected: Values, tolerance: float | None = None) -> bool:
    return all(_agree(one, other, tolerance) for one, other in zip(actual, expected))


def _agree(actual: np.ndarray, expected: np.ndarray, tolerance: float | None) -> bool:
    if tolerance is None:
        tolerance = TOLERANCES.get(expected.dtype.name, 0)
    finite = np.abs(expected[np.isfinite(expected)].astype(np.float64))
    margin = tolerance * finite.max(initial=1e-3)
    return actual.shape == expected.shape and np.allclose(
        actual, expected, rtol=0, atol=margin, equal_nan=True
    )
