"""Runs the net, the loss and the backward pass as one graph that is bound to its memory.

A graph is bound when a shape of batch comes for the second time. That batch is run both ways, and
the graph is kept only if it gives the plain path's bits.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..._mxnet import Array, Block, amp_is_on, mx
from ..._mxnet.unmodified import NoShortcut
from ..fields import as_arguments
from ._driver import Watch, forms_of
from .bound import MOST_BYTES, Bound, bytes_needed, check_environment
from .kept import kept_by
from .tracing import Trace, trace

Outputs = tuple[list[Any], ...]  # the predictions and, if there is a loss, its values; by device

UNEVEN_MEAN = (
    "The loss is a mean, and the contexts' shards are uneven.",
    "Make the batch size a multiple of the number of contexts.",
)

_MOST_GRAPHS = 64  # sequence lengths can make the shapes endless
_MOST_SHAPES_NOTED = 1024
_LONG_LIFE = 64  # steps, in which a plan has repaid its making
_MOST_DOUBLINGS = 10


class Plan:
    """The graphs of one net and loss, for as long as `watch` sees no change in them."""

    def __init__(self, net: Block, loss: Block, inputs: int, labels: int, training: bool) -> None:
        self.net, self.loss, self.training, self.watch = net, loss, training, Watch()
        self.graphs: dict[bytes, Bound] = {}
        self.seen: dict[bytes, bool] = {}  # whether a graph is yet to be tried
        self.steps = self.size = 0
        self.trace: Trace | None = None
        self.refusal: tuple[str, str] | None = None  # the latest
        try:
            check_environment()
            self.trace = trace(net, loss, inputs, labels, training, self.watch)
        except NoShortcut as refusal:
            self.refusal = refusal.args


class Plans:
    """One each for training, evaluation and prediction."""

    def __init__(self) -> None:
        self._plans: dict[tuple[Any, ...], Plan] = {}
        self._short_lives: dict[tuple[Any, ...], int] = {}
        self._pauses: dict[tuple[Any, ...], int] = {}

    def run(
        self,
        net: Block,
        loss: Block,
        data: list[Any],
        label: list[Any],
        training: bool,
        plain: Callable[..., Outputs],
    ) -> Outputs:
        shards = [(*as_arguments(x), *as_arguments(y)) for x, y in zip(data, label)]
        keys: list[Any] = [forms_of(fields, training) for fields in shards]
        if not keys or None in keys or amp_is_on() or mx.is_np_shape():
            return plain()
        inputs = len(as_arguments(data[0]))
        plan = self._plan((inputs, len(shards[0]) - inputs, training, loss is None), net, loss)
        if plan is None or plan.trace is None:
            return plain()
        graphs: list[Any] = [plan.graphs.get(key) for key in keys]
        if None in graphs:
            return self._bind(plan, plan.trace, dict(zip(keys, shards)), plain, data)
        if len(graphs) == 1:
            return tuple([[output] for output in graphs[0].graph.run(shards[0])])
        if loss is not None and _is_weighed(data, graphs):
            return plain()
        return tuple(map(list, zip(*[x.graph.run(fields) for x, fields in zip(graphs, shards)])))

    def refusal(self, net: Block, loss: Block) -> NoShortcut | None:
        """Why training has bound no graph so far, if it has tried to."""
        for plan in self._plans.values():
            is_current = plan.net is net and plan.loss is loss and plan.watch.sees_no_change()
            if is_current and plan.training and plan.refusal and not plan.graphs:
                return NoShortcut(*plan.refusal)
        return None

    def _plan(self, kind: tuple[Any, ...], net: Block, loss: Block) -> Plan | None:
        plan = self._plans.get(kind)
        if plan is not None:
            if plan.net is net and plan.loss is loss and plan.watch.sees_no_change():
                plan.steps += 1
                return plan
            # A handler may change the net at every step. Then plan again ever more rarely.
            del self._plans[kind]
            count = self._short_lives.get(kind, 0) + 1 if plan.steps < _LONG_LIFE else 0
            self._short_lives[kind] = min(count, _MOST_DOUBLINGS)
            self._pauses[kind] = 2**count // 4
        if self._pauses.get(kind):
            self._pauses[kind] -= 1
            return None
        plan = self._plans[kind] = Plan(net, loss, *kind[:3])
        return plan

    def _bind(
        self,
        plan: Plan,
        traced: Trace,
        shards: dict[bytes, tuple[Array, ...]],
        plain: Callable[..., Outputs],
        data: list[Any],
    ) -> Outputs:
        new = [key for key in shards if key not in plan.graphs]
        is_due = all(plan.seen.get(key) for key in new) and len(shards) == len(data)
        if len(plan.seen) < _MOST_SHAPES_NOTED:
            plan.seen.update({key: True for key in new if key not in plan.seen})
        if not is_due or len(plan.graphs) >= _MOST_GRAPHS:
            return plain()
        plan.seen.update(dict.fromkeys(new, False))
        size, held = 0, sum(each.size for each in self._plans.values())
        try:
            for key in new:
                shapes = [field.shape for field in shards[key]]
                size += bytes_needed(traced, shapes, plan.training, MOST_BYTES - held - size)
            bound = {key: Bound(traced, shards[key], plan.training) for key in new}
            graphs = [bound.get(key) or plan.graphs[key] for key in shards]
            if plan.loss is not None and _is_weighed(data, graphs):
                raise NoShortcut(*UNEVEN_MEAN)
        except NoShortcut as refusal:
            plan.refusal, bound = refusal.args, {}
        rehearsed = [graph.rehearse(shards[key], not traced.draws) for key, graph in bound.items()]
        is_trial = bool(bound) and traced.draws
        outputs = plain(train_mode=False) if is_trial else plain()
        by_shard = dict(zip(shards, zip(*outputs)))
        if rehearsed != [graph.outcome(by_shard[key]) for key, graph in bound.items()]:
            plan.refusal = "The graph did not give the plain path's bits when it was tried.", ""
        elif bound:
            plan.graphs.update(bound)
            plan.size += size
        return plain() if is_trial else outputs


def as_one_graph(
    owner: Any,
    net: Block,
    loss: Block,
    data: list[Any],
    label: list[Any],
    plain: Callable[..., Outputs],
    training: bool = False,
) -> Outputs:
    """What `plain` gives, with the same gradients and statistics. `owner` keeps the graphs.

    For training, `plain(train_mode=False)` must take the step with Dropout turned off.
    """
    if not getattr(owner, "fast_paths", False):
        return plain()
    return kept_by(owner, Plans).run(net, loss, data, label, training, plain)


def _is_weighed(data: list[Any], graphs: list[Bound]) -> bool:
    """Whether `weighted_by_size` would scale these losses."""
    return len(set(getattr(data, "sizes", ()))) > 1 and len({x.loss_shape for x in graphs}) == 1
