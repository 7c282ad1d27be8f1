"""Runs a model in ONNX Runtime, and says whether its values agree with MXNet's."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx
import onnxruntime

Values = Sequence[np.ndarray]

# How far values may differ, as a fraction of the largest, by their type.
_TOLERANCES = {"float16": 2e-2, "float32": 1e-3, "float64": 1e-6}
# A masked score, such as -1e9, does not count as the largest, or any other value would pass.
_LEAST_MASK = 1e4


def session_of(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # log nothing, since a failure is raised anyway
    content = model.SerializeToString()
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])


def all_agree(actual: Values, expected: Values) -> bool:
    return all(map(_agree, actual, expected))


def _agree(actual: np.ndarray, expected: np.ndarray) -> bool:
    if actual.shape != expected.shape:
        return False
    sizes = np.abs(expected.astype(np.float64))
    is_mask = (sizes >= _LEAST_MASK) & (actual == expected)
    largest = sizes[np.isfinite(sizes) & ~is_mask].max(initial=1e-3)
    margin = _TOLERANCES.get(expected.dtype.name, 0) * largest
    return np.allclose(actual, expected, rtol=0, atol=margin, equal_nan=True)
