"""Cuts a Module's graph in two: the net, which needs no label, and the loss."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from .._mxnet import Block, Symbol, mx
from .._mxnet.blocks import VARIABLE, NodeJson, graph_as_dict, imported_block, symbol_from_nodes
from ._heads import HEADS, LOGISTIC, MADE, SOFTMAX, Head, ModuleLoss, gluon_loss, sample_losses

_IN_ORDER = ("Reshape", "Flatten", "Cast", "BlockGrad", "_copy", "expand_dims", "squeeze")
_SAME_SHAPE = (
    *("Activation", "BatchNorm", "Cast", "Dropout", "L2Normalization", "LeakyReLU", "_copy"),
    *("_div_scalar", "_mul_scalar", "amp_cast", "elemwise_add"),
)


class _Entry(NamedTuple):
    """One output of a node."""

    node: int
    output: int = 0


class ModuleGraph:
    """A Module's symbol, in which whatever read a head reads an ordinary operator in its place.

    Attributes:
        heads: The heads that train, by the numbers of their nodes.
    """

    def __init__(self, symbol: Symbol) -> None:
        self._described = graph_as_dict(symbol)
        self._states = symbol.list_auxiliary_states()
        self._nodes: list[NodeJson] = []
        self.heads: dict[int, Head] = {}
        places: list[int] = []  # each original node's number in `_nodes`
        results: dict[int, _Entry] = {}  # what stands for the output of each head

        def moved(node: int, output: int, *version: int) -> list[int]:
            return [*results.get(places[node], (places[node], output)), *(version or [0])]

        for node in self._described["nodes"]:
            places.append(len(self._nodes))
            self._nodes.append({**node, "inputs": [moved(*each) for each in node["inputs"]]})
            if node["op"] in HEADS:
                head = self._head(places[-1])
                results[places[-1]] = self._forward_of(head, self._inputs(places[-1])[0])
                # MakeLoss(grad_scale=0) is the old way to mark an output that is only read.
                if head.scale or head.operator not in MADE:
                    self.heads[places[-1]] = head
        self._outputs = [
            _Entry(places[node]) if places[node] in self.heads else _Entry(*moved(node, output)[:2])
            for node, output, *_ in self._described["heads"]
        ]

    def likely_labels(self) -> list[str]:
        """The variables that are named as labels, and those from which alone a head gets one."""
        sources = [self._variables(self._inputs(number)[1:]) for number in self.heads]
        alone = {names[0] for names in sources if len(names) == 1}
        names = [node["name"] for node in self._nodes if node["op"] == VARIABLE]
        return [name for name in names if name in alone or name.endswith("label")]

    def cut(
        self, inputs: Mapping[str, str], labels: Sequence[str], dtype: str, sparse_label: bool
    ) -> tuple[list[Symbol], Block | None]:
        """The net's outputs, and the loss that takes them and then the labels.

        `inputs` has the new name of each of the net's inputs.
        """
        in_loss = set(self.heads)
        varying: set[int] = set()
        for number, node in enumerate(self._nodes):
            sources = {entry.node for entry in self._inputs(number)}
            if (node["op"] == VARIABLE and node["name"] in labels) or sources & in_loss:
                in_loss.add(number)
            elif node["op"] == VARIABLE or sources & varying:
                varying.add(number)
        in_net = varying - in_loss  # a constant is in neither, and is copied to where it is read
        read = {number: self._border(number, in_net) for number in self.heads}
        trained = [entry for entries in read.values() for entry in entries]
        self._check_no_states(trained)
        outputs: list[_Entry] = []
        for entry in self._outputs:
            if entry.node in self.heads:
                outputs += read[entry.node]
            elif entry.node in in_net:
                unblocked = self._before(entry, ["BlockGrad"])
                outputs.append(unblocked if unblocked in trained else entry)
        outputs = list(dict.fromkeys([*outputs, *trained]))
        if not outputs:
            raise ValueError(
                f"Every output of the graph depends on the labels {list(labels)}, and it has no "
                "loss head that load knows. List the labels in data_names, and give it a loss."
            )
        # A graph cannot return one of its inputs, such as the data that an autoencoder rebuilds.
        returned = [self._add("_copy", x) if self._op(x) == VARIABLE else x for x in outputs]
        loss = self._loss(outputs, labels, dtype, sparse_label) if self.heads else None
        nodes = [node.copy() for node in self._nodes]
        for node in (each for each in nodes if each["op"] == VARIABLE):
            node["name"] = inputs.get(node["name"], node["name"])
        return list(self._symbol(nodes, returned)), loss

    def _loss(
        self,
        outputs: list[_Entry],
        labels: Sequence[str],
        dtype: str,
        sparse_label: bool,
    ) -> Block:
        heads = {
            number: head if head.label in labels else head._replace(label=None, is_direct=False)
            for number, head in self.heads.items()
        }
        (number, first), *others = heads.items()
        is_simple = not others and len(labels) == 1 and outputs == self._inputs(number)[:1]
        if is_simple and (matching := gluon_loss(first, sparse_label)) is not None:
            return matching
        with mx.name.NameManager():  # or the user's next unnamed layer would get another number
            graph = self._loss_graph(heads, outputs, labels, dtype, sparse_label)
        softmaxes = [
            (head, outputs.index(scores))
            for number, head in heads.items()
            if head.operator == SOFTMAX and (scores := self._inputs(number)[0]) in outputs
        ]
        loss = ModuleLoss(graph, list(heads.values()), labels, softmaxes, sparse_label)
        loss.hybridize()
        return loss

    def _loss_graph(
        self,
        heads: dict[int, Head],
        outputs: list[_Entry],
        labels: Sequence[str],
        dtype: str,
        sparse_label: bool,
    ) -> Block:
        # One symbol holds the heads' inputs and all the variables, so that they share their nodes.
        names = [*(f"net_output{i}" for i in range(len(outputs))), *(labels or ["samples"])]
        given: dict[_Entry, int] = {entry: place for place, entry in enumerate(outputs)}
        for number, node in enumerate(self._nodes):
            if node["op"] == VARIABLE and node["name"] in labels:
                given[_Entry(number)] = len(outputs) + labels.index(node["name"])

        def moved(entry: _Entry) -> _Entry:
            shifted = _Entry(entry.node + len(names), entry.output)
            return _Entry(given[entry]) if entry in given else shifted

        nodes: list[NodeJson] = [{"op": VARIABLE, "name": name, "inputs": []} for name in names]
        for number, node in enumerate(self._nodes):
            nodes.append({**node, "inputs": [[*moved(x), 0] for x in self._inputs(number)]})
        wanted = [moved(entry) for number in heads for entry in self._inputs(number)]
        symbols = iter(self._symbol(nodes, [*map(_Entry, range(len(names))), *wanted]))
        variables = {name: next(symbols) for name in names}
        parts = []
        for number, head in heads.items():
            inputs = [next(symbols) for _ in self._inputs(number)]
            label = variables[head.label or names[len(outputs)]]
            parts.append(sample_losses(head, inputs, label, dtype, sparse_label))
        # Gluon warns of an input that goes unread, such as an output that only metrics need.
        read = mx.sym.Group(parts).list_inputs()
        for unread in (variables[name] for name in names if name not in read):
            zero = mx.sym.sum(mx.sym.zeros_like(mx.sym.Cast(unread, dtype=dtype)))
            parts[0] = mx.sym.broadcast_add(parts[0], zero)
        return imported_block(parts, names)

    def _check_no_states(self, trained: list[_Entry]) -> None:
        """An auxiliary state is written in place, so the net could not pass it to the loss."""
        for entry in trained:
            if self._op(entry) == VARIABLE and self._nodes[entry.node]["name"] in self._states:
                raise ValueError(
                    f"The layer of {self._nodes[entry.node]['name']} keeps statistics of something "
                    "that depends on a label. List that label in data_names instead."
                )

    def _head(self, number: int) -> Head:
        node, (value, *label) = self._nodes[number], self._inputs(number)
        head = Head(node["op"], node["name"], node.get("attrs", {}))
        if head.is_on("out_grad"):
            raise ValueError(
                f"The head {head.name} has out_grad=True, so its gradient depends on one that the "
                "script passed to backward. Save the symbol without that option."
            )
        for source in (self._before(entry, _IN_ORDER) for entry in label):
            if self._op(source) == VARIABLE:
                name = self._nodes[source.node]["name"]
                head = head._replace(label=name, is_direct=[source] == label)
        last = self._nodes[self._before(value, _SAME_SHAPE).node]
        flattens = last.get("attrs", {}).get("flatten", "1").lower() in ("true", "1")
        return head._replace(has_rows=last["op"] in ("FullyConnected", "Flatten") and flattens)

    def _forward_of(self, head: Head, value: _Entry) -> _Entry:
        """What the head outputs. No gradient passes through it."""
        if head.operator == LOGISTIC:
            value = self._add("sigmoid", value)
        elif head.operator == SOFTMAX and head.is_on("multi_output"):
            value = self._add("softmax", value, axis="1")
        elif head.operator == SOFTMAX and head.is_on("preserve_shape"):
            value = self._add("softmax", value)
        elif head.operator == SOFTMAX:
            rows = self._add("softmax", self._add("Flatten", value))
            value = self._add("reshape_like", rows, value)
        return self._add("BlockGrad", value)

    def _add(self, operator: str, *inputs: _Entry, **options: str) -> _Entry:
        name, references = f"cut{len(self._nodes)}", [[*entry, 0] for entry in inputs]
        self._nodes.append({"op": operator, "name": name, "attrs": options, "inputs": references})
        return _Entry(len(self._nodes) - 1)

    def _op(self, entry: _Entry) -> str:
        return self._nodes[entry.node]["op"]

    def _inputs(self, number: int) -> list[_Entry]:
        return [_Entry(*each[:2]) for each in self._nodes[number]["inputs"]]

    def _before(self, entry: _Entry, operators: Sequence[str]) -> _Entry:
        """Go back through these operators, by their first inputs."""
        while self._op(entry) in operators:
            entry = self._inputs(entry.node)[0]
        return entry

    def _reached(self, entries: Iterable[_Entry], ends: set[int]) -> Iterator[_Entry]:
        """These entries and all that they are made from, going no further back than `ends`."""
        seen, pending = set(), list(entries)[::-1]
        while pending:
            if (entry := pending.pop()) not in seen:
                seen.add(entry)
                yield entry
                if entry.node not in ends:
                    pending += self._inputs(entry.node)[::-1]

    def _variables(self, entries: Iterable[_Entry]) -> list[str]:
        nodes = (self._nodes[entry.node] for entry in self._reached(entries, set()))
        return [node["name"] for node in nodes if node["op"] == VARIABLE]

    def _border(self, head: int, in_net: set[int]) -> list[_Entry]:
        """The net's entries that a head reads, itself or through operators that need a label."""
        return [x for x in self._reached(self._inputs(head), in_net) if x.node in in_net]

    def _symbol(self, nodes: list[NodeJson], outputs: Sequence[_Entry]) -> Symbol:
        return symbol_from_nodes(nodes, outputs, dict(self._described).get("attrs"))
