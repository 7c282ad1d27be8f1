"""Refuses a net whose code computes one thing on arrays, and traces to a graph of another."""

from __future__ import annotations

from collections.abc import Callable

from ..._mxnet import Array, Block, Context, mx
from ..._mxnet.blocks import graph_as_dict
from ..._mxnet.parameters import is_sparse
from .agreement import Values, all_agree
from .diagnosis import chooses
from .graph import Arrays, Graph


def check_trace(
    net: Block,
    graph: Graph,
    inputs: Arrays,
    run_net: Callable[[], list[Array] | None],
    context: Context,
) -> None:
    """Run the net and its graph on the net's own device, where they should give the same values."""
    try:
        outputs = run_net()
        if outputs is None:
            return
        actual = _outputs_of_graph(net, graph, inputs, context)
    except Exception:  # the net's own code may refuse these inputs in any way
        return
    expected = [output.asnumpy() for output in outputs]
    shapes, wanted = ([array.shape for array in each] for each in (actual, expected))
    # A GPU fuses a graph's operators, which then round otherwise than they do one by one.
    may_differ = context.device_type == "gpu" and _shows_rounding(graph, inputs)
    if shapes == wanted and (may_differ or all_agree(actual, expected)):
        return
    what = "other values" if shapes == wanted else f"the shapes {shapes} in place of {wanted}"
    raise ValueError(
        f"The net's graph gives {what}, so nothing was written. The net would change in the same "
        "way if it were hybridized. Let its code treat symbols as it treats arrays. In particular, "
        "use slice_axis for x[0], which on a symbol is the whole of x, and do not read x.shape."
    )


def _shows_rounding(graph: Graph, inputs: Arrays) -> bool:
    """Whether the graph can have close calls, or computes in float16, as it does under AMP."""
    nodes = graph_as_dict(graph.traced)["nodes"]
    return any(chooses(node) or node["op"].startswith("amp_") for node in nodes) or any(
        spec.dtype == "float16" for spec in graph.specs(inputs).values()
    )


def _outputs_of_graph(net: Block, graph: Graph, inputs: Arrays, context: Context) -> Values:
    """With this device's weights, whose running statistics need not be the mean of all devices'."""
    names = graph.traced.list_inputs()
    read = set(names)
    arrays = {
        name: parameter.data(context).as_nd_ndarray()
        for name, parameter in net.collect_params().items()
        if name in read and not is_sparse(parameter)
    }
    for name, array in {**graph.weights, **inputs}.items():
        if name not in arrays:
            arrays[name] = mx.nd.array(array, context, array.dtype)
    with mx.autograd.pause(), context:
        outputs = mx.nd.CachedOp(graph.traced)(*(arrays[name] for name in names))
    return [output.asnumpy() for output in (outputs if isinstance(outputs, list) else [outputs])]
