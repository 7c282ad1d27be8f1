"""Microseconds for one metric update, with the final get() counted."""

import importlib.util
import itertools
import time
import warnings

import common

import mxnet as mx
import numpy as np
from estimator import metrics

# name: (class, its arguments, the kind of data)
KINDS = {
    "Accuracy": ("Accuracy", {}, "classes"),
    "Top-5": ("TopKAccuracy", {"top_k": 5}, "classes"),
    "F1": ("F1", {}, "classes"),
    "MCC": ("MCC", {}, "classes"),
    "PCC": ("PCC", {}, "classes"),
    "Perplexity": ("Perplexity", {"ignore_label": None}, "classes"),
    "CrossEntropy": ("CrossEntropy", {}, "classes"),
    "Pearson": ("PearsonCorrelation", {}, "reals"),
    "Loss": ("Loss", {}, "reals"),
    "MAE": ("MAE", {}, "reals"),
    "MSE": ("MSE", {}, "reals"),
    "RMSE": ("RMSE", {}, "reals"),
}
MULTILABEL = {"multilabel": True, "average": "macro"}
# What MXNet lacks: as in KINDS, and then the batch and the width
NEW = {
    "Accuracy, padded": ("Accuracy", {"ignore_label": -1}, "padded", 1024, 50),
    "IoU": ("IoU", {"ignore_label": -1}, "padded", 16384, 21),
    "Precision, each class": ("Precision", {"average": None}, "classes", 256, 100),
    "Precision, multi-label": ("Precision", MULTILABEL, "flags", 256, 80),
    "Recall, multi-label": ("Recall", MULTILABEL, "flags", 256, 80),
    "Fbeta, multi-label": ("Fbeta", MULTILABEL, "flags", 256, 80),
    "AUC, multi-label": ("AUC", MULTILABEL, "flags", 256, 80),
    "AveragePrecision": ("AveragePrecision", {}, "bits", 1024, 1),
    "AveragePrecision, multi-label": ("AveragePrecision", MULTILABEL, "flags", 256, 80),
    "Precision at 10": (
        "Precision",
        {**MULTILABEL, "average": "samples", "top_k": 10},
        "flags",
        64,
        1000,
    ),
    "Recall at 10": (
        "Recall",
        {**MULTILABEL, "average": "samples", "top_k": 10},
        "flags",
        64,
        1000,
    ),
}
# (name, batch, width): the least ratio to MXNet
TARGETS = {
    ("Accuracy", 32, 10): 20,
    ("Accuracy", 256, 1000): 15,
    ("Accuracy", 1024, 8192): 6,
    ("Top-5", 32, 10): 15,
    ("Top-5", 256, 1000): 60,
    ("F1", 128, 2): 10,
    ("MCC", 128, 2): 10,
    ("PCC", 128, 10): 10,
    ("Perplexity", 128, 1000): 10,
    ("CrossEntropy", 128, 1000): 10,
    ("Pearson", 128, 1): 10,
    ("Loss", 128, 1): 10,
    ("MAE", 128, 1): 8,
    ("MSE", 128, 1): 8,
    ("RMSE", 128, 1): 8,
}
MEMORY_BOUND = ("Accuracy", 1024, 8192)  # at most 1.3 times one pass of numpy.max
SWEEP = [(16, 10), (33, 17), (127, 101), (64, 1001), (1024, 10), (511, 2049), (16, 8192)]
SECONDS_A_ROUND = 0.05
EPOCH = 100  # updates to a read, for the metrics in NEW: some reads cost as much as many updates
SHORT_PASS = 30  # updates of a new metric, which is then read


def data(kind, batch, width):
    """Four predictions in five are right, so that no kernel gains by giving up early."""
    rng = np.random.RandomState(0)
    if kind == "reals":
        labels = rng.randn(batch, width).astype("float32")
        return labels, labels + rng.randn(batch, width).astype("float32")
    if kind in ("flags", "bits"):
        shape = (batch, width) if kind == "flags" else (batch,)
        labels = (rng.rand(*shape) < 0.1).astype("float32")
        return labels, (0.6 * rng.rand(*shape) + 0.3 * labels).astype("float32")
    labels, scores = rng.randint(width, size=batch), rng.rand(batch, width).astype("float32")
    scores[np.arange(batch), labels] += rng.rand(batch) < 0.8
    if kind == "padded":
        labels[rng.rand(batch) < 0.3] = -1
    return labels.astype("float32"), scores / scores.sum(axis=1, keepdims=True)


def timer(update, reset=lambda: None, read=lambda: None, updates=None):
    def run(count):
        reset()
        start = time.perf_counter()
        for _ in range(count):
            update()
        read()
        return (time.perf_counter() - start) / count

    count = updates or 3
    for _ in range(0 if updates else 2):
        count = max(3, min(int(SECONDS_A_ROUND / run(count)), 100 * count))
    return lambda: run(count) * 1e6


