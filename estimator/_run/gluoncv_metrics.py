"""Feeds, copies and merges GluonCV's metrics, which do not keep to `EvalMetric`'s interface.

They are known by their classes' names, so GluonCV is never imported.
"""

from __future__ import annotations

import copy
import threading
from collections import defaultdict
from typing import Any

import numpy as np

from .._checks import warn
from .._mxnet import Metric
from .._mxnet.arrays import arrays_in

_DETECTION = "gluoncv.utils.metrics.voc_detection", "VOCMApMetric"
_SEGMENTATION = "gluoncv.utils.metrics.segmentation", "SegmentationMetric"
_TOTALS = ("total_correct", "total_label", "total_inter", "total_union")
_BY_CLASS = {"_n_pos": int, "_score": list, "_match": list}
_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}


def _is_a(metric: Metric, kind: tuple[str, str]) -> bool:
    return any((base.__module__, base.__name__) == kind for base in type(metric).__mro__)


def has_gluoncvs_update(metric: Metric) -> bool:
    return getattr(metric.update, "__module__", None) in (_DETECTION[0], _SEGMENTATION[0])


def update(metric: Metric, labels: Any, preds: Any) -> None:
    """Give each device's shard to a metric that `has_gluoncvs_update`."""
    feed = _feed_boxes if _is_a(metric, _DETECTION) else _feed_masks
    shards = zip(labels, preds) if isinstance(preds, list) else [(labels, preds)]
    for label, pred in shards:
        feed(metric, list(arrays_in(label)), list(arrays_in(pred)))


def _feed_boxes(metric: Metric, labels: list[Any], preds: list[Any]) -> None:
    shapes = [each.shape for each in preds]
    are_boxes = len(preds) == 3 and len(shapes[2]) == 3 and shapes[2][2] == 4
    if not (are_boxes and preds[0].size == preds[1].size == preds[2].size // 4):
        raise ValueError(
            f"{type(metric).__name__} needs a detector's class ids, scores and boxes, but got "
            f"outputs of shapes {shapes}. A detector gives those only in inference, so pass the "
            "metric as val_metrics, and not as train_metrics."
        )
    if len(labels) != 1 or labels[0].ndim != 3 or labels[0].shape[2] not in (5, 6):
        raise ValueError(
            f"{type(metric).__name__} needs one label, with a row of (xmin, ymin, xmax, ymax, "
            "class) and perhaps (difficult) for each object of each image, but got the shapes "
            f"{[each.shape for each in labels]}. Pick it with "
            "val_batch_processor=BatchProcessor(labels=)."
        )
    ids, scores, boxes, objects = (each.asnumpy() for each in (*preds, *labels))
    difficult = objects[:, :, 5] if objects.shape[2] == 6 else None
    metric.update(boxes, ids, scores, objects[:, :, :4], objects[:, :, 4], difficult)


def _feed_masks(metric: Metric, labels: list[Any], preds: list[Any]) -> None:
    """Given lists, the metric would work on threads, where an error leaves it at 0.

    The net's first output is the prediction, and any others are those of auxiliary heads.
    """
    scores = preds[0].shape
    pixels = scores[:1] + scores[2:]
    if not labels or labels[0].shape not in (pixels, (scores[0], 1, *scores[2:])):
        warn(
            f"{type(metric).__name__} needs scores of shape (samples, classes, height, width) and "
            f"a mask of shape (samples, height, width), but got {scores} and "
            f"{[each.shape for each in labels]}. It leaves such batches out, and is 0 if all "
            "are. Give the net and the masks the same size."
        )
        # It then has a value, so that whatever monitors or reads it goes on working.
        metric.total_union = metric.total_union + np.zeros(metric.nclass, np.int64)
        return
    metric.update(labels[0].reshape(pixels), preds[0])


def main_name(metric: Metric, names: list[str]) -> str:
    """Which of a metric's names a monitor of it watches. A detector's mean follows its classes."""
    own = [name for name in names if not name.endswith(".")]
    return own[-1] if own and _is_a(metric, _DETECTION) else names[0]


def is_empty(metric: Metric) -> bool:
    """Whether it is one of these and has seen no data. Its `get` would then raise, or give 0."""
    if _is_a(metric, _DETECTION):
        return not metric._n_pos  # noqa: SLF001
    return _is_a(metric, _SEGMENTATION) and isinstance(getattr(metric, "total_union", None), int)


def deep_copy(metric: Metric) -> Metric:
    """As `copy.deepcopy`, with a new lock for any that it holds, as `SegmentationMetric` does."""
    locks = {id(x): _LOCKS[type(x)]() for x in vars(metric).values() if type(x) in _LOCKS}
    return copy.deepcopy(metric, locks)


def counts_of(metric: Metric) -> dict[str, Any] | None:
    """What it has gathered, for `put_sums` on another worker. None if it is not one of these."""
    if _is_a(metric, _DETECTION):
        return {name: list(getattr(metric, name).items()) for name in _BY_CLASS}
    if _is_a(metric, _SEGMENTATION):
        return {name: getattr(metric, name) for name in _TOTALS}
    return None


def put_sums(metric: Metric, by_worker: tuple[dict[str, Any], ...]) -> None:
    if _is_a(metric, _SEGMENTATION):
        for name in _TOTALS:
            setattr(metric, name, sum(each[name] for each in by_worker))
        return
    for name, kind in _BY_CLASS.items():
        total: dict[int, Any] = defaultdict(kind)
        for label, value in (pair for counts in by_worker for pair in counts[name]):
            total[label] += value
        setattr(metric, name, total)
