"""Module's loss heads, each as an ordinary loss whose gradient is the one that the head makes.

A head computes no loss: its backward pass makes up a gradient, which Module then divides by the
batch size. So each head becomes a value for every sample, whose sum has that gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._mxnet import Block, Symbol, mx

_sym = mx.sym
SOFTMAX, SVM = "SoftmaxOutput", "SVMOutput"
LINEAR, LOGISTIC, MAE = (f"{kind}RegressionOutput" for kind in ("Linear", "Logistic", "MAE"))
MADE = ("MakeLoss", "make_loss")
HEADS = (SOFTMAX, SVM, LINEAR, LOGISTIC, MAE, *MADE)


class Head(NamedTuple):
    """One head, and what is known of its inputs without their shapes.

    Attributes:
        operator: One of `HEADS`.
        name: Its name in the graph.
        options: The operator's options, as text.
        label: The batch's label that it reads, if that is at most reshaped on the way.
        is_direct: Whether it reads that label as it is.
        has_rows: Whether its input is known to have two axes.
    """

    operator: str
    name: str
    options: dict[str, str]
    label: str | None = None
    is_direct: bool = False
    has_rows: bool = False

    def number(self, option: str, default: float) -> float:
        return float(self.options.get(option, default))

    def is_on(self, option: str) -> bool:
        return self.options.get(option, "").lower() in ("true", "1")

    @property
    def scale(self) -> float:
        return self.number("grad_scale", 1)

    @property
    def normalization(self) -> str:
        return self.options.get("normalization", "null")


def _with_gradient_of(F: Any, value: Any, other: Any) -> Any:
    """`value`, but differentiated as `other` is."""
    return F.BlockGrad(value) + (other - F.BlockGrad(other))


def _cross_entropy(
    F: Any, scores: Any, target: Callable[[Any], Any], scaled: Any
) -> tuple[Any, Any]:
    """The cross-entropy over the second axis, and a sum with the very gradient of the head.

    On the CPU, the gradient of `log_softmax` is off by up to 3e-6, and mostly to one side.

    Args:
        F: `mx.sym` or `mx.nd`.
        scores: The logits.
        target: Sums an array like `scores` over its classes, weighted as the labels say.
        scaled: `scores` times the factor that the head multiplies its gradient by.
    """
    scores = F.BlockGrad(scores)
    # Given a temperature, MXNet computes a softmax itself, as the head does, and not by oneDNN.
    chances = F.BlockGrad(F.softmax(scores, axis=1, temperature=1.0))
    linear = F.sum(chances * scaled, axis=1) - target(scaled)
    return -target(F.log_softmax(scores, axis=1)), linear


class SoftmaxOutputLoss(mx.gluon.loss.SoftmaxCrossEntropyLoss):
    """`SoftmaxCrossEntropyLoss` for rows of scores, which rounds as `SoftmaxOutput` does."""

    _takes_either_labels = True  # so a `train_transform` may make them soft

    def __init__(self, scale: float, sparse_label: bool) -> None:
        weight = None if scale == 1 else scale
        super().__init__(sparse_label=sparse_label, weight=weight, prefix="softmaxoutputloss_")

    def _build_cache(self, *arrays: Any) -> None:
        """Gluon calls this with the first batch. The head told the kind of label by its shape."""
        pred, label = arrays[:2]
        if self._sparse_label and label.size > len(pred) and label.shape == pred.shape:
            raise ValueError(
                f"The labels have the output's shape, {label.shape}, so they are not class "
                "indices. Pass sparse_label=False to load."
            )
        if not self._sparse_label and label.size == len(pred) < pred.size:
            raise ValueError(
                f"The labels have the shape {label.shape}, so they are not probabilities of "
                f"{pred.shape[1]} classes. Leave out load's sparse_label=False."
            )
        super()._build_cache(*arrays)

    def hybrid_forward(self, F: Any, pred: Any, label: Any, sample_weight: Any = None) -> Any:
        def target(array: Any) -> Any:
            if self._sparse_label:
                return F.pick(array, label.reshape((-1,)), axis=1)
            return F.sum(array * label, axis=1)

        def scaled(array: Any) -> Any:
            return array if self._weight is None else array * self._weight

        value, linear = _cross_entropy(F, pred, target, scaled(pred))
        loss = _with_gradient_of(F, scaled(value), linear)
        return (
            loss if sample_weight is None else F.broadcast_mul(loss, sample_weight.reshape((-1,)))
        )


def gluon_loss(head: Head, sparse_label: bool) -> Block | None:
    """One of Gluon's kinds of loss for a net's only head, if one has the same gradient.

    The logistic head has none: at an output of exactly 0, the gradient of Gluon's is off by a half.
    """
    if not head.is_direct:
        return None
    if head.operator == LINEAR:
        return mx.gluon.loss.L2Loss(head.scale)
    if head.operator == MAE:
        return mx.gluon.loss.L1Loss(None if head.scale == 1 else head.scale)
    has_options = head.is_on("use_ignore") or head.number("smooth_alpha", 0)
    is_plain = not sparse_label or (head.normalization == "null" and not has_options)
    if head.operator != SOFTMAX or not (head.has_rows and is_plain):
        return None
    loss = SoftmaxOutputLoss(head.scale, sparse_label)
    loss.hybridize()
    return loss


def _count(array: Symbol) -> Symbol:
    return _sym.sum(_sym.ones_like(array))


def _column(array: Symbol) -> Symbol:
    """One element for each row."""
    return _sym.slice_axis(array.reshape((0, -1)), axis=1, begin=0, end=1).reshape((-1,))


def _over(terms: Symbol, divisor: Symbol) -> Symbol:
    return _sym.broadcast_div(terms, _sym.BlockGrad(divisor))


def _by_class(head: Head, scores: Symbol) -> Symbol:
    """The scores with their classes on the second axis."""
    if head.is_on("multi_output"):
        return scores.reshape((0, 0, -1))
    if head.is_on("preserve_shape"):
        return scores.reshape((-1, 0), reverse=True)
    return scores.reshape((0, -1))


def _softmax(head: Head, scores: Symbol, label: Symbol) -> Symbol:
    has_positions = head.is_on("multi_output")
    scores, label = _by_class(head, scores), label.reshape((0, -1) if has_positions else (-1,))
    alpha = 0 if has_positions else head.number("smooth_alpha", 0)

    def target(array: Symbol) -> Symbol:
        picked = _sym.pick(array, label, axis=1)
        if not alpha:
            return picked
        other_classes = _sym.BlockGrad(_sym.sum(_sym.ones_like(array), axis=1) - 1)
        return (1 - alpha) * picked + alpha * (_sym.sum(array, axis=1) - picked) / other_classes

    is_valid = _sym.BlockGrad(1 - (label == head.number("ignore_label", -1)))
    rows = _count(_column(label))
    if head.normalization == "valid":  # which counts so even without use_ignore
        factor = head.scale / _sym.maximum(_sym.sum(is_valid), 1)
    else:
        factor = head.scale / (_count(label) / rows)  # a mean over the positions, if there are any
        factor = factor / rows if head.normalization == "batch" else factor
    factor = _sym.BlockGrad(factor)
    value, linear = _cross_entropy(_sym, scores, target, _sym.broadcast_mul(scores, factor))
    terms = _with_gradient_of(_sym, _sym.broadcast_mul(value, factor), linear)
    return terms * is_valid if head.is_on("use_ignore") else terms


def _softmax_of_probabilities(head: Head, scores: Symbol, label: Symbol) -> Symbol:
    """The head neither ignores nor normalizes these."""
    scores, label = _by_class(head, scores), _by_class(head, label)
    value, linear = _cross_entropy(
        _sym, scores, lambda array: _sym.sum(array * label, axis=1), scores * head.scale
    )
    return _with_gradient_of(_sym, value * head.scale, linear)


def _svm(head: Head, scores: Symbol, label: Symbol) -> Symbol:
    def penalty(score: Symbol) -> Symbol:
        shortfall = _sym.relu(head.number("margin", 1) - score)
        return shortfall if head.is_on("use_linear") else _sym.square(shortfall)

    scores, label = scores.reshape((0, -1)), label.reshape((-1,))
    as_wrong = penalty(-scores)
    terms = _sym.sum(as_wrong, axis=1) - _sym.pick(as_wrong, label, axis=1)
    terms = terms + penalty(_sym.pick(scores, label, axis=1))
    return terms * head.number("regularization_coefficient", 1)


def _regression(error: Callable[[Symbol, Symbol], Symbol]) -> Callable[..., Symbol]:
    def terms(head: Head, output: Symbol, label: Symbol) -> Symbol:
        label = label.reshape((0, -1))
        return _sym.mean(error(_sym.reshape_like(output, label), label), axis=1)

    return terms


def _logistic(output: Symbol, label: Symbol) -> Symbol:
    value = _sym.Activation(output, act_type="softrelu") - output * label
    return _with_gradient_of(_sym, value, output * _sym.BlockGrad(_sym.sigmoid(output) - label))


def _made(head: Head, value: Symbol) -> Symbol:
    if head.normalization == "valid":
        return _over(value, _sym.maximum(_sym.sum(value > head.number("valid_thresh", 0)), 1))
    return _over(value, _count(_column(value))) if head.normalization == "batch" else value


_TERMS: dict[str, Callable[..., Symbol]] = {
    SOFTMAX: _softmax,
    SVM: _svm,
    LINEAR: _regression(lambda output, label: _sym.square(output - label) / 2),
    MAE: _regression(lambda output, label: _sym.abs(output - label)),
    LOGISTIC: _regression(_logistic),
    "MakeLoss": _made,
    "make_loss": _made,
}


def sample_losses(
    head: Head, inputs: Sequence[Symbol], label: Symbol, dtype: str, sparse_label: bool
) -> Symbol:
    """A head's loss for each sample.

    Args:
        head: The head.
        inputs: What it was given: the net's output, and a label if it takes one.
        label: A label of the batch, whose first axis tells how many samples there are.
        dtype: The type to compute in.
        sparse_label: Whether a softmax's labels are class indices.
    """
    value, *targets = (_sym.Cast(each, dtype=dtype) for each in inputs)
    is_soft = head.operator == SOFTMAX and not sparse_label
    terms_of = _softmax_of_probabilities if is_soft else _TERMS[head.operator]
    terms = terms_of(head, value, *map(_sym.BlockGrad, targets))
    if head.scale != 1 and head.operator != SOFTMAX:
        terms = terms * head.scale
    if head.label is not None and head.operator in (SOFTMAX, SVM) and not is_soft:
        terms = _sym.reshape_like(terms, _sym.BlockGrad(_sym.Cast(label, dtype=dtype)))
    elif not head.is_direct or head.is_on("preserve_shape"):
        # The terms cannot be traced to their samples, so each sample gets an equal share.
        ones = _sym.ones_like(_sym.Cast(_column(label), dtype=dtype))
        return _sym.broadcast_mul(_sym.BlockGrad(_over(ones, _count(ones))), _sym.sum(terms))
    return _sym.sum(terms.reshape((0, -1)), axis=1)


class ModuleLoss(mx.gluon.loss.Loss):
    """The loss of heads that none of Gluon's losses matches. It has a part for each head.

    `softmaxes` has each `SoftmaxOutput` whose scores are an output of the net, with their position.
    """

    def __init__(
        self,
        graph: Block,
        heads: Sequence[Head],
        labels: Sequence[str],
        softmaxes: Sequence[tuple[Head, int]],
        sparse_label: bool,
    ) -> None:
        super().__init__(None, 0, prefix="moduleloss_")
        self.graph = graph
        self._heads, self._labels = list(heads), list(labels)
        self._softmaxes, self._takes_indices = list(softmaxes), sparse_label

    def _explain_label_shapes(self, output: Any, *labels: Any) -> None:
        """The estimator calls this if the loss has failed. It raises if the labels' form is why."""
        outputs = output if isinstance(output, (list, tuple)) else [output]
        by_name = dict(zip(self._labels, labels))
        for head, position in self._softmaxes:
            if head.label not in by_name or position >= len(outputs):
                continue
            label, scores = by_name[head.label], outputs[position]
            if self._takes_indices and label.size == scores.size:
                raise ValueError(
                    f"The labels of {head.name} have the shape {label.shape}, with a value for "
                    "each score, but it takes class indices. If all labels are probabilities, pass "
                    "sparse_label=False to load; the head then ignores none of them. For a "
                    "train_transform that softens them, train with SoftmaxCrossEntropyLoss, and "
                    "leave samples out with sample_weight=."
                )
            if not self._takes_indices and label.size < scores.size:
                raise ValueError(
                    f"The labels of {head.name} have the shape {label.shape}, so they are not "
                    f"probabilities for scores of shape {scores.shape}. Leave out load's "
                    "sparse_label=False, or if only validation has class indices, pass a val_loss."
                )

    def hybrid_forward(self, F: Any, output: Any, *labels: Any) -> Any:
        if len(labels) != max(len(self._labels), 1):
            wanted = f"the labels {self._labels}, and no sample weight"
            if not self._labels:
                wanted = "the input in place of a label, to count the samples"
            raise ValueError(
                f"The loss of this Module takes {wanted}, but got {len(labels)} array(s) beside "
                "the net's output. Choose the fields with BatchProcessor(labels=)."
            )
        outputs = output if isinstance(output, (list, tuple)) else [output]
        return self.graph(*outputs, *labels)

    def __repr__(self) -> str:
        heads = ", ".join(f"{head.name}: {head.operator}" for head in self._heads)
        return f"{type(self).__name__}({heads})"
