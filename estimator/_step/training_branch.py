"""Keeps a script running whose loss suits only the inference outputs of a net that branches.

In plain MXNet such a net keeps the graph of its first call. If that call was in inference, the
script has always trained that graph.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from .._checks import warn
from .._mxnet import Block, Model, generators
from .._mxnet.blocks import blocks_in, traced_graph
from .._mxnet.branches import (
    SIGNS_OF_A_MISMATCH,
    TRAINING,
    discard_graph,
    first_graphs_kept,
    for_mode,
)
from .._mxnet.parameters import arrays_of, is_statistic, own_parameters
from .._mxnet.unmodified import Unsupported
from .batch_norm import fence_statistics

T = TypeVar("T")
TRAINS_FIRST_GRAPH = Unsupported(
    "The net is trained on its branch for inference.", "Give it a loss for its training outputs."
)


class TrainingBranch:
    """Decides, at a run's first batch, which graph is trained.

    Attributes:
        is_usual: Whether it has been decided that the branch for training is.
    """

    def __init__(self) -> None:
        self.is_usual = False
        self._keeps_graphs_of: Block = None

    def keeps_first_graphs(self, net: Block) -> bool:
        return self._keeps_graphs_of is net

    def train(self, model: Model, run_pass: Callable[[], T], forget: Callable[[], None]) -> T:
        """Call `run_pass` with the right branch. `forget` drops what a failed call has taught."""
        if self.keeps_first_graphs(model.net):
            with first_graphs_kept():
                return run_pass()
        blocks = blocks_in(model.net, model.loss)
        if all(for_mode(block, TRAINING) is block for block in blocks):
            result = run_pass()
        else:
            undo = _undoer(model)
            try:
                result = run_pass()
            except SIGNS_OF_A_MISMATCH as error:
                undo()
                forget()
                return self._fall_back(model, run_pass, error)
        self.is_usual = True
        return result

    def _fall_back(self, model: Model, run_pass: Callable[[], T], error: Exception) -> T:
        try:
            with first_graphs_kept():
                result = run_pass()
        except Exception:
            raise error from error.__cause__
        self._keeps_graphs_of = model.net
        warn(
            "Training uses the net's branch for inference, which its first call traced, since its "
            f"branch for training has failed: {error!r}\nThe net asks autograd whether it is "
            "training. Give it a loss that suits its outputs for training, or remove that branch. "
            "Until then, a resume is not exact if the net has Dropout."
        )
        return result


def _undoer(model: Model) -> Callable[[], None]:
    """What undoes a failed pass: its running statistics, its draws, and its trace of the loss."""
    fixed = [p for p in own_parameters(model.net, model.loss).values() if p.grad_req == "null"]
    kept = [(x, x.copy()) for p in fixed if is_statistic(p) for x in arrays_of(p)]
    fence_statistics(fixed)
    untraced = [block for block in blocks_in(model.loss) if traced_graph(block) is None]
    draws = generators.host_state()

    def undo() -> None:
        fence_statistics(fixed)
        for array, before in kept:
            before.copyto(array)
        for block in untraced:
            discard_graph(block)
        generators.set_host_state(draws)

    return undo