def mxnet_timer(metric, labels, preds, context, updates=None):
    labels, preds = [mx.nd.array(labels, context)], [mx.nd.array(preds, context)]
    return timer(lambda: metric.update(labels, preds), metric.reset, metric.get, updates)


def ignite_timer(name, labels, preds):
    import ignite.metrics as m
    from ignite.metrics import regression

    makers = {
        "Accuracy": m.Accuracy,
        "Top-5": lambda: m.TopKCategoricalAccuracy(5),
        "F1": lambda: m.Precision(average=False),  # one of the two halves of its Fbeta
        "Pearson": regression.PearsonCorrelation,
        "Loss": m.Average,
        "MAE": m.MeanAbsoluteError,
        "MSE": m.MeanSquaredError,
        "RMSE": m.RootMeanSquaredError,
    }
    if hasattr(m, "MatthewsCorrCoef"):
        makers["MCC"] = makers["PCC"] = m.MatthewsCorrCoef
    if name not in makers:
        return None
    metric = makers[name]()
    if name in ("MCC", "PCC"):
        preds = preds.argmax(1)  # it takes class indices only, and is spared this step
    output = preds if name == "Loss" else (preds, labels)
    return timer(lambda: metric.update(output), metric.reset, metric.compute)


def torchmetrics_timer(name, labels, preds):
    import torchmetrics as m

    classes = {"task": "multiclass", "num_classes": preds.shape[1], "validate_args": False}
    makers = {
        "Accuracy": lambda: m.Accuracy(**classes),
        "Top-5": lambda: m.Accuracy(top_k=5, **classes),
        "F1": lambda: m.F1Score(**classes),
        "MCC": lambda: m.MatthewsCorrCoef(**classes),
        "PCC": lambda: m.MatthewsCorrCoef(**classes),
        "Perplexity": m.text.Perplexity,
        "Pearson": m.PearsonCorrCoef,
        "Loss": m.MeanMetric,
        "MAE": m.MeanAbsoluteError,
        "MSE": m.MeanSquaredError,
        "RMSE": lambda: m.MeanSquaredError(squared=False),
    }
    if name not in makers:
        return None
    metric = makers[name]()
    arguments = {"Loss": (preds,), "Perplexity": (preds[None], labels[None])}.get(
        name, (preds, labels)
    )
    return timer(lambda: metric.update(*arguments), metric.reset, metric.compute)


def torchmetrics_timer_for_new(name, labels, preds):
    import torch
    import torchmetrics.classification as m
    from torchmetrics import retrieval

    width, quick = preds.shape[-1], {"validate_args": False}
    padded = {"ignore_index": -1, **quick}
    # Its areas keep every score, and sort them at the read.
    metric = {
        "Accuracy, padded": lambda: m.MulticlassAccuracy(width, average="micro", **padded),
        "IoU": lambda: m.MulticlassJaccardIndex(width, **padded),
        "Precision, each class": lambda: m.MulticlassPrecision(width, average=None, **quick),
        "Precision, multi-label": lambda: m.MultilabelPrecision(width, **quick),
        "Recall, multi-label": lambda: m.MultilabelRecall(width, **quick),
        "Fbeta, multi-label": lambda: m.MultilabelF1Score(width, **quick),
        "AUC, multi-label": lambda: m.MultilabelAUROC(width, **quick),
        "AveragePrecision": lambda: m.BinaryAveragePrecision(**quick),
        "AveragePrecision, multi-label": lambda: m.MultilabelAveragePrecision(width, **quick),
        "Precision at 10": lambda: retrieval.RetrievalPrecision(top_k=10),
        "Recall at 10": lambda: retrieval.RetrievalRecall(top_k=10),
    }[name]().to(preds.device)
    if not name.endswith("at 10"):
        return timer(lambda: metric.update(preds, labels), metric.reset, metric.compute, EPOCH)
    rows = torch.arange(len(preds), device=preds.device)[:, None].expand_as(preds)
    firsts = itertools.count(0, len(preds))  # each batch brings new queries
    return timer(
        lambda: metric.update(preds, labels, rows + next(firsts)),
        metric.reset,
        metric.compute,
        EPOCH,
    )


def measure_new(name, context, rounds):
    cls, arguments, *drawn = NEW[name]
    labels, preds = data(*drawn)
    timers = {
        "ours": mxnet_timer(getattr(metrics, cls)(**arguments), labels, preds, context, EPOCH)
    }
    if importlib.util.find_spec("torchmetrics"):
        import torch

        device = "cuda" if context.device_type == "gpu" else "cpu"
        tensors = torch.tensor(labels.tolist()).long(), torch.tensor(preds.tolist())
        timers["torchmetrics"] = torchmetrics_timer_for_new(name, *(x.to(device) for x in tensors))
    return common.interleaved(timers, rounds)


RIVALS = {"ignite": ignite_timer, "torchmetrics": torchmetrics_timer}


