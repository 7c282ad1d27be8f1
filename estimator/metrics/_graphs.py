"""Each kernel of `_kernels.pxi` again, as a graph of MXNet operators that runs on any device.

A graph takes `label`, `pred` and `state`, and gives the next state: a fault, its bad value and a
notice, then the kernel's sums. All are float64, so counts are exact up to 2^53.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._compat import mx
from .._metrics import HISTOGRAM_RANGE, UPDATES_KEPT_APART, Fault, Kernel, Rule
from ._moments import merged_moments, merged_spread
from ._plan import Plan

HEADER = 3
Symbol = Any
sym = mx.sym


def size(plan: Plan) -> int:
    """How many sums the plan's kernel keeps."""
    if plan.kernel == Kernel.BINARY_COUNTS:
        return 4 * UPDATES_KEPT_APART if plan.per_update else 4
    return {
        Kernel.CLASS_COUNTS: 3 * plan.limit,
        Kernel.CONFUSION: plan.limit**2,
        Kernel.ERRORS: 5,
        Kernel.CORRELATION: 8,
        Kernel.RESIDUALS: 4 * plan.classes,
        Kernel.HISTOGRAM: 2 * plan.limit,
    }.get(plan.kernel, 2)


def _wide(x: Symbol) -> Symbol:
    return sym.cast(x, dtype="float64")


def _total(x: Symbol) -> Symbol:
    return sym.sum(x, axis=0, keepdims=True)


def _constant(value: float, length: int = 1) -> Symbol:
    return sym.ones((length,), dtype="float64") * value


def _join(*parts: Symbol) -> Symbol:
    return sym.concat(*parts, dim=0)


def _part(x: Symbol, begin: int, end: int | None) -> Symbol:
    return sym.slice_axis(x, axis=0, begin=begin, end=end)


def _masked(keep: Symbol, x: Symbol) -> Symbol:
    """Zero where `keep` is 0. Multiplying would let NaN through."""
    return sym.where(keep, x, sym.zeros_like(x))


def _counts(indices: Symbol, length: int, weights: Symbol | None = None) -> Symbol:
    # The gradient of gather_nd is MXNet's one scatter that adds, and does not overwrite.
    weights = sym.ones_like(indices) if weights is None else weights
    return sym._internal._backward_gather_nd(weights, indices.reshape((1, -1)), shape=(length,))


class _Batch:
    """The inputs of one graph. Vectors have a value for each row of predictions."""

    def __init__(self, plan: Plan, score_type: str) -> None:
        self.plan, self.score_type = plan, score_type
        self.state = sym.var("state")
        self.sums = _part(self.state, HEADER, None)
        self.label = _wide(sym.var("label")).reshape((-1,))
        self.pred = _wide(sym.var("pred")).reshape((-1,))
        self.scores = self.cube(sym.cast(sym.var("pred"), dtype=score_type))
        self.rows = _constant(plan.rows)
        self.faults: list[tuple[Fault, Symbol, Symbol]] = []
        self.notice = _constant(0)

    def cube(self, x: Symbol) -> Symbol:
        return x.reshape((self.plan.outer, self.plan.classes, self.plan.inner))

    def column(self, vector: Symbol) -> Symbol:
        return vector.reshape((self.plan.outer, 1, self.plan.inner))

    def positions(self, dtype: str) -> Symbol:
        return sym.arange(self.plan.classes, dtype=dtype).reshape((1, -1, 1))

    def pick(self, index: Symbol) -> Symbol:
        return sym.pick(self.scores, self.column(index), axis=1, keepdims=True)

    def argmax(self, scores: Symbol, dtype: str) -> Symbol:
        # MXNet's argmax does not promise the first of equals, or of NaNs, on every device.
        nan = scores != scores
        top = sym.broadcast_equal(scores, sym.max(scores, axis=1, keepdims=True))
        top = nan + sym.broadcast_mul(top, 1 - sym.max(nan, axis=1, keepdims=True))
        from_end = sym.broadcast_mul(top, self.plan.classes - self.positions(dtype))
        return self.plan.classes - _wide(sym.max(from_end, axis=1)).reshape((-1,))

    def predicted_class(self) -> Symbol:
        if self.plan.pred_rule == Rule.ARGMAX:
            return self.argmax(self.scores, self.score_type)
        if self.plan.pred_rule == Rule.THRESHOLD:
            return self.pred > self.plan.number
        return self.indices(self.pred, self.plan.limit, Fault.BAD_PREDICTION)

    def require(self, valid: Symbol, values: Symbol, fault: Fault) -> None:
        first = sym.argmax(1 - valid, axis=0, keepdims=True)
        failed = 1 - sym.min(valid, axis=0, keepdims=True)
        self.faults.append((fault, failed, sym.take(values, first)))

    def indices(self, values: Symbol, limit: int, fault: Fault = Fault.BAD_LABEL) -> Symbol:
        whole = sym.trunc(values)
        valid = (values > -1) * (values < limit)
        if not self.plan.truncate:
            valid = valid * (values == whole)
        self.require(valid, values, fault)
        return _masked(valid, whole)

    def plus(self, *sums: Symbol) -> Symbol:
        return self.sums + _join(*sums)


