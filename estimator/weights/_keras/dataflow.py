"""Which layers of a net feed which, as far as its graph shows."""

from __future__ import annotations

from collections import Counter

from ..._checks import inherits
from ..._mxnet import Block, Parameter, layers, mx
from ..._mxnet.blocks import GraphJson
from ..._mxnet.net_graph import trace
from ..._mxnet.parameters import structural_names
from .flattening import Orders


class Dataflow:
    """Traces the net. Where a block cannot be traced, its children are, each by itself."""

    def __init__(self, net: Block) -> None:
        self.upstream: dict[Parameter, set[Parameter]] = {}
        # For a layer that alone takes another's output, with nothing between: one of the other's.
        self.leaders: dict[Parameter, Parameter] = {}
        self.depths: dict[Parameter, int] = {}  # the most operators on a way to the output
        self.orders = Orders()
        self.is_whole = True  # one graph covers the net
        self._visit(net)

    def feeds(self, first: Parameter, second: Parameter) -> bool:
        return first in self.upstream.get(second, ())

    def _visit(self, block: Block) -> None:
        if traced := trace(block):
            self._follow(*traced)
            self.orders.follow(*traced, self.is_whole)
            return
        self.is_whole = False
        earlier: set[Parameter] = set()
        for child in layers.children_of(block).values():
            self._visit(child)
            if _is_sequential(block):
                inside = set(structural_names(child).values())
                for parameter in inside - earlier:
                    self.upstream[parameter] = self.upstream.get(parameter, set()) | earlier
                earlier |= inside

    def _follow(self, graph: GraphJson, variables: dict[str, Parameter]) -> None:
        nodes = graph["nodes"]
        uses = Counter(entry[0] for node in nodes for entry in node["inputs"])
        behind: list[set[Parameter]] = []  # for each node, the parameters that it depends on
        takes_data: list[bool] = []
        first_applied: dict[int, Parameter] = {}
        for index, node in enumerate(nodes):
            sources = [entry[0] for entry in node["inputs"]]
            data = [source for source in sources if takes_data[source]]
            own = {variables[node["name"]]} if node["name"] in variables else set()
            earlier = set().union(*(behind[source] for source in data))
            applied = set().union(*(behind[x] for x in sources if not takes_data[x]))
            for parameter in applied - set(self.upstream) if data else ():
                self.upstream[parameter], first_applied[index] = earlier, parameter
                if data[0] in first_applied and uses[data[0]] == 1:
                    self.leaders[parameter] = first_applied[data[0]]
            behind.append(earlier | applied | own)
            takes_data.append(bool(data) or (node["op"] == "null" and not own))
        depths = [0] * len(nodes)
        for index in reversed(range(len(nodes))):
            for source, *_ in nodes[index]["inputs"]:
                depths[source] = max(depths[source], depths[index] + 1)
            if nodes[index]["name"] in variables:
                self.depths[variables[nodes[index]["name"]]] = depths[index]


def _is_sequential(block: Block) -> bool:
    nn, rnn = mx.gluon.nn, mx.gluon.rnn
    return (
        inherits(block, nn.Sequential, "forward")
        or inherits(block, nn.HybridSequential, "forward", "hybrid_forward")
        or isinstance(block, (rnn.SequentialRNNCell, rnn.HybridSequentialRNNCell))
    )
