"""Checks and times the CUDA kernels on a real GPU, through CuPy: for GPUs that MXNet cannot use.

It imports neither MXNet nor the package, and reads the kernels' source from the checkout. It needs
CuPy; `sanitize` needs compute-sanitizer, and `time` needs PyTorch and torchmetrics.
"""

import argparse
import functools
import itertools
import shutil
import statistics
import subprocess
import sys
from pathlib import Path
from time import perf_counter

import cupy as cp
import numpy as np

NATIVE = Path(__file__).resolve().parent.parent / "estimator" / "_native"
SOURCE = "".join((NATIVE / name).read_text() for name in ("scan.cuh", "kernels.cu"))
# As in estimator/metrics/_cuda.py and _plan.py.
HEADER, SCRATCH, THREADS, MAX_BLOCKS, VALUES_A_BLOCK = 256, 65536, 256, 2048, 1024
INDEX, ARGMAX, THRESHOLD = range(3)
SETTINGS = {
    **{"label_rule": INDEX, "pred_rule": ARGMAX, "limit": 0, "k": 1},
    **{"threshold": 0.0, "epsilon": 0.0, "power": 2.0, "least": -np.inf, "weight": 0.0},
    **{"ignore": 0.0, "has_ignore": 0, "logits": 0, "truncate": 0, "per_update": 0},
}
BINS = 8192


@functools.cache
def compiled(name, label_type, pred_type):
    macros = (f"-DKERNEL={name}", f"-DLABEL={label_type}", f"-DPRED={pred_type}")
    return cp.RawKernel(SOURCE, "update", options=("--std=c++14", *macros))


