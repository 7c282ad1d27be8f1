"""What agreement costs a step of the 784-128-10 MLP. Launch it as two workers:

python examples/launch_local.py 2 benchmarks/workers.py dist_sync [ROUNDS]
horovodrun --gloo -np 2 python benchmarks/workers.py horovod [ROUNDS]
"""

import sys
import time
from unittest import mock

import common
import estimator
import fit

import mxnet as mx
from estimator._distributed.workers import Workers
from mxnet import gluon

EPOCHS = 2
MOST_COST = 0.05
USUAL, BASELINE = "agreeing once in 16 batches", "gradients alone"


def main():
    job = fit.Job(estimator, mx.cpu(), "MLP 784-128-10")
    ours, parameters = job.est, job.est.net.collect_params()
    if sys.argv[1] == "horovod":
        import horovod.mxnet as hvd

        hvd.init()
        ours.trainer, rank = hvd.DistributedTrainer(parameters, "sgd"), hvd.rank()
    else:
        store = mx.kv.create(sys.argv[1])
        ours.trainer, rank = gluon.Trainer(parameters, "sgd", kvstore=store), store.rank
    metrics = [mx.metric.Accuracy(axis=-1), mx.metric.Loss()]
    stock = fit.stock.Estimator(
        ours.net, ours.loss, metrics, trainer=ours.trainer, context=mx.cpu()
    )
    stock.logger.handlers.clear()

    def timed(est=ours, handlers=None):
        start = time.perf_counter()
        est.fit(job.data, epochs=EPOCHS, event_handlers=handlers)
        mx.nd.waitall()
        return (time.perf_counter() - start) / (EPOCHS * job.batches) * 1e6

    def without_agreement():
        with mock.patch("estimator.estimator.workers_for", lambda trainer: Workers()):
            return timed()

    own = type("Own", (estimator.BatchEnd,), {})()
    timers = {
        USUAL: timed,
        BASELINE: without_agreement,
        "agreeing after every batch": lambda: timed(handlers=own),
        "MXNet's estimator": lambda: timed(stock),
    }
    times = common.interleaved(timers, rounds=int(sys.argv[2]) if sys.argv[2:] else 21)
    if rank == 0:
        common.describe_machine(mx.cpu())
        common.header(sys.argv[1], "µs a step", "Cost")
        costs = {name: spent / times[BASELINE] - 1 for name, spent in times.items()}
        for name, spent in times.items():
            common.row(name, f"{spent:,.0f}", f"{costs[name]:+.1%}")
        targets = common.Targets()
        targets.check(costs[USUAL] < MOST_COST, f"agreement costs over {MOST_COST:.0%}")
        targets.finish()


if __name__ == "__main__":
    main()
