"""Several labels a sample, a value for each class, IoU and average precision, by scikit-learn."""

from functools import partial

import mxnet as mx
import numpy as np
import pytest
import scipy.special
import sklearn.metrics as sk

from estimator import CheckpointHandler, description, metrics

from support import Crash, CrashAt, build, loader, ours

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning:sklearn"),
    pytest.mark.filterwarnings("ignore:Metric .* may be off"),
]

RATIOS = {
    "Precision": (metrics.Precision, sk.precision_score),
    "Recall": (metrics.Recall, sk.recall_score),
    "Fbeta": (partial(metrics.Fbeta, beta=2), partial(sk.fbeta_score, beta=2)),
    "IoU": (metrics.IoU, sk.jaccard_score),
}


def average_precision(labels, scores, **options):
    """New releases of scikit-learn compute in the type of the scores."""
    return sk.average_precision_score(labels, np.float64(scores), **options)


AREAS = {
    "AUC": (metrics.AUC, sk.roc_auc_score),
    "AveragePrecision": (metrics.AveragePrecision, average_precision),
}
every_average = pytest.mark.parametrize("average", ["micro", "macro", "weighted", "samples", None])


def drawn(rows, width, dtype="float32"):
    """Scores tie often, and those that differ lie in different bins."""
    rng = np.random.RandomState(width)
    labels = rng.rand(rows, width) < 0.3
    scores = (rng.randint(0, 25, labels.shape) + 8 * labels) / 32
    return labels.astype(dtype), scores.astype(dtype)


def assert_close(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=1e-12)


def best(scores, k):
    return np.argsort(np.argsort(-scores, axis=1, kind="stable"), axis=1) < k


@every_average
@pytest.mark.parametrize("name", RATIOS)
def test_ratios(route, name, average):
    kind, oracle = RATIOS[name]
    if (name, average) == ("IoU", "samples"):
        with pytest.raises(ValueError, match="must be one of"):
            kind(multilabel=True, average=average)
        return
    make = partial(kind, multilabel=True, average=average)
    for rows, width in [(300, 3), (9, 530)]:
        labels, scores = drawn(rows, width)
        labels[:, 0], scores[:, :2] = 0, 0  # a class never seen, and one never predicted
        expected = oracle(labels, scores > 0.5, average=average)
        assert_close(route.value(make(), labels, scores, 3), expected)
        expected = oracle(labels, scores > 0.3, average=average)
        logits = scipy.special.logit(scores)
        assert_close(route.value(make(threshold=0.3, from_logits=True), labels, logits), expected)


@every_average
@pytest.mark.parametrize("name", ["Precision", "Recall"])
def test_top_k(route, name, average):
    kind, oracle = RATIOS[name]
    for width, k, dtype in [(7, 1, "float32"), (7, 9, "float32"), (530, 40, "float64")]:
        labels, scores = drawn(12, width, dtype)
        scores -= 0.5
        scores[:, ::2] *= -1  # -0.0 ties with 0.0
        value = route.value(kind(multilabel=True, average=average, top_k=k), labels, scores, 2)
        assert_close(value, oracle(labels, best(scores, k), average=average))


def test_top_k_ranks_nan_first_and_passes_over_ignored_entries(route):
    labels = [[-1, 1, 0, 1, 0], [-1, -1, -1, -1, 1], [-1] * 5, [0, 0, 0, 1, 1]]
    scores = [[9, 3, 2, 1, 0], [4, 3, 2, 1, -np.inf], [1] * 5, [np.inf, 1, np.inf, 0, np.nan]]
    options = {"multilabel": True, "top_k": 2, "ignore_label": -1, "average": "samples"}
    for kind in (metrics.Precision, metrics.Recall):
        assert_close(route.value(kind(**options), labels, scores), (1 / 2 + 1 + 1 / 2) / 3)


@every_average
@pytest.mark.parametrize("name", AREAS)
def test_areas(route, name, average):
    kind, oracle = AREAS[name]
    for rows, width in [(90, 4), (6, 530)]:
        labels, scores = drawn(rows, width)
        labels[:2], labels[:, :2] = [[0], [1]], np.eye(2)[np.arange(rows) % 2]  # all are defined
        metric = kind(multilabel=True, average=average, bins=512)
        expected = oracle(labels, scores, average=average)
        assert_close(route.value(metric, labels, scores, 2), expected)