def _top_k(b: _Batch) -> Symbol:
    if b.plan.label_rule == Rule.ARGMAX:
        label = b.argmax(b.cube(b.label), "float64")
    else:
        label = sym.trunc(b.label)
    valid = (label >= 0) * (label < b.plan.classes)
    label = _masked(valid, label)
    score = b.pick(label)
    nan = score != score
    beats = sym.broadcast_mul(1 - sym.broadcast_lesser_equal(b.scores, score), 1 - nan)
    ties = sym.broadcast_equal(b.scores, score) + sym.broadcast_mul(b.scores != b.scores, nan)
    target = b.column(sym.cast(label, dtype=b.score_type))
    earlier = sym.broadcast_lesser(b.positions(b.score_type), target)
    ahead = _wide(sym.sum(beats + ties * earlier, axis=1)).reshape((-1,))
    return b.plus(_total((ahead < b.plan.number) * valid), b.rows)


def _match(b: _Batch) -> Symbol:
    label = b.indices(b.label, b.plan.limit) if b.plan.limit else b.label
    if b.plan.pred_rule == Rule.THRESHOLD:
        return b.plus(_total(b.predicted_class() == (label > 0.5)), b.rows)
    b.notice = _total(sym.abs(b.pred - sym.trunc(b.pred)) > 0)
    return b.plus(_total(sym.trunc(b.pred) == sym.trunc(label)), b.rows)


def _sum(b: _Batch) -> Symbol:
    return b.plus(_total(b.pred), b.rows)


def _binary_counts(b: _Batch) -> Symbol:
    label = sym.trunc(b.label)
    b.require(label == label, label, Fault.BAD_LABEL)
    low, high = sym.min(label, axis=0, keepdims=True), sym.max(label, axis=0, keepdims=True)
    others = _total(sym.broadcast_not_equal(label, low) * sym.broadcast_not_equal(label, high))
    b.require(others == 0, sym.where(high > 1, high, low), Fault.BAD_LABEL)
    counts = _counts(2 * (label == 1) + (b.predicted_class() == 1), 4)
    if not b.plan.per_update:
        return b.plus(counts)
    b.sums = _join(_part(b.sums, 4, None), _constant(0, 4))  # even a bad batch takes its row
    return _join(_part(b.sums, 0, -4), counts)


def _class_counts(b: _Batch) -> Symbol:
    label, pred = b.indices(b.label, b.plan.limit), b.predicted_class()
    ones = sym.ones_like(label)
    cells = _join(3 * label, 3 * pred + 1, 3 * label + 2)
    return b.plus(_counts(cells, size(b.plan), _join(label == pred, ones, ones)))


def _confusion(b: _Batch) -> Symbol:
    label, pred = b.indices(b.label, b.plan.limit), b.predicted_class()
    cells = sym.where(label >= pred, label * label + pred, pred * pred + pred + 1 + label)
    return b.plus(_counts(cells, size(b.plan)))


def _log_loss(b: _Batch) -> Symbol:
    plan, counted = b.plan, sym.ones_like(b.label)
    if plan.has_ignore:
        counted = b.label != plan.ignore if plan.ignore == plan.ignore else b.label == b.label
    score = _wide(b.pick(b.indices(_masked(counted, b.label), plan.classes))).reshape((-1,))
    if plan.logits:
        top = sym.max(b.scores, axis=1, keepdims=True)
        spread = sym.sum(_wide(sym.exp(sym.broadcast_sub(b.scores, top))), axis=1)
        losses = sym.log(spread).reshape((-1,)) + (_wide(top).reshape((-1,)) - score)
    else:
        b.notice = _total(counted * (_wide(sym.min(b.scores, axis=1)).reshape((-1,)) < 0))
        score = score + plan.number
        if plan.least > 0:
            score = sym.where(score < plan.least, sym.ones_like(score) * plan.least, score)
        losses = -sym.log(score)
    return b.plus(_total(_masked(counted, losses)), _total(counted))


