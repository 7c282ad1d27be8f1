"""A graph that is joined from parts, and remembers which of them MXNet would fuse.

On a GPU, MXNet fuses pointwise operators within a hybridized block, and never across blocks. An
executor fuses wherever it can, and a fused kernel rounds differently from separate ones. So to give
the eager pass's bits, the graph has barriers between its parts.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..._mxnet import Symbol
from ..._mxnet.blocks import VARIABLE, graph_as_dict, symbol_from_nodes
from .operators import FUSABLE


@dataclass(eq=False, repr=False)
class Node:
    """An operator or a variable.

    Attributes:
        part: A token that the nodes of one fused block share. None if the node must not be fused.
        follows: Nodes that must come before this one, although it does not read them.
    """

    operator: str
    name: str
    options: dict[str, str]
    inputs: list[Entry]
    part: object = None
    follows: list[Node] = field(default_factory=list)

    def shares_part_with(self, other: Node) -> bool:
        return self.part is not None and self.part is other.part

    def depends_on(self, other: Node) -> bool:
        seen: set[Node] = set()
        pending = [self]
        while pending and other not in seen:
            sources = {entry.node for entry in pending.pop().inputs} - seen
            seen |= sources
            pending += sources
        return other in seen


class Entry(NamedTuple):
    """One output of a node."""

    node: Node
    output: int = 0


class Graph:
    """Its `nodes` are in the order in which the eager pass would queue them."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def variable(self, name: str) -> Entry:
        self.nodes.append(Node(VARIABLE, name, {}, []))
        return Entry(self.nodes[-1])

    def add(self, operator: str, *inputs: Entry, **options: str) -> Entry:
        self.nodes.append(Node(operator, f"node{len(self.nodes)}", options, list(inputs)))
        return Entry(self.nodes[-1])

    def operators(self) -> list[Node]:
        return [node for node in self.nodes if node.operator != VARIABLE]

    def splice(self, symbol: Symbol, variables: Mapping[str, Entry], is_fused: bool) -> list[Entry]:
        """Add a symbol's operators, with these entries for its variables. Returns its outputs."""
        described, part = graph_as_dict(symbol), object()
        first_outputs: list[Entry] = []

        def entries(references: list[list[int]]) -> list[Entry]:
            return [
                Entry(first_outputs[n].node, first_outputs[n].output + k) for n, k, *_ in references
            ]

        for node in described["nodes"]:
            if node["op"] == VARIABLE:
                first_outputs.append(variables[node["name"]])
                continue
            options = {k: v for k, v in node.get("attrs", {}).items() if not k.startswith("__")}
            first_outputs.append(self.add(node["op"], *entries(node["inputs"]), **options))
            if is_fused:
                self.nodes[-1].part = part
        return entries(described["heads"])

    def prepare_for_fusion(self) -> None:
        """Add barriers, so that an executor fuses within each fused part and nowhere else."""
        # MXNet gives up fusing if that would change the order in which it meets the variables.
        # Chaining them fixes the order.
        variables = [node for node in self.nodes if node.operator == VARIABLE]
        for earlier, later in zip(variables, variables[1:]):
            later.follows = [earlier]
        readers: dict[Entry, list[tuple[Node, int]]] = {}
        for node in self.operators():
            for position, entry in enumerate(node.inputs):
                # A node without inputs is a variable or a constant, and needs no barrier. A
                # constant is exact however it is fused, and a barrier would hide its shape.
                if entry.node.inputs and not node.shares_part_with(entry.node):
                    readers.setdefault(entry, []).append((node, position))
        for entry, found in readers.items():
            self._keep_apart(entry, [x for x in found if x[0].operator != "BlockGrad"])

    def _keep_apart(self, entry: Entry, readers: list[tuple[Node, int]]) -> None:
        """Put barriers between an entry and those of its readers that it could be fused with.

        Each reader is a node and the position of its input. In the backward pass the readers'
        gradients are added up, and that sum can be fused too. It may be only within one fused part,
        so each part reads the entry through a barrier of its own.
        """
        groups: dict[object, list[tuple[Node, int]]] = {}
        for node, position in readers:
            groups.setdefault(node.part or (node, position), []).append((node, position))
        is_shared, is_fusable = len(readers) > 1, entry.node.operator in FUSABLE
        source = self.barrier(entry) if len(groups) > 1 and is_fusable else entry
        for group in groups.values():
            can_fuse = len(group) > 1 or group[0][0].operator in FUSABLE
            given = self.barrier(source) if can_fuse and (is_shared or is_fusable) else source
            for node, position in group:
                node.inputs[position] = given

    def barrier(self, entry: Entry) -> Entry:
        """An identity that nothing fuses across. Its readers' gradients are summed behind it."""
        # The option keeps MXNet from merging two barriers as common expressions.
        return self.add("reshape_like", entry, entry, __id__=str(len(self.nodes)))

    def symbol(self, heads: Sequence[Entry]) -> Symbol:
        """The graph as an MXNet symbol, whose outputs are `heads`."""
        numbers = {node: number for number, node in enumerate(self.nodes)}

        def references(entries: Sequence[Entry]) -> list[list[int]]:
            return [[numbers[entry.node], entry.output, 0] for entry in entries]

        nodes = [
            {
                "op": node.operator,
                "name": node.name,
                "attrs": node.options,
                "inputs": references(node.inputs),
                "control_deps": [numbers[earlier] for earlier in node.follows],
            }
            for node in self.nodes
        ]
        return symbol_from_nodes(nodes, references(heads))