@pytest.mark.parametrize("name", [*RATIOS, *AREAS])
def test_ignored_entries_leave_only_their_own_class(route, name):
    kind, oracle = {**RATIOS, **AREAS}[name]
    labels, scores = drawn(120, 4)
    kept = np.random.RandomState(0).rand(120, 4) < 0.7
    said = scores if name in AREAS else scores > 0.5
    expected = [oracle(y[rows], x[rows]) for y, x, rows in zip(labels.T, said.T, kept.T)]
    labels[~kept], scores[~kept] = -1, 40
    metric = kind(multilabel=True, average=None, ignore_label=-1)
    assert_close(route.value(metric, labels, scores), expected)
    assert metric.num_inst == kept.sum()


@pytest.mark.parametrize("name", AREAS)
def test_ignored_entries_leave_their_samples_ranking(route, name):
    kind, oracle = AREAS[name]
    labels, scores = drawn(5, 40)
    expected = oracle(labels[1:, 9:], scores[1:, 9:], average="samples")
    labels[0], labels[:, :9], scores[:, 0] = -1, -1, np.nan
    metric = kind(multilabel=True, average="samples", ignore_label=-1)
    assert_close(route.value(metric, labels, scores), expected)


@pytest.mark.parametrize("average", ["samples", None])
@pytest.mark.parametrize(
    "kind", [metrics.Recall, partial(metrics.Recall, top_k=2), metrics.AveragePrecision]
)
def test_classes_along_any_axis_and_labels_of_any_type(route, kind, average):
    labels, scores = drawn(24, 5)
    make = partial(kind, multilabel=True, average=average)
    expected = route.value(make(), labels, scores)
    for axis, dtype in [(1, "uint8"), (-1, "int64")]:
        y, x = (np.moveaxis(each.reshape(2, 3, 4, 5), -1, axis) for each in (labels, scores))
        assert_close(route.value(make(axis=axis), y.astype(dtype), x.astype("float16")), expected)


def test_what_has_no_area_is_left_out_of_auc_and_is_zero_in_average_precision(route):
    labels, scores = [[0, 1, 0], [0, 0, 0], [0, 1, 0]], [[0.1, 0.9, 0.2], [0.5] * 3, [0.3] * 3]
    for kind, average, expected in [
        (metrics.AUC, None, [np.nan, 0.5, np.nan]),
        (metrics.AUC, "macro", 0.5),
        (metrics.AUC, "samples", 0.75),
        (metrics.AveragePrecision, None, [0, 5 / 6, 0]),
        (metrics.AveragePrecision, "macro", 5 / 18),
        (metrics.AveragePrecision, "samples", 4 / 9),
    ]:
        assert_close(route.value(kind(multilabel=True, average=average), labels, scores), expected)


@pytest.mark.parametrize("average", ["micro", "macro", "weighted", "samples"])
def test_no_positive_at_all(route, average):
    make, zeros = {"multilabel": True, "average": average}, np.zeros((3, 4), "float32")
    assert route.value(metrics.Recall(**make), zeros, zeros) == 0
    assert route.value(metrics.AveragePrecision(**make), zeros, zeros) == 0
    assert np.isnan(route.value(metrics.AUC(**make), zeros, zeros))


@pytest.mark.parametrize("bins", [8, 200, 8192])
def test_average_precision_is_within_its_bound(route, bins):
    rng = np.random.RandomState(bins)
    labels = rng.rand(3000) < 0.2
    logits = (rng.randn(3000) + labels).astype("float32")
    metric = metrics.AveragePrecision(bins=bins, from_logits=True)
    error = route.value(metric, labels.astype("uint8"), logits, 3)
    error -= average_precision(labels, logits)
    assert abs(error) <= metric.error_bound <= 16 / bins


@pytest.mark.parametrize("name", RATIOS)
def test_a_value_for_each_class_of_single_labels(route, name):
    kind, oracle = RATIOS[name]
    rng = np.random.RandomState(0)
    labels, said = rng.choice([0, 1, 3], (2, 50)).astype("float32")
    expected = oracle(labels, said, labels=range(6), average=None)
    assert_close(route.value(kind(average=None), labels, np.eye(6)[said.astype(int)]), expected)
    assert_close(route.value(kind(average=None, num_classes=6), labels, said), expected)
    assert_close(route.value(kind(average=None), labels, said), expected[:4])


