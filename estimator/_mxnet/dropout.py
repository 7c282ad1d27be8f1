"""Makes Dropout on GPUs follow `mx.random.seed`, for the length of a seeded run.

cuDNN draws its masks from a generator of its own, which is seeded once a process. MXNet's own
Dropout kernel can stand in for it, but nothing can for the dropout inside a fused RNN.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

from . import mx
from .types import Block

Operator = Callable[..., Any]
_CUDNN_OFF_POSITION = 4


@contextmanager
def seeded_dropout(blocks: Iterable[Block], warn: Callable[[], None]) -> Iterator[None]:
    """Blocks reach operators as `F.Dropout`, so replacing those names reaches the user's too.

    `warn` is called for dropout that cannot be reached.
    """
    numpy_style = [mx.npx, mx.nd.npx, mx.sym.npx]
    with ExitStack() as stack:
        for module in (mx.nd, mx.sym, *numpy_style):
            dropout, rnn = ("dropout", "rnn") if module in numpy_style else ("Dropout", "RNN")
            for name, change in (
                (dropout, _without_cudnn),
                (rnn, lambda x: _watched(x, warn)),
            ):
                stack.callback(setattr, module, name, getattr(module, name))
                setattr(module, name, change(getattr(module, name)))
        for block in blocks:
            if isinstance(block, mx.gluon.Block):
                block.apply(lambda each: _mend_cached_graph(each, warn))
        yield


def _without_cudnn(dropout: Operator) -> Operator:
    @wraps(dropout)
    def call(*args: Any, **options: Any) -> Any:
        if len(args) > _CUDNN_OFF_POSITION:
            at = _CUDNN_OFF_POSITION
            return dropout(*args[:at], True, *args[at + 1 :], **options)
        return dropout(*args, **{**options, "cudnn_off": True})

    return call


def _watched(rnn: Operator, warn: Callable[[], None]) -> Operator:
    @wraps(rnn)
    def call(*args: Any, **options: Any) -> Any:
        if _drops_between_layers(options):
            warn()
        return rnn(*args, **options)

    return call


def _drops_between_layers(options: Mapping[str, Any]) -> bool:
    return float(options.get("p") or 0) > 0 and int(options.get("num_layers") or 1) > 1


def _mend_cached_graph(block: Block, warn: Callable[[], None]) -> None:
    """For a block that was traced before the run, or imported as a graph."""
    if not getattr(block, "_cached_graph", None):
        return
    inputs, output = block._cached_graph
    graph, changed = json.loads(output.tojson()), False
    for node in _nodes(graph):
        options = node.setdefault("attrs", {})
        if node["op"] == "RNN" and _drops_between_layers(options):
            warn()
        elif node["op"] == "Dropout" and options.get("cudnn_off") not in ("True", "1"):
            options["cudnn_off"], changed = "True", True
    if changed:
        mended = mx.sym.load_json(json.dumps(graph))
        is_numpy = type(output) is not mx.sym.Symbol
        block._cached_graph = inputs, mended.as_np_ndarray() if is_numpy else mended
        block._cached_op = None


def _nodes(graph: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for node in graph["nodes"]:
        yield node
        for inner in node.get("subgraphs", ()):
            yield from _nodes(inner)
