"""One peer's usual script for an MLP, for peers.py. Each line of input asks for a timed epoch.

Like ours, each shuffles arrays in memory, steps by SGD, and tracks the loss and the accuracy.
"""

import json
import logging
import os
import sys
import time
import warnings

import numpy as np


def keras_on_jax(x, y, hidden, classes, batch, has_top_5):
    os.environ["KERAS_BACKEND"] = "jax"
    import jax
    import keras

    layers = [keras.Input(x.shape[1:]), keras.layers.Dense(hidden, "relu")]
    model = keras.Sequential([*layers, keras.layers.Dense(classes)])
    model.compile(
        keras.optimizers.SGD(0.01),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy", *[keras.metrics.SparseTopKCategoricalAccuracy(5)] * has_top_5],
    )
    version = f"Keras {keras.__version__} on JAX {jax.__version__}"
    return version, lambda: model.fit(x, y, batch, shuffle=True, verbose=0)


def torch_parts(x, y, hidden, classes, batch):
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    net = nn.Sequential(nn.Linear(x.shape[1], hidden), nn.ReLU(), nn.Linear(hidden, classes))
    data = DataLoader(TensorDataset(torch.tensor(x), torch.tensor(y)), batch, shuffle=True)
    return net, nn.CrossEntropyLoss(), torch.optim.SGD(net.parameters(), 0.01), data


def ignite(x, y, hidden, classes, batch, has_top_5):
    import torch
    from ignite import __version__, engine, metrics

    net, loss, optimizer, data = torch_parts(x, y, hidden, classes, batch)
    trainer = engine.create_supervised_trainer(
        net, optimizer, loss, output_transform=lambda x, y, pred, value: (pred, y, value.item())
    )
    metrics.Accuracy(lambda output: output[:2]).attach(trainer, "accuracy")
    metrics.Average(lambda output: output[2]).attach(trainer, "loss")
    if has_top_5:
        metrics.TopKCategoricalAccuracy(5, lambda output: output[:2]).attach(trainer, "top-5")
    return f"Ignite {__version__} on PyTorch {torch.__version__}", lambda: trainer.run(data)


def lightning(x, y, hidden, classes, batch, has_top_5):
    import lightning
    import torch
    import torchmetrics

    net, loss, optimizer, data = torch_parts(x, y, hidden, classes, batch)
    options = {"task": "multiclass", "num_classes": classes, "validate_args": False}
    accuracies = [torchmetrics.Accuracy(top_k=k, **options) for k in (1, 5)[: 1 + has_top_5]]

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            value = loss(pred := self.net(batch[0]), batch[1])
            for accuracy in self.accuracies:
                accuracy.update(pred, batch[1])
            self.log("loss", value, on_step=False, on_epoch=True)
            return value

        def configure_optimizers(self):
            return optimizer

    module = Module()
    module.net, module.accuracies = net, torch.nn.ModuleList(accuracies)
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=0, **dict.fromkeys(quiet, False))

    def one_more_epoch():
        trainer.fit_loop.max_epochs += 1
        trainer.fit(module, data)

    return f"Lightning {lightning.__version__}", one_more_epoch


def main(peer, sizes):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    width, hidden, classes, batch, batches, has_top_5 = json.loads(sizes)
    rng = np.random.RandomState(0)
    x, y = (
        rng.rand(batch * batches, width).astype("float32"),
        rng.randint(classes, size=batch * batches),
    )
    make = {"Keras on JAX": keras_on_jax, "Ignite": ignite, "Lightning": lightning}[peer]
    try:
        version, train_an_epoch = make(x, y, hidden, classes, batch, has_top_5)
    except ModuleNotFoundError:
        return
    print(version, flush=True)
    for _ in sys.stdin:
        start = time.perf_counter()
        train_an_epoch()
        print((time.perf_counter() - start) / batches * 1e6, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
