"""One script for one machine or many. See docs/distributed.md for the launch commands."""

import argparse

import estimator

import mxnet as mx
from mxnet import gluon
from sklearn.datasets import load_digits


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["none", "dist_sync", "horovod"], default="none")
    engine = parser.parse_args().engine

    context, settings = mx.cpu(), {"learning_rate": 0.005}
    net = gluon.nn.HybridSequential()
    net.add(gluon.nn.Dense(128, activation="relu"), gluon.nn.Dense(10))
    if engine == "horovod":
        import horovod.mxnet as hvd

        hvd.init()
        context = mx.gpu(hvd.local_rank()) if mx.context.num_gpus() else context
        net.initialize(mx.init.Xavier(), ctx=context)
        trainer = hvd.DistributedTrainer(net.collect_params(), "adam", settings)
    else:
        net.initialize(mx.init.Xavier(), ctx=context)
        kvstore = "device" if engine == "none" else engine
        trainer = gluon.Trainer(net.collect_params(), "adam", settings, kvstore=kvstore)

    images, labels = load_digits(return_X_y=True)

    def loader(part, shuffle):
        dataset = gluon.data.ArrayDataset(images[part].astype("float32") / 16, labels[part])
        sampler = estimator.ShardedSampler(len(dataset), trainer, shuffle=shuffle)
        return gluon.data.DataLoader(dataset, batch_size=16, sampler=sampler)

    loss = gluon.loss.SoftmaxCrossEntropyLoss()
    est = estimator.Estimator(net, loss, trainer=trainer, context=context, seed=0)
    handlers = [
        estimator.CheckpointHandler("checkpoints/distributed", resume_from_checkpoint=True),
        estimator.EarlyStoppingHandler("validation loss", patience=3),
    ]
    history = est.fit(loader(slice(301, None), True), loader(slice(301), False), 10, handlers)
    print(f"Accuracy on all the validation data: {history['validation accuracy'][-1]:.3f}")


if __name__ == "__main__":
    main()