def _errors(b: _Batch) -> Symbol:
    total = _total((sym.abs if b.plan.number == 1 else sym.square)(b.label - b.pred))
    return b.plus(total, b.rows, total / b.rows, sym.sqrt(total / b.rows), _constant(1))


def _centred(x: Symbol, rows: int) -> tuple[Symbol, Symbol]:
    mean = _total(x) / rows
    return mean, sym.broadcast_sub(x, mean)


def _correlation(b: _Batch) -> Symbol:
    (mean_x, x), (mean_y, y) = _centred(b.label, b.plan.rows), _centred(b.pred, b.plan.rows)
    xx, yy, xy = _total(x * x), _total(y * y), _total(x * y)
    total, pairs, *moments = sym.split(b.sums, num_outputs=8, axis=0)
    moments = merged_moments(moments, [b.rows, mean_x, mean_y, xx, yy, xy])
    return _join(total + xy / (sym.sqrt(xx) * sym.sqrt(yy)), pairs + 1, *moments)


def _residuals(b: _Batch) -> Symbol:
    table = (b.plan.rows, b.plan.classes)
    label, pred = b.label.reshape(table), b.pred.reshape(table)
    mean, centred = _centred(label, b.plan.rows)
    batch = [sym.ones_like(mean) * b.plan.rows, mean, _total(centred * centred)]
    *before, error = sym.split(b.sums.reshape((-1, 4)).transpose(), num_outputs=4, axis=0)
    after = _join(*merged_spread(before, batch), error + _total(sym.square(label - pred)))
    return after.transpose().reshape((-1,))


def _histogram(b: _Batch) -> Symbol:
    label, score, bins = b.indices(b.label, 2), b.pred, b.plan.limit
    if b.plan.classes == 2:
        first, score = (x.reshape((-1,)) for x in sym.split(b.cube(b.pred), num_outputs=2, axis=1))
        score = score - first if b.plan.logits else score
    valid = score == score if b.plan.logits else (score >= 0) * (score <= 1)
    b.require(valid, score, Fault.BAD_PREDICTION)
    logit = _masked(valid, score if b.plan.logits else sym.log(score / (1 - score)))
    position = sym.floor((logit + HISTOGRAM_RANGE) * (bins / (2 * HISTOGRAM_RANGE)))
    return b.plus(_counts(2 * sym.clip(position, 0, bins - 1) + label, 2 * bins))


def _cosine(b: _Batch) -> Symbol:
    x, y = b.cube(b.label), b.cube(b.pred)
    norm_x, norm_y = (sym.maximum(sym.sqrt(sym.sum(v * v, axis=1)), b.plan.least) for v in (x, y))
    return b.plus(_total((sym.sum(x * y, axis=1) / (norm_x * norm_y)).reshape((-1,))), b.rows)


def _distance(b: _Batch) -> Symbol:
    powers = sym.sum(b.cube(sym.abs(b.label - b.pred)) ** b.plan.number, axis=1)
    return b.plus(_total((powers ** (1 / b.plan.number)).reshape((-1,))), b.rows)


_GRAPHS: dict[Kernel, Callable[[_Batch], Symbol]] = {
    Kernel.TOP_K: _top_k,
    Kernel.MATCH: _match,
    Kernel.SUM: _sum,
    Kernel.BINARY_COUNTS: _binary_counts,
    Kernel.CLASS_COUNTS: _class_counts,
    Kernel.CONFUSION: _confusion,
    Kernel.LOG_LOSS: _log_loss,
    Kernel.ERRORS: _errors,
    Kernel.CORRELATION: _correlation,
    Kernel.RESIDUALS: _residuals,
    Kernel.HISTOGRAM: _histogram,
    Kernel.COSINE: _cosine,
    Kernel.DISTANCE: _distance,
}


def build(plan: Plan, score_type: str) -> Symbol:
    # A name manager of our own, or the user's next unnamed layer would be numbered differently.
    with mx.name.NameManager():
        batch = _Batch(plan, score_type)
        sums = _GRAPHS[plan.kernel](batch)
        fault, bad_value, notice = sym.split(_part(batch.state, 0, HEADER), HEADER, axis=0)
        for code, failed, value in batch.faults:
            first = failed * (fault == 0)
            fault, bad_value = fault + first * int(code), sym.where(first, value, bad_value)
            sums = sym.where(sym.broadcast_like(failed, sums), batch.sums, sums)
        return _join(fault, bad_value, notice + batch.notice, sums)
