"""What Gluon's blocks and losses keep in private attributes."""

from __future__ import annotations

import copy
import json
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypedDict, Union

from numpy.typing import DTypeLike

from . import IS_MXNET_2, Block, Parameter, Symbol, mx
from .arrays import exchange_handles
from .branches import branches, variants_of

# How Gluon notes the structure of a block's inputs or outputs: 0 for an array, or a list of these.
Nesting = Union[int, list["Nesting"]]


class NodeJson(TypedDict, total=False):
    """A node of a symbol's JSON. Each input begins with the indices of a node and its output."""

    op: str
    name: str
    attrs: dict[str, str]
    inputs: list[list[int]]
    subgraphs: list[GraphJson]


class GraphJson(TypedDict):
    """The parts of a symbol's JSON that the package reads."""

    nodes: list[NodeJson]
    heads: list[list[int]]


VARIABLE = "null"  # the operator of a node that is an input or a weight
_FORMAT = {"mxnet_version": ["int", 10901]}
_RANDOM_OPERATORS = ("dropout", "random", "sample", "shuffle", "rrelu", "_npi_")


def traced_graph(block: Block) -> Symbol:
    """The symbol of a hybridized block that has run, or None."""
    graph = getattr(block, "_cached_graph", None)
    return graph[1] if graph else None


def static_parameters(block: Block) -> list[Parameter]:
    """The parameters of the parts of a block that are hybridized with `static_shape=True`."""
    if not getattr(block, "_active", False):
        children = getattr(block, "_children", {}).values()
        return [parameter for child in children for parameter in static_parameters(child)]
    if not dict(block._flags).get("static_shape"):
        return []
    if getattr(block, "_cached_op", None) is None or branches(block):
        return list(block.collect_params().values())
    # This is much quicker than `collect_params`. An argument begins with whether it is data.
    return [argument[-1] for argument in block._cached_op_args if not argument[0]]


def blocks_in(*roots: object) -> list[Block]:
    """Those of `roots` that are blocks, and all inside them, each once."""
    found: list[Block] = []
    for root in roots:
        if isinstance(root, mx.gluon.Block):
            found += [root, *blocks_in(*root._children.values())]
    return list({id(block): block for block in found}.values())


def named_blocks(root: Block) -> list[tuple[str, Block]]:
    """The root and all inside it, each once, by names such as "features.0". The root's is empty."""
    found = {id(root): ("", root)}
    for key, child in root._children.items():
        for name, block in named_blocks(child):
            found.setdefault(id(block), (f"{key}.{name}" if name else key, block))
    return list(found.values())


def graph_inputs(block: Block) -> list[str]:
    """The names of the inputs of a block that has a `traced_graph`."""
    return [each.name for each in block._cached_graph[0]]


def synchronised_devices(*roots: object) -> int:
    """How many devices the SyncBatchNorm layers in these blocks wait for in training, or 1."""
    kind = (mx.gluon.nn if IS_MXNET_2 else mx.gluon.contrib.nn).SyncBatchNorm
    settings = []
    for block in blocks_in(*roots):
        if isinstance(block, kind):
            settings.append(block._kwargs)
        elif isinstance(block, mx.gluon.SymbolBlock):
            nodes = graph_as_dict(traced_graph(block))["nodes"]
            settings += [node["attrs"] for node in nodes if node["op"] == "_contrib_SyncBatchNorm"]
    waiting = [each for each in settings if str(each.get("use_global_stats")) not in ("True", "1")]
    return max((int(each.get("ndev", 1)) for each in waiting), default=1)


def synchronising_blocks(*roots: object) -> list[tuple[Block, int]]:
    """The blocks whose call runs a SyncBatchNorm that waits, with the devices that it waits for.

    They are the layers themselves, or the graphs that they have been made part of.
    """
    found = []
    for root in (each for each in roots if isinstance(each, mx.gluon.Block)):
        if root._children and not getattr(root, "_active", False):
            found += synchronising_blocks(*root._children.values())
        elif (devices := synchronised_devices(root)) > 1:
            found.append((root, devices))
    return found