def test_iou_of_images_is_the_mean_over_the_classes_seen(route):
    rng = np.random.RandomState(0)
    labels, scores = rng.choice([0, 1, 3, 255], (3, 9, 8)), rng.rand(3, 5, 9, 8).astype("float32")
    scores[:, 2] = 0
    expected = sk.jaccard_score(
        *(x[labels < 255] for x in (labels, scores.argmax(1))), average="macro"
    )
    assert_close(route.value(metrics.create("iou", ignore_label=255), labels, scores), expected)


@pytest.mark.parametrize("average", ["macro", "samples"])
@pytest.mark.parametrize("kind", [metrics.Recall, metrics.AUC])
def test_a_bad_value_leaves_its_batch_out(route, kind, average):
    labels, scores = drawn(30, 40)
    metric = kind(multilabel=True, average=average)
    expected = route.value(metric, labels, scores)
    for value in (2, 0.5, np.nan):
        with pytest.raises(ValueError, match=f"label {value}.*must be 0 or 1"):
            route.value(metric, np.append(labels[1:], np.float32([[value] * 40]), 0), scores)
    assert metric.get()[1] == expected
    expecting = pytest.raises if kind is metrics.AUC else pytest.warns
    with expecting(ValueError if kind is metrics.AUC else UserWarning, match="from_logits=True"):
        route.value(metric, labels, scores * 9)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (metrics.Precision, {"multilabel": True}, "set average to one of 'micro'"),
        (metrics.Recall, {"average": "samples"}, "pass multilabel=True"),
        (metrics.AUC, {"average": "samples"}, "pass multilabel=True"),
        (metrics.AUC, {"average": "binary"}, "must be one of"),
        (metrics.Recall, {"top_k": 3}, "Pass multilabel=True"),
        (metrics.Recall, {"top_k": 0}, "at least 1"),
        (metrics.Recall, {"top_k": 1.5}, "whole number"),
        (
            metrics.Recall,
            {"top_k": 1, "threshold": 0.5, "multilabel": True, "average": None},
            "one of",
        ),
    ],
)
def test_settings_that_do_not_fit(kind, options, message):
    with pytest.raises(ValueError, match=message):
        kind(**options)


@pytest.mark.parametrize(
    ("metric", "label", "pred", "message"),
    [
        (metrics.IoU(multilabel=True), (4,), (4, 3), "a label of 0 or 1 for each score"),
        (metrics.IoU(multilabel=True, num_classes=5), (4, 3), (4, 3), "num_classes is 5"),
        (metrics.AUC(multilabel=True), (1, 9000), (1, 9000), "fewer bins"),
        (metrics.AUC(), (4, 3), (4, 3), "multilabel=True"),
    ],
)
def test_shapes_that_do_not_fit(metric, label, pred, message):
    with pytest.raises(ValueError, match=message):
        metric.update(np.zeros(label), np.zeros(pred))


def test_a_run_on_two_contexts_records_each_class():
    labels, scores = drawn(40, 3)
    given = [
        metrics.Recall(multilabel=True, average=None, from_logits=True),
        metrics.AveragePrecision(multilabel=True, average="samples", from_logits=True),
    ]
    loss = mx.gluon.loss.SigmoidBinaryCrossEntropyLoss()
    net = mx.gluon.nn.Dense(3)
    est = build(net=net, loss=loss, train_metrics=given, contexts=2)
    data = loader(scores, labels, batch_size=16)
    history = est.fit(data, data, epochs=1)
    assert not any("recall" in line for line in est.lines)
    logits = net(mx.nd.array(scores)).asnumpy()
    assert_close(
        history["validation recall"][-1], sk.recall_score(labels, logits > 0, average=None)
    )
    expected = average_precision(labels, logits, average="samples")
    assert_close(history["validation average_precision"][-1], expected)


