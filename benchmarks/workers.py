"""What agreement costs a step of the 784-128-10 MLP. Launch it as two workers:

python examples/launch_local.py 2 benchmarks/workers.py dist_sync
horovodrun --gloo -np 2 python benchmarks/workers.py horovod [ROUNDS]
"""

import sys
import time
from unittest import mock

import common
import estimator
import fit

import mxnet as mx
from estimator._crew import Crew
from mxnet import gluon


def main():
    job = fit.Job(estimator, "MLP 784-128-10", mx.cpu())
    parameters = job.est.net.collect_params()
    if sys.argv[1] == "horovod":
        import horovod.mxnet as hvd

        hvd.init()
        job.est.trainer, rank = hvd.DistributedTrainer(parameters, "sgd"), hvd.rank()
    else:
        store = mx.kv.create(sys.argv[1])
        job.est.trainer, rank = gluon.Trainer(parameters, "sgd", kvstore=store), store.rank

    def timed(*handlers):
        start = time.perf_counter()
        job.est.fit(job.data, epochs=2, event_handlers=handlers)
        return (time.perf_counter() - start) / (2 * job.batches) * 1e6

    def without_agreement():
        with mock.patch("estimator.estimator.crew_for", lambda trainer: Crew()):
            return timed()

    timers = {
        "a talk once in 16 batches": timed,
        "a talk after every batch": lambda: timed(type("Own", (estimator.BatchEnd,), {})()),
        "gradients alone": without_agreement,
    }
    times = common.interleaved(timers, rounds=int(sys.argv[2]) if sys.argv[2:] else 7)
    if rank == 0:
        common.header(sys.argv[1], "µs a step", "Cost")
        for name, spent in times.items():
            common.row(name, f"{spent:,.0f}", f"{spent / times['gradients alone'] - 1:+.1%}")


if __name__ == "__main__":
    main()
