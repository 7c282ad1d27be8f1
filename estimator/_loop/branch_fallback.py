"""Keeps a script running whose validation suits only the training outputs of a net that branches.

In plain MXNet such a net keeps the graph of its first call, and the script may count on that.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from .._checks import warn
from .._mxnet.blocks import blocks_in
from .._mxnet.branches import INFERENCE, SIGNS_OF_A_MISMATCH, branches, first_graphs_kept, for_mode
from .._step.fields import own_val_processor

if TYPE_CHECKING:
    from ..estimator import Estimator

T = TypeVar("T")
REMEDY = (
    "If that has other outputs, pass val_metrics for them, and a val_loss for them or a function "
    "that returns None. If it has other inputs or labels, pass val_batch_processor."
)


class BranchFallback:
    """Serves one pass over data. Its first batch decides the branch for all of them.

    Each pass decides anew, so a resumed run does as an unbroken one, and a remedy takes effect.
    """

    def __init__(self, estimator: Estimator) -> None:
        self._estimator, self._is_first, self._keeps_graphs = estimator, True, False

    def call(self, run_net: Callable[..., T], *args: Any) -> T:
        """Run the net with the branch that has been decided."""
        if not self._keeps_graphs:
            return run_net(*args)
        with first_graphs_kept():
            return run_net(*args)

    def batch(self, use: Callable[..., T], *args: Any, undo: Callable[[], None] | None = None) -> T:
        """`use` runs the net through `call`, and reads its outputs. `undo` clears a failed use."""
        is_first, self._is_first = self._is_first, False
        try:
            return use(*args)
        except SIGNS_OF_A_MISMATCH as error:
            if not (is_first and self._has_another_graph()):
                raise
            if undo is not None:
                undo()
            self._keeps_graphs = True
            try:
                result = use(*args)
            except Exception:
                raise error from error.__cause__
            self._warn_once(error.__cause__ or error)
            return result

    def _has_another_graph(self) -> bool:
        estimator = self._estimator
        blocks = filter(branches, blocks_in(estimator.val_net, estimator.val_loss))
        # Whoever gives a processor for validation means the branch for inference.
        return own_val_processor(estimator) is None and any(
            for_mode(block, INFERENCE) is not block for block in blocks
        )

    def _warn_once(self, error: BaseException) -> None:
        if "_has_warned_of_branch" not in vars(self._estimator):
            vars(self._estimator)["_has_warned_of_branch"] = True
            warn(
                "Validation and prediction use the net's outputs for training wherever its branch "
                f"for inference fails, as it has here: {error!r}\nThe net asks autograd whether "
                f"it is training, and should be validated with its branch for inference. {REMEDY} "
                "Give predict the inputs alone."
            )
