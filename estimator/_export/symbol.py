"""Writes a net as the graph and weights that `SymbolBlock.imports` loads."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from .._checks import warn
from .._io import atomic, params_file
from .._mxnet import IS_MXNET_2, Array, Block, Context, NDArray, Symbol, mx
from .._mxnet.blocks import flatten, traced_graph
from .._mxnet.branches import INFERENCE, branches, examine_older_graphs, for_mode, modes_followed
from .._mxnet.parameters import is_sparse
from .._mxnet.values import mean_value

# What a net's code raises when it treats a symbol as an array.
_SIGNS_OF_NO_GRAPH = (TypeError, LookupError, AttributeError, AssertionError, mx.MXNetError)


def export(net: Block, path: str, epoch: int, example: Any, context: Context) -> tuple[str, str]:
    if path.lower().endswith(".onnx"):
        warn(f"export writes MXNet's own files, whatever the name. For {path}, call export_onnx.")
    graph, values = graph_and_weights(net, example, context)
    kinds = dict.fromkeys(graph.list_auxiliary_states(), "aux")
    weights = {f"{kinds.get(name, 'arg')}:{name}": value for name, value in values.items()}
    names = f"{path}-symbol.json", f"{path}-{epoch:04d}.params"
    Path(names[0]).parent.mkdir(parents=True, exist_ok=True)
    with atomic.replacing(names[0]) as graph_file, atomic.replacing(names[1]) as weights_file:
        graph_file.write_text(graph.tojson())
        params_file.save(weights_file, weights)
    return names


def graph_and_weights(
    net: Block, example: Any, context: Context
) -> tuple[Symbol, dict[str, Array]]:
    graph = inference_graph(net, example, context)
    return graph, weights_of(net, graph.list_inputs())


def inference_graph(net: Block, example: Any, context: Context) -> Symbol:
    if not (isinstance(net, mx.gluon.HybridBlock) or _sparse_weights(net)):
        raise ValueError(
            f"Only a HybridBlock has a graph to export, and the net is a {type(net).__name__}. "
            "Build it from hybrid blocks, such as nn.HybridSequential."
        )
    if IS_MXNET_2:
        raise NotImplementedError("export is for MXNet 1. Call the net's own export method.")
    examine_older_graphs(net)
    if has_graph(net):
        return traced_graph(for_mode(net, INFERENCE))
    with INFERENCE.entered(), modes_followed():
        return _traced(net, example, context)


def has_graph(net: Block) -> bool:
    """Whether the net runs as a graph in inference, and not by its code."""
    return traced_graph(for_mode(net, INFERENCE)) is not None


def outputs_of(net: Block, inputs: Iterable[Any], context: Context) -> list[Array] | None:
    """The net's outputs in inference, or None if an operator fails, as float16 does on a CPU."""
    arrays = [x if isinstance(x, NDArray) else mx.nd.array(x) for x in inputs]
    if mx.is_np_array():
        arrays = [array.as_np_ndarray() for array in arrays]
    with INFERENCE.entered(), modes_followed():
        outputs = _without_none(net(*(array.as_in_context(context) for array in arrays)))
    # A failure that nothing has waited for would strike some later operator.
    computed = [output for output in outputs if _is_computed(output)]
    return outputs if len(computed) == len(outputs) else None


def _is_computed(array: Array) -> bool:
    with suppress(mx.MXNetError):
        array.wait_to_read()
        return True
    return False


def _without_none(outputs: Any) -> list[Any]:
    return [each for each in flatten(outputs)[0] if each is not None]


def weights_of(net: Block, names: Iterable[str]) -> dict[str, Array]:
    """The net's weights that have one of these names, each as its mean over devices."""
    wanted = set(names)
    return {x.name: mean_value(x) for x in net.collect_params().values() if x.name in wanted}


def input_names(count: int) -> list[str]:
    """The names that Gluon gives to a graph's inputs."""
    return ["data"] if count == 1 else [f"data{index}" for index in range(count)]


def _traced(net: Block, example: Any, context: Context) -> Any:
    """Get the graph by calling the net on symbols, which leaves the net unhybridized."""
    inputs = example if isinstance(example, (list, tuple)) else [example]
    if example is not None:
        outputs_of(net, inputs, context)  # to settle the shapes of its weights
    if any(parameter._deferred_init for parameter in net.collect_params().values()):
        raise ValueError(
            "The net has no weights yet, as it has never run. Train it, load a checkpoint, "
            "or pass one batch of input as `example`."
        )
    if example is None and branches(net) and (count := len(net._cached_graph[0])) > 1:
        # It has run only in training, where some of its inputs may have been targets.
        with suppress(Exception):  # the net's own code may refuse them in any way
            graph = _called_on_variables(net, count)
            if set(input_names(count)[1:]) & set(graph.list_inputs()):
                return graph
    return _called_on_variables(net, len(inputs))


def _called_on_variables(net: Block, count: int) -> Any:
    variables = [mx.sym.var(name) for name in input_names(count)]
    try:
        with _embeddings_traceable(net):
            outputs = net(*(x.as_np_ndarray() if mx.is_np_array() else x for x in variables))
    except _SIGNS_OF_NO_GRAPH as error:
        raise ValueError(
            f"The net could not be traced with {count} input(s): {error!r}. Pass a list with one "
            "batch of each input as `example`. And write the net so that it could be hybridized: "
            "with the operators of F, and with neither x.shape nor indices such as x[:, -1]."
        ) from error
    return mx.sym.Group(_without_none(outputs))


def _sparse_weights(net: Block) -> list[str]:
    return [each.name for each in net.collect_params().values() if is_sparse(each)]


def _dense_lookup(layer: Block, indices: Any) -> Any:
    weight = mx.sym.var(layer.weight.name, shape=layer.weight.shape, dtype=layer.weight.dtype)
    options = {**layer._kwargs, "sparse_grad": False}
    return mx.sym.Embedding(indices, weight, name=f"{layer.prefix}fwd", **options)


@contextmanager
def _embeddings_traceable(net: Block) -> Iterator[None]:
    """Let each `SparseEmbedding`, which takes no symbols, be traced as a plain `Embedding`."""
    layers: list[Block] = []
    net.apply(layers.append)
    forward = mx.gluon.contrib.nn.SparseEmbedding.forward
    with ExitStack() as stack:
        for layer in {layer for layer in layers if type(layer).forward is forward}:
            layer.forward = partial(_dense_lookup, layer)
            stack.callback(delattr, layer, "forward")
        try:
            yield
        except Exception as error:
            if not _sparse_weights(net):
                raise
            raise ValueError(
                f"The net around the sparse weight {_sparse_weights(net)[0]} could not be traced: "
                f"{error}. Let its forward call only layers, and the methods that arrays share "
                "with symbols. If it has several inputs, pass a batch of each as `example`."
            ) from error
