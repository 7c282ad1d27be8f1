"""Writes a net as an ONNX model. ONNX and the converters are imported only when one is written."""

from __future__ import annotations

import importlib.util
from typing import Any

from ..._extras import require
from ..._mxnet import Block, Context


def export_onnx(
    net: Block, path: str, example: Any, batch_axis: int, dynamic_axes: Any, context: Context
) -> str:
    for library in ("onnx", "onnxruntime"):
        require(library, "export_onnx")
    if importlib.util.find_spec("mxnet.onnx") is None:
        raise NotImplementedError("export_onnx needs the exporter of MXNet 1.9. Install 1.9.1.")
    from .writing import write

    write(net, path, example, batch_axis, dynamic_axes, context)
    return path