def measure(name, batch, width, context, rounds):
    cls, arguments, kind = KINDS[name]
    labels, preds = data(kind, batch, width)
    timers = {
        "ours": mxnet_timer(getattr(metrics, cls)(**arguments), labels, preds, context),
        "MXNet": mxnet_timer(getattr(mx.metric, cls)(**arguments), labels, preds, context),
        "numpy.max": timer(preds.max),
    }
    for rival, make in RIVALS.items():
        if importlib.util.find_spec(rival):
            import torch

            device = "cuda" if context.device_type == "gpu" else "cpu"
            target_type = torch.int64 if kind == "classes" else torch.float32
            tensors = torch.tensor(labels.tolist(), dtype=target_type), torch.tensor(preds.tolist())
            if rival_timer := make(name, *(tensor.to(device) for tensor in tensors)):
                timers[rival] = rival_timer
    return common.interleaved(timers, rounds)


def short_pass_ratio(name, batch, width, context, rounds):
    cls, arguments, kind = KINDS[name]
    labels, preds = ([mx.nd.array(x, context)] for x in data(kind, batch, width))

    def one_pass(module):
        metric = getattr(module, cls)(**arguments)
        for _ in range(SHORT_PASS):
            metric.update(labels, preds)
        metric.get()

    timers = {"ours": timer(lambda: one_pass(metrics)), "MXNet": timer(lambda: one_pass(mx.metric))}
    times = common.interleaved(timers, rounds)
    return times["MXNet"] / times["ours"]


def draw(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 5.2), layout="constrained")
    axes = figure.subplots()
    names = [f"{name}, {batch} x {width}" for name, batch, width in results]
    styles = {
        "ours": ("o", "#0072b2"),
        "MXNet": ("s", "#d55e00"),
        "ignite": ("^", "#777777"),
        "torchmetrics": ("v", "#bbbbbb"),
    }
    for y, times in enumerate(results.values()):
        axes.plot([times["ours"], times["MXNet"]], [y, y], color="#dddddd", zorder=0)
        ratio = f"{times['MXNet'] / times['ours']:.0f}x"
        axes.annotate(
            ratio, (times["ours"], y), (-7, 0), textcoords="offset points", ha="right", va="center"
        )
    for who, (marker, colour) in styles.items():
        if points := [(times[who], y) for y, times in enumerate(results.values()) if who in times]:
            axes.scatter(
                *zip(*points),
                marker=marker,
                color=colour,
                label="estimator" if who == "ours" else who,
            )
    axes.set(
        xscale="log", xlabel="microseconds an update (log scale; lower is better)", xlim=(0.4, None)
    )
    axes.set_yticks(range(len(names)), names)
    axes.set_title("Metric updates, and the ratio of MXNet's time to ours")
    axes.invert_yaxis()
    axes.legend(loc="lower right")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--chart", help="draw the points that have targets into this file")
    parser.add_argument("--no-sweep", action="store_true", help="measure those points only")
    options = parser.parse_args()
    context, targets, results = common.context_of(options), common.Targets(), {}
    warnings.simplefilter("ignore")
    common.describe_machine(context)
    columns = ["ours", "MXNet", "numpy.max", *RIVALS]
    common.header("Metric", "Batch x width", *columns, "MXNet / ours", "short pass", "Target")
    sweep = [(name, *size) for name in ("Accuracy", "Top-5", "MSE") for size in SWEEP]
    for point in [*TARGETS, *([] if options.no_sweep else sweep)]:
        times = measure(*point, context, options.rounds)
        ratio, least = times["MXNet"] / times["ours"], TARGETS.get(point)
        cells = [f"{times[who]:,.1f}" if who in times else "" for who in columns]
        short = least and short_pass_ratio(*point, context, options.rounds)
        cells += [f"{ratio:.1f}", f"{short:.1f}" if short else "", least or ""]
        common.row(point[0], f"{point[1]} x {point[2]}", *cells)
        if least:
            results[point] = times
        if least and options.context == "cpu":
            targets.check(ratio >= least, f"{point} is under {least}x")
            targets.check(short >= least, f"{point} is under {least}x on a short pass")
            for rival in times.keys() & RIVALS:
                targets.check(times["ours"] < times[rival], f"{point} is behind {rival}")
            if point == MEMORY_BOUND:
                targets.check(
                    times["ours"] <= 1.3 * times["numpy.max"], f"{point} is behind memory"
                )
    print()
    common.header("Metric that MXNet lacks", "Batch x width", "ours", "torchmetrics")
    for name, (*_, batch, width) in NEW.items():
        times = measure_new(name, context, options.rounds)
        cells = [f"{times[who]:,.1f}" if who in times else "" for who in ("ours", "torchmetrics")]
        common.row(name, f"{batch} x {width}", *cells)
        if "torchmetrics" in times and options.context == "cpu":
            targets.check(times["ours"] < times["torchmetrics"], f"{name} is behind torchmetrics")
    if options.chart:
        draw(results, options.chart)
    targets.finish()


if __name__ == "__main__":
    main()
