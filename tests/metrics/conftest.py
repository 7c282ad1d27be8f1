import mxnet as mx
import numpy as np
import pytest

from estimator import _metrics


class Route:
    """Places arrays, and gives metrics their batches, for one way of filling the sums."""

    def __init__(self, contexts):
        self.contexts = contexts

    def array(self, values, dtype=None, shard=0):
        values = np.asarray(values, dtype or getattr(values, "dtype", "float32"))
        return mx.nd.array(values, self.contexts[shard % len(self.contexts)], dtype=values.dtype)

    def feed(self, metric, labels, preds, parts=1):
        """One update, of `parts` shards."""
        is_oracle = type(metric).__module__ == mx.metric.__name__ and not hasattr(metric, "metrics")
        array = (Route([mx.cpu()]) if is_oracle else self).array
        shards = [np.array_split(np.asarray(x), parts) for x in (labels, preds)]
        metric.update(*([array(x, shard=i) for i, x in enumerate(each)] for each in shards))
        return metric

    def value(self, metric, labels, preds, parts=1):
        return self.feed(metric, labels, preds, parts).get()[1]


@pytest.fixture(
    params=[*_metrics.instruction_sets(), "copied", pytest.param("gpu", marks=pytest.mark.gpu)]
)
def route(request):
    """Every instruction set of this machine, the C kernels on copies, and the CUDA kernels."""
    best = _metrics.instruction_set()
    forced = _metrics.force_copies(request.param == "copied")
    if request.param in _metrics.instruction_sets():
        _metrics.use_instruction_set(request.param)
    if request.param == "gpu":
        yield Route([mx.gpu(index) for index in range(mx.context.num_gpus())])
    else:
        yield Route([mx.cpu(index) for index in range(3)])
    _metrics.use_instruction_set(best)
    _metrics.force_copies(forced)