def test_a_description_and_a_resume_keep_the_settings_and_the_sums(tmp_path):
    labels, scores = drawn(40, 3)

    def fitted(folder, **limit):
        given = [
            metrics.IoU(multilabel=True, average=None, from_logits=True, ignore_label=-1),
            metrics.Recall(multilabel=True, average="samples", top_k=2),
            metrics.AUC(multilabel=True, average=None, from_logits=True),
        ]
        loss = mx.gluon.loss.SigmoidBinaryCrossEntropyLoss()
        est = build(net=mx.gluon.nn.Dense(3), loss=loss, train_metrics=given)
        saver = CheckpointHandler(str(folder), batch_period=1, resume_from_checkpoint=True)
        est.fit(loader(scores, labels, batch_size=8), event_handlers=[saver], **limit)
        return est

    whole = fitted(tmp_path / "whole", batches=4)
    fitted(tmp_path / "broken", batches=2)
    resumed = fitted(tmp_path / "broken", batches=4)
    rebuilt, _ = description.rebuild(description.describe(whole), whole.net, whole.loss)
    for index in range(3):
        first, second, third = (x.train_metrics[index] for x in (whole, resumed, rebuilt))
        assert first.state_dict() == second.state_dict()
        assert first.num_inst == (32 if index == 1 else 96)
        assert first._identity() == third._identity()


LAYOUTS = [
    (metrics.Recall, {"average": "macro"}, {"average": "samples"}),
    (metrics.Recall, {"average": "samples"}, {"average": "macro"}),
    (metrics.AUC, {"bins": 512}, {"bins": 1024}),
    (metrics.AUC, {"average": "micro"}, {"average": "macro"}),
    (metrics.AUC, {"average": "macro"}, {"multilabel": False}),
]


@pytest.mark.parametrize(("kind", "before", "after"), LAYOUTS)
def test_counts_are_never_read_as_another_kind(kind, before, after):
    metric = kind(multilabel=True, **before)
    metric.update(*drawn(30, 4))
    value = metric.get()
    with pytest.raises(ValueError, match="same settings"):
        kind(**{"multilabel": True, **after}).load_state_dict(metric.state_dict())
    ((name, setting),) = after.items()
    with pytest.raises(ValueError, match="Reset it first"):
        setattr(metric, name, setting)
    assert metric.get() == value
    metric.reset()
    setattr(metric, name, setting)


def test_a_state_of_format_1_tells_its_bins_by_its_length():
    state = {"_sums": [1, 0, 0, 0, 0, 0, 0, 1], "_global_sums": [1, 0, 0, 0, 0, 0, 0, 1]}
    metric = metrics.AUC(bins=4)
    metric.load_state_dict(state)
    assert metric.get()[1] == 1
    with pytest.raises(ValueError, match="holds 4 bins"):
        metrics.AUC(bins=2).load_state_dict(state)


def test_a_resume_under_another_average_starts_the_metric_again(tmp_path):
    labels, scores = drawn(64, 3)

    def run(average, *extra):
        recall = metrics.Recall(multilabel=True, average=average, from_logits=True)
        loss = mx.gluon.loss.SigmoidBinaryCrossEntropyLoss()
        est = build(net=mx.gluon.nn.Dense(3), loss=loss, train_metrics=recall)
        saver = ours.CheckpointHandler(tmp_path, batch_period=1, resume_from_checkpoint=True)
        history = est.fit(loader(scores, labels, batch_size=16), None, 1, [saver, *extra])
        return recall.num_inst, history["training recall"][-1]

    with pytest.raises(Crash):
        run("macro", CrashAt(3))
    with pytest.warns(UserWarning, match="have changed since the checkpoint"):
        count, value = run("samples")
    assert count in (16, 32) and 0 <= value <= 1


def test_the_number_of_classes_stays_until_a_reset():
    metric = metrics.Recall(multilabel=True, average=None)
    for first, second in [(5, 9), (9, 5)]:
        metric.update(*drawn(8, first))
        with pytest.raises(ValueError, match=f"has had {first} classes.*Set `axis`"):
            metric.update(*drawn(8, second))
        assert len(metric.get()[1]) == first
        metric.reset()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"ignore_label": 0}, "labels themselves"),
        ({"threshold": [0.5, 0.2]}, "must be one number"),
        ({"threshold": np.array([0.5, 0.2])}, "must be one number"),
    ],
)
def test_settings_that_cannot_serve_several_labels(options, words):
    with pytest.raises(ValueError, match=words):
        metrics.Recall(multilabel=True, average="macro", **options).update(*drawn(8, 2))


def test_masks_of_several_channels_are_not_pooled_without_a_word():
    labels, scores = (x.reshape(2, 3, 4, 4) for x in drawn(6, 16))
    with pytest.warns(UserWarning, match="pass multilabel=True"):
        metrics.IoU(threshold=0.5).update(labels, scores)
