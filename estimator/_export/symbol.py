"""Writes a net as the graph and weights that `SymbolBlock.imports` loads."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from .._io import atomic, params_file
from .._mxnet import IS_MXNET_2, Block, Context, NDArray, mx


def export(net: Block, path: str, epoch: int, example: Any, context: Context) -> tuple[str, str]:
    if not isinstance(net, mx.gluon.HybridBlock):
        raise ValueError(
            f"Only a HybridBlock has a graph to export, and the net is a {type(net).__name__}. "
            "Build it from hybrid blocks, such as nn.HybridSequential."
        )
    if IS_MXNET_2:
        raise NotImplementedError("export is for MXNet 1. Call the net's own export method.")
    graph = net._cached_graph[1] if net._cached_graph else _traced(net, example, context)
    kinds = dict.fromkeys(graph.list_arguments(), "arg")
    kinds.update(dict.fromkeys(graph.list_auxiliary_states(), "aux"))
    parameters = [each for each in net.collect_params().values() if each.name in kinds]
    weights = {f"{kinds[each.name]}:{each.name}": each._reduce() for each in parameters}
    names = f"{path}-symbol.json", f"{path}-{epoch:04d}.params"
    Path(names[0]).parent.mkdir(parents=True, exist_ok=True)
    with atomic.replacing(names[0]) as graph_file, atomic.replacing(names[1]) as weights_file:
        graph_file.write_text(graph.tojson())
        params_file.save(weights_file, weights)
    return names


def _traced(net: Block, example: Any, context: Context) -> Any:
    """The graph, without hybridizing the user's net."""
    inputs = example if isinstance(example, (list, tuple)) else [example]
    if example is not None:
        create = mx.np.array if mx.is_np_array() else mx.nd.array
        arrays = [x if isinstance(x, NDArray) else create(x) for x in inputs]
        net(*(array.as_in_context(context) for array in arrays))
    if any(parameter._deferred_init for parameter in net.collect_params().values()):
        raise ValueError(
            "The net has no weights yet, as it has never run. Train it, load a checkpoint, "
            "or pass one batch of input as `example`."
        )
    names = ["data"] if len(inputs) == 1 else [f"data{index}" for index in range(len(inputs))]
    variables = [mx.sym.var(name) for name in names]
    try:
        outputs = net(*(x.as_np_ndarray() if mx.is_np_array() else x for x in variables))
    except TypeError as error:
        raise ValueError(
            f"The net could not be traced with {len(inputs)} input(s): {error}. "
            "Pass a list with one batch of each input as `example`."
        ) from error
    return mx.sym.Group(mx.gluon.block._flatten(outputs, "output")[0])