def running_statistics(*roots: object) -> list[tuple[Parameter, Parameter]]:
    """The running mean and variance of each BatchNorm, by their names in Gluon and in symbols."""
    pairs = []
    for block in blocks_in(*roots):
        own = {each.name: each for each in block.params.values()}
        for name, variance in own.items():
            if name.endswith(("running_var", "moving_var")) and name[:-3] + "mean" in own:
                pairs.append((own[name[:-3] + "mean"], variance))
    return pairs


def accepts_types(net: Block, types: Sequence[DTypeLike]) -> bool | None:
    """Whether the net's graph takes inputs of these types. None if it has no graph to show."""
    # A name manager of our own, or the user's next unnamed layer would be numbered differently.
    with mx.name.NameManager():
        inputs = [mx.sym.var(f"input{i}", dtype=dtype) for i, dtype in enumerate(types)]
        try:  # call a copy, and skip the hooks, so that nothing of the user's keeps a symbol
            graph = mx.sym.Group(flatten(copy.copy(net).forward(*inputs))[0])
        except Exception:  # the net's own code may do anything with a symbol
            return None
    try:
        graph.infer_type_partial()
    except mx.MXNetError:
        return False
    return True


def imported_block(outputs: Sequence[Symbol], inputs: Sequence[str]) -> Block:
    """A `SymbolBlock` whose parameters are saved under their names in the graph.

    MXNet would strip what those names have in common, and then not find them when it loads.
    """
    # A name manager of our own, or the user's next unnamed block would be numbered differently.
    with mx.name.NameManager(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Cannot decide type")  # every parameter is then float32
        block = mx.gluon.SymbolBlock(list(outputs), [mx.sym.var(name) for name in inputs])
    block._reg_params = dict(block.params.items())
    return block


def is_mxnets_loss(loss: object) -> bool:
    return type(loss).__module__ == mx.gluon.loss.__name__


def graph_as_dict(symbol: Symbol) -> GraphJson:
    """A symbol's JSON, parsed. It includes AMP's casts, which `tojson` leaves out by default."""
    return json.loads(symbol.tojson(remove_amp_cast=False))


def symbol_from_nodes(
    nodes: Sequence[Mapping[str, Any]], heads: Iterable[Sequence[int]], version: object = _FORMAT
) -> Symbol:
    """The reverse of `graph_as_dict`. Without a version, MXNet would upgrade the graph as old."""
    described = {
        "nodes": nodes,
        "arg_nodes": [number for number, node in enumerate(nodes) if node["op"] == VARIABLE],
        "heads": [[head[0], head[1], 0] for head in heads],
        "attrs": version,
    }
    return mx.sym.load_json(json.dumps(described))


def flatten(nested: object) -> tuple[list[Any], Nesting]:
    """The arrays or symbols in nested lists, and the nesting as a hybridized block notes it."""
    return mx.gluon.block._flatten(nested, "input")


def regroup(flat: list[Any], nesting: Nesting) -> Any:
    """The reverse of `flatten`."""
    return mx.gluon.block._regroup(flat, nesting)


def new_cached_op(block: Block, symbol: Symbol) -> Any:
    """A `CachedOp` like that of a hybridized block that has run, for a graph of the same inputs."""
    are_data = [is_data for is_data, _ in block._cached_op_args]
    data = [index for index, is_data in enumerate(are_data) if is_data]
    parameters = [index for index, is_data in enumerate(are_data) if not is_data]
    flags = [("data_indices", data), ("param_indices", parameters), *block._flags]
    return mx.nd.CachedOp(symbol, flags)


def release_static_memory(*roots: object) -> None:
    """Make graphs with `static_alloc` free their arrays. They allocate again when they next run.

    A graph with `static_shape` also holds its random generators, and would get others. So it is
    left alone if it may draw random numbers.
    """
    for block in (x for each in blocks_in(*roots) for x in (each, *variants_of(each))):
        flags = dict(getattr(block, "_flags", ()))
        if not flags.get("static_alloc") or block._cached_op is None or block._callback:
            continue
        if not (flags.get("static_shape") and _may_draw(block)):
            exchange_handles(block._cached_op, new_cached_op(block, traced_graph(block)))


@contextmanager
def static_shape_set_aside(*roots: object) -> Iterator[None]:
    """Turn `static_shape` off for now, in the blocks that may draw random numbers.

    Such a graph keeps whichever of a GPU's generators it was first given, and a resumed run would
    give it another. A block that has yet to run counts as one that may draw.
    """
    static = [x for x in blocks_in(*roots) if dict(getattr(x, "_flags", ())).get("static_shape")]
    changes = []
    for block in filter(_may_draw, static):
        others = [flag for flag in block._flags if flag[0] != "static_shape"]
        changes.append((block, block._flags, others))
        block._flags, block._cached_op = others, None
    try:
        yield
    finally:
        for block, flags, others in changes:
            if block._flags is others:  # otherwise the user has hybridized it again
                block._flags, block._cached_op = flags, None


def has_spatial_layers(*roots: object) -> bool:
    """Whether there is a convolution or a pooling layer among these blocks."""
    layers = mx.gluon.nn.conv_layers
    return any(isinstance(block, (layers._Conv, layers._Pooling)) for block in blocks_in(*roots))


def random_layers(*roots: object) -> list[str]:
    """The names of the blocks that are known to draw random numbers in training."""
    return [block.name for block in blocks_in(*roots) if _is_random(block)][::-1]


def _is_random(block: Block) -> bool:
    rnn = mx.gluon.rnn
    if isinstance(block, (mx.gluon.nn.Dropout, rnn.DropoutCell)):
        return block._rate > 0
    if isinstance(block, rnn.rnn_layer._RNNLayer):
        return block._dropout > 0 and block._num_layers > 1
    if isinstance(
        block,
        (rnn.ZoneoutCell, (rnn if IS_MXNET_2 else mx.gluon.contrib.rnn).VariationalDropoutCell),
    ):
        return True
    graphs = (x for x in map(traced_graph, (block, *variants_of(block))) if x is not None)
    return any(_is_surely_random(node) for x in graphs for node in graph_as_dict(x)["nodes"])


def _is_surely_random(node: NodeJson) -> bool:
    if node["op"] == "Dropout":
        return float(node.get("attrs", {}).get("p", 0.5)) > 0
    words = set(node["op"].split("_")) & {"random", "sample", "shuffle", "normal", "uniform"}
    return bool(words) or node.get("attrs", {}).get("act_type") == "rrelu"


def _may_draw(block: Block) -> bool:
    """False only if the block has been traced, and no operator of its graph might be random.

    Of a block that branches on the mode, another branch may have one.
    """
    graph = traced_graph(block)
    if graph is None or branches(block):
        return True
    return any(map(_might_be_random, graph_as_dict(graph)["nodes"]))


def _might_be_random(node: NodeJson) -> bool:
    if node["op"] == "RNN":
        return float(node["attrs"].get("p", 0)) > 0
    text = f"{node['op']} {node.get('attrs', {}).get('act_type')}".lower()
    return "subgraphs" in node or any(word in text for word in _RANDOM_OPERATORS)


def softmax_settings(loss: Block) -> tuple[int, bool]:
    """The class axis of a softmax loss, and whether its labels are class indices."""
    return getattr(loss, "_axis", -1), getattr(loss, "_sparse_label", True)


def with_other_labels(softmax_loss: Block) -> Block:
    """A copy that takes probabilities if this takes class indices, and the other way round."""
    twin = copy.copy(softmax_loss)
    twin._sparse_label = not softmax_loss._sparse_label
    twin._clear_cached_op()
    return twin


def batch_axis_of(loss: Block) -> int | None:
    return getattr(loss, "_batch_axis", None)


def takes_probabilities(sigmoid_loss: Block) -> bool:
    return sigmoid_loss._from_sigmoid


def convolution_settings(block: Block) -> tuple[int, int, str] | None:
    """The output channels, groups and layout, or None for another kind of block."""
    if not isinstance(block, mx.gluon.nn.conv_layers._Conv):
        return None
    return block._channels, block._kwargs["num_group"], block._kwargs["layout"]