class Metric:
    """The launches of one update, and the sums that they add to."""

    def __init__(self, names, size, shape, labels, preds, **settings):
        self.are_counts = names.startswith("Check")
        self.kernels = [compiled(x, labels.dtype.name, preds.dtype.name) for x in names.split()]
        self.state = cp.asarray(np.zeros(HEADER + size))
        scalars = [np.int64(each) for each in (0, *shape)]
        for name, default in SETTINGS.items():
            kind = np.float64 if isinstance(default, float) else np.int64
            scalars.append(kind(settings.get(name, default)))
        self.arguments = (self.state, cp.empty(SCRATCH, np.float64), *scalars)
        self.blocks = min(-(-int(np.prod(shape)) // VALUES_A_BLOCK), MAX_BLOCKS)

    def update(self, labels, preds):
        for kernel in self.kernels:
            kernel((self.blocks,), (THREADS,), (labels, preds, *self.arguments))

    def read(self):
        """The fault with its value, and the sums."""
        state = cp.asnumpy(self.state)
        sums = state[HEADER:]
        return tuple(state[:2]), sums.view(np.int64) if self.are_counts else sums


def cases(shape, dtype, rng):
    """Each kernel's launches, shape, labels, predictions, settings, and the sums expected."""
    outer, classes, inner = shape
    rows, flat = outer * inner, (outer * classes * inner, 1, 1)
    scores, others = ((rng.integers(1, 64, shape) / 64).astype(dtype) for _ in range(2))
    if np.dtype(dtype).kind != "f":
        scores, others = (rng.integers(1, 64, shape).astype(dtype) for _ in range(2))
    p, q = (np.moveaxis(x, 1, 2).reshape(rows, classes).astype(float) for x in (scores, others))
    best, every = p.argmax(axis=1), np.arange(rows)
    y = np.where(rng.random(rows) < 0.5, best, rng.integers(classes, size=rows))
    labels, bits = y.astype("float32"), (y % 2).astype("float32")

    def rank(named):
        own = p[every, named][:, None]
        return ((p > own) | ((p == own) & (np.arange(classes) < named[:, None]))).sum(axis=1)

    for k in (1, 5):
        yield "TopK", shape, labels, scores, {"k": k}, [(rank(y) < k).sum(), rows]
    padded, padding = (
        np.where(every % 3 == 1, np.float32(-1), labels),
        {"has_ignore": 1, "ignore": -1},
    )
    yield (
        "TopK",
        shape,
        padded,
        scores,
        padding,
        [(y == best)[padded >= 0].sum(), (padded >= 0).sum()],
    )
    one_hot = {"k": classes // 2, "label_rule": ARGMAX}
    hits = (rank(q.argmax(axis=1)) < classes // 2).sum()
    yield "FindLabels OneHotTopK", shape, others, scores, one_hot, [hits, rows]
    counts = np.bincount(2 * (y % 2) + (best == 1), minlength=4)
    yield "BinaryCounts", shape, bits, scores, {}, counts
    table = np.stack([np.bincount(x, minlength=classes) for x in (y[y == best], best, y)], axis=1)
    yield "CheckClasses ClassCounts", shape, labels, scores, {"limit": classes}, table.ravel()
    if classes <= 1000:
        cells = np.where(y >= best, y * y + best, best * best + best + 1 + y)
        counts = np.bincount(cells, minlength=classes**2)
        yield "CheckClasses Confusion", shape, labels, scores, {"limit": classes}, counts
    picked = p[every, y]
    yield "ProbabilityLoss", shape, labels, scores, {}, [-np.log(picked).sum(), rows]
    total = (np.log(np.exp(p).sum(axis=1)) - picked).sum()
    yield "LogitLoss", shape, labels, scores, {"logits": 1}, [total, rows]
    norms = np.linalg.norm(p, axis=1) * np.linalg.norm(q, axis=1)
    yield "Cosine", shape, others, scores, {}, [((p * q).sum(axis=1) / norms).sum(), rows]
    total = np.linalg.norm(p - q, 3, axis=1).sum()
    yield "Distance", shape, others, scores, {"power": 3}, [total, rows]

    x, z, n = others.astype(float).ravel(), scores.astype(float).ravel(), flat[0]
    yield "Sum", flat, scores, scores, {}, [z.sum(), n]
    hits = ((z > 0.25) == (x > 0.5)).sum()
    yield "Match", flat, others, scores, {"pred_rule": THRESHOLD, "threshold": 0.25}, [hits, n]
    error = ((x - z) ** 2).sum()
    yield (
        "Errors",
        flat,
        others,
        scores,
        {"power": 2},
        [error, n, error / n, (error / n) ** 0.5, 1],
    )
    (xx, xz), (_, zz) = np.cov(x, z, bias=True) * n
    moments = [xz / (xx * zz) ** 0.5, 1, n, x.mean(), z.mean(), xx, zz, xz]
    yield "Correlation", flat, others, scores, {}, moments
    a, b = x.reshape(rows, classes), z.reshape(rows, classes)
    columns = [np.full(classes, rows), a.mean(0), a.var(0) * rows, ((a - b) ** 2).sum(0)]
    yield "Residuals", (rows, classes, 1), others, scores, {}, np.stack(columns, axis=1).ravel()
    positive = (x > np.median(x)).astype("uint8")
    bins = np.minimum(np.floor((z + 16) * BINS / 32), BINS - 1).astype(int)
    counts = np.bincount(2 * bins + positive, minlength=2 * BINS)
    yield "CheckScores Histogram", flat, positive, scores, {"limit": BINS, "logits": 1}, counts


def multilabel_cases(shape, dtype, rng):
    """As `cases`. About three labels a row are set, and a tenth are ignored."""
    classes, bins = shape[1], 16
    scores = rng.integers(1, 16, shape).astype(dtype)
    labels = np.where(rng.random(shape) < 0.1, -1, rng.random(shape) < 3 / (classes + 3))
    y, p = (np.moveaxis(x, 1, 2).reshape(-1, classes).astype(float) for x in (labels, scores))
    given, kept, is_set = (shape, labels.astype("float32"), scores), y >= 0, y == 1
    common, rows = {"has_ignore": 1, "ignore": -1, "logits": 1}, kept.any(axis=1).sum()
    ranks = np.argsort(np.argsort(np.where(kept, -p, 0), axis=1, kind="stable"), axis=1)
    for top, settings, said in [
        ("", {"pred_rule": THRESHOLD, "threshold": 7.5}, kept & (p > 7.5)),
        ("Top", {"k": min(classes, 5)}, kept & (ranks < 5)),
    ]:
        settings = {**common, **settings, "limit": 2, "weight": 0.25}
        table = np.stack([x.sum(axis=0) for x in (said & is_set, said, is_set)], axis=1)
        yield f"CheckFlags {top}LabelCounts", *given, settings, np.append(kept.sum(), table)
        out_of = np.maximum(0.75 * said.sum(axis=1) + 0.25 * is_set.sum(axis=1), 0.25)
        total = ((said & is_set).sum(axis=1) / out_of).sum()
        yield f"{top}SampleRatios", *given, settings, [total, rows]
    if classes <= 1 << 16:
        cells = 2 * (np.arange(classes) * bins + (p + 16) // 2) + y
        counts = np.bincount(cells[kept].astype(int), minlength=2 * bins * classes)
        yield "CheckFlagsAndScores LabelHistograms", *given, {**common, "limit": bins}, counts
    # How many of each row's negatives and positives have each score, from the highest down.
    bad, good = (
        np.stack([((y == x) & (p == s)).sum(axis=1) for s in range(15, 0, -1)]) for x in (0, 1)
    )
    wrong, right = bad.cumsum(axis=0), good.cumsum(axis=0)
    pairs, losses = wrong[-1] * right[-1], (good * (wrong - bad / 2)).sum(axis=0)
    precisions = (good * right / np.maximum(right + wrong, 1)).sum(axis=0) / np.maximum(
        right[-1], 1
    )
    areas = 1 - losses[pairs > 0] / pairs[pairs > 0]
    yield "SampleRanks", *given, common, [areas.sum(), len(areas), precisions.sum(), rows]


def check(options):
    cp.cuda.set_allocator(None)  # a pool would hide a small overrun from compute-sanitizer
    shapes = [(3, 2, 1), (300, 10, 1), (2, 20001, 1), (2, 70, 45), (5, 2500, 3), (4200, 7, 1)]
    shapes += [] if options.small else [(1 << 21, 3, 1), (3, 1 << 22, 1), (2000, 4099, 1)]
    rng, wrong, count = np.random.default_rng(0), [], 0
    for dtype in options.types:
        for shape in shapes:
            both = itertools.chain(cases(shape, dtype, rng), multilabel_cases(shape, dtype, rng))
            for names, layout, labels, preds, settings, expected in both:
                arrays, results = (cp.asarray(labels), cp.asarray(preds)), []
                for _ in range(2):
                    metric = Metric(names, len(expected), layout, *arrays, **settings)
                    metric.update(*arrays)
                    results.append(metric.read())
                (fault, sums), (_, again) = results
                right = not fault[0] and np.allclose(sums, expected, rtol=1e-9, atol=1e-9)
                if "limit" in settings:  # a bad label must leave the sums as they were
                    spoilt = labels.copy()
                    spoilt.flat[-1] = 200 if labels.dtype == np.uint8 else -7
                    metric.update(cp.asarray(spoilt), arrays[1])
                    fault, again = metric.read()
                    right &= fault == (1, spoilt.flat[-1])
                count += 1
                if not (right and sums.tobytes() == again.tobytes()):
                    wrong.append(f"{names} on {dtype} {shape}")
    print(f"{count - len(wrong)} of {count} cases match the reference, and repeat bit for bit.")
    return wrong


def sanitize(options):
    if not shutil.which("compute-sanitizer"):
        return ["compute-sanitizer is not on the PATH. It comes with NVIDIA's CUDA toolkit"]
    command = [sys.executable, __file__, "check", "--small", "--types", "float32", "float16"]
    return [
        f"compute-sanitizer's {tool}"
        for tool in ("memcheck", "racecheck", "synccheck", "initcheck")
        if subprocess.call(["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *command])
    ]


def contests(rows, classes):
    """Each kernel, with what torchmetrics offers for it. That is spared its checks of values."""
    import torchmetrics.classification as by_class
    import torchmetrics.regression as real
    from torchmetrics import MeanMetric
    from torchmetrics.text import Perplexity

    cube, flat, quick = (rows, classes, 1), (rows * classes, 1, 1), {"validate_args": False}
    counted = {"limit": classes}
    for k in (1, 5)[: 1 + (classes > 5)]:
        theirs = by_class.MulticlassAccuracy(classes, top_k=k, average="micro", **quick)
        yield f"top-{k} accuracy", ("TopK", 2, cube, {"k": k}), "classes", theirs
    theirs = by_class.MulticlassAccuracy(classes, average="micro", **quick)
    ours = ("FindLabels OneHotTopK", 2, cube, {"label_rule": ARGMAX})
    yield "one-hot accuracy", ours, "one-hot", theirs
    if classes == 2:
        yield "F1", ("BinaryCounts", 4, cube, {}), "classes", by_class.MulticlassF1Score(2, **quick)
    if classes <= 1 << 15:  # torchmetrics counts by class in a matrix
        theirs = by_class.MulticlassRecall(classes, **quick)
        yield "recall", ("CheckClasses ClassCounts", 3 * classes, cube, counted), "classes", theirs
    if classes <= 1000:
        theirs = by_class.MulticlassConfusionMatrix(classes, **quick)
        yield "confusion", ("CheckClasses Confusion", classes**2, cube, counted), "classes", theirs
    yield "perplexity", ("ProbabilityLoss", 2, cube, {}), "sequence", Perplexity()
    yield "perplexity of logits", ("LogitLoss", 2, cube, {"logits": 1}), "sequence", Perplexity()
    ours = ("Match", 2, flat, {"pred_rule": THRESHOLD, "threshold": 0.5, "limit": 2})
    yield "binary accuracy", ours, "bits", by_class.BinaryAccuracy(**quick)
    if rows * classes <= 1 << 24:  # its memory is the values times the thresholds
        ours = ("CheckScores Histogram", 2 * BINS, flat, {"limit": BINS})
        yield "AUC", ours, "bits", by_class.BinaryAUROC(thresholds=100, **quick)
    yield "loss", ("Sum", 2, flat, {}), "none", MeanMetric(nan_strategy="disable")
    yield "MSE", ("Errors", 5, flat, {"power": 2}), "flat", real.MeanSquaredError()
    yield "Pearson", ("Correlation", 8, flat, {}), "flat", real.PearsonCorrCoef()
    yield "R2", ("Residuals", 4 * classes, cube, {}), "table", real.R2Score()
    yield "cosine", ("Cosine", 2, cube, {}), "table", real.CosineSimilarity()
    yield "distance", ("Distance", 2, cube, {"power": 2}), "table", real.MinkowskiDistance(2)


def microseconds(functions, wait, rounds=9, calls=10):
    """Medians of interleaved rounds, with the launches and all queued work counted."""
    samples = [[] for _ in functions]
    for _ in range(rounds + 1):
        for function, times in zip(functions, samples):
            wait()
            start = perf_counter()
            for _ in range(calls):
                function()
            wait()
            times.append((perf_counter() - start) / calls * 1e6)
    return [statistics.median(times[1:]) for times in samples]


def time_one(ours, inputs, theirs, scores, torch):
    rows, classes = scores.shape
    named = torch.randint(classes, (rows,), device=scores.device)
    like = torch.rand_like(scores)
    labels, update = {
        "classes": (named, lambda: theirs.update(scores, named)),
        "one-hot": (like, lambda: theirs.update(scores, like.argmax(dim=1))),
        "sequence": (named, lambda: theirs.update(scores[None], named[None])),
        "bits": (bits := (like > 0.5).int(), lambda: theirs.update(scores.ravel(), bits.ravel())),
        "none": (scores, lambda: theirs.update(scores)),
        "flat": (like, lambda: theirs.update(scores.ravel(), like.ravel())),
        "table": (like, lambda: theirs.update(scores, like)),
    }[inputs]

    def their_update():
        update()
        if type(theirs).__name__ == "CosineSimilarity":  # it only stores what it is given
            theirs.compute()
            theirs.reset()

    def read():
        scores.sum()
        if labels is not scores and labels.shape == scores.shape:
            labels.view(scores.dtype).sum()

    arrays = cp.asarray(labels), cp.asarray(scores)
    metric = Metric(*ours[:3], *arrays, **ours[3])
    times = microseconds(
        [lambda: metric.update(*arrays), their_update, read], torch.cuda.synchronize
    )
    assert not metric.read()[0][0], "the kernel rejected its input"
    return times


def time(options):
    import torch

    sizes = [(32, 10), (128, 2), (256, 1000)]
    sizes += [] if options.small else [(1 << 22, 2), (1 << 21, 10), (4, 1 << 22), (4096, 32768)]
    print(f"\n{torch.cuda.get_device_name()}: microseconds for one update of float32 arrays\n")
    print("| Metric | Batch x width | ours | torchmetrics | one read | ours / read |")
    print("| --- " * 6 + "|")
    missed = []
    for rows, classes in sizes:
        scores = torch.rand(rows, classes, device="cuda")
        for name, ours, inputs, theirs in contests(rows, classes):
            try:
                mine, other, read = time_one(ours, inputs, theirs.to("cuda"), scores, torch)
            except torch.cuda.OutOfMemoryError:
                print(f"| {name} | {rows} x {classes} | | out of memory | | |")
                continue
            cells = [f"{x:,.1f}" for x in (mine, other, read)] + [f"{mine / read:.2f}"]
            print(f"| {name} | {rows} x {classes} | {' | '.join(cells)} |", flush=True)
            if mine >= other:
                missed.append(f"{name} at {rows} x {classes} is not ahead of torchmetrics")
            if (name, rows, classes) == ("top-1 accuracy", 4096, 32768) and mine > 1.4 * read:
                missed.append("accuracy at 4096 x 32768 takes over 1.4 times one read")
    return missed


def main():
    steps = {"check": check, "sanitize": sanitize, "time": time}
    types = ["float32", "float16", "float64", "uint8", "int8", "int32", "int64"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", nargs="?", choices=steps, help="the default is all three")
    parser.add_argument("--small", action="store_true", help="leave out the large shapes")
    parser.add_argument("--types", nargs="+", choices=types, default=types, help="for check")
    options = parser.parse_args()
    chosen = [steps[options.step]] if options.step else steps.values()
    failed = False
    for step in chosen:
        for failure in step(options):
            failed = True
            print(f"FAILED: {failure}", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
