"""Inputs on which MXNet's own metrics go wrong."""

import warnings

import mxnet as mx
import numpy as np
import pytest

from estimator import metrics

from support import python

BY_INDEX = [
    metrics.CrossEntropy,
    metrics.NegativeLogLikelihood,
    lambda: metrics.Perplexity(None),
    metrics.PCC,
    metrics.ConfusionMatrix,
    metrics.AUC,
    metrics.Precision,
]


@pytest.mark.parametrize("kind", [metrics.F1, metrics.MCC])
def test_labels_in_a_column(route, kind):
    labels = np.array([1, 0, 1, 1, 0])
    assert route.value(kind(), labels[:, None], np.eye(2)[labels]) == 1


def test_extra_axes_of_length_one_do_not_broadcast(route):
    assert route.value(metrics.MAE(), [1, 2, 3], [[[1]], [[2]], [[3]]]) == 0


@pytest.mark.operators
def test_one_label_for_several_outputs_broadcasts_as_in_mxnet(route):
    given = np.arange(3.0), np.random.rand(3, 4)
    assert route.value(metrics.MAE(), *given) == pytest.approx(route.value(mx.metric.MAE(), *given))


def test_float16_is_summed_in_float64(route):
    assert route.value(metrics.Loss(), [0], np.full(512, 200, "float16")) == 200
    assert route.value(metrics.MSE(), *np.array([[0], [300]], "float16")) == 90000
    scores = np.eye(2050, dtype="float16")[2049:]
    assert route.value(metrics.Accuracy(), [2049], scores) == 1
    assert route.value(metrics.Recall(average="micro"), [2049], scores) == 1


def test_uint8_does_not_wrap(route):
    assert route.value(metrics.MAE(), *np.array([[1], [3]], "uint8")) == 2
    assert route.value(metrics.Loss(), [0], np.full(9, 200, "uint8")) == 200


@pytest.mark.parametrize("label", [-1, 2, 1e30, np.nan, -np.inf])
@pytest.mark.parametrize("kind", BY_INDEX)
def test_a_bad_label_is_named_and_its_batch_left_out(route, kind, label):
    scores = [[0.25, 0.75], [0.5, 0.5]]
    metric = route.feed(kind(), [1, 0], scores)
    route.feed(route.feed(metric, [1, label], scores), [1, 0], scores)
    with pytest.raises(ValueError, match="label " + f"{label:.10g}".replace("+", r"\+")):
        metric.get()
    expected = route.feed(route.feed(kind(), [1, 0], scores), [1, 0], scores)
    np.testing.assert_allclose(metric.get()[1], expected.get()[1])


@pytest.mark.parametrize("kind", [metrics.PCC, metrics.ConfusionMatrix])
@pytest.mark.parametrize("index", [-3, 1e9, np.nan])
def test_a_bad_class_index_as_prediction_is_named(route, kind, index):
    with pytest.raises(ValueError, match=f"prediction {index:.10g}"):
        route.value(kind(), [0, 1], [0, index])


@pytest.mark.parametrize("average", ["macro", "micro"])
def test_f1_takes_any_two_labels_and_names_a_third(route, average):
    scores = [[0, 1], [1, 0], [0, 1]]
    metric = route.feed(metrics.F1(average=average), [1, -1, -1], scores)
    route.feed(route.feed(metric, [0, 1, 7], scores), [1, -1, -1], scores)
    with pytest.raises(ValueError, match="label 7.*binary classification"):
        metric.get()
    assert metric.get()[1] == pytest.approx(2 / 3)


@pytest.mark.parametrize("kind", [metrics.Accuracy, lambda: metrics.TopKAccuracy(2)])
def test_a_bad_label_stays_a_miss_in_accuracy(route, kind):
    with pytest.warns(UserWarning, match="counts it as a miss"):
        assert route.value(kind(), [-1, 2, 1e30, np.nan, 0], [[1, 0]] * 5) == 0.2


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("from_logits", [False, True])
@pytest.mark.parametrize("ignored", [-1, 99, np.nan])
def test_an_ignored_row_may_hold_anything(route, ignored, from_logits):
    metric = metrics.Perplexity(ignored, from_logits=from_logits)
    assert route.value(metric, [ignored, 0], [[np.nan, -5], [0.5, 0.5]]) == pytest.approx(2)


def test_the_lower_index_wins_a_tie_and_the_first_nan_wins(route):
    assert [route.value(metrics.Accuracy(), [n], [[1, 1, 1]]) for n in range(3)] == [1, 0, 0]
    assert [route.value(metrics.TopKAccuracy(2), [n], [[1, 1, 1]]) for n in range(3)] == [1, 1, 0]
    scores = [[np.inf, np.nan, np.nan]]
    assert [route.value(metrics.Accuracy(), [n], scores) for n in range(3)] == [0, 1, 0]


@pytest.mark.parametrize(
    ("metric", "labels", "preds", "advice"),
    [
        (metrics.Accuracy, [0, 1], [0.9, 0.9], "BinaryAccuracy"),
        (metrics.Accuracy, [0, 1], [[0.9], [0.9]], "BinaryAccuracy"),
        (metrics.CrossEntropy, [0, 0], [[2, -1], [2, 1]], "from_logits=True"),
        (lambda: metrics.Perplexity(None), [0, 0], [[2, 1], [-2, 1]], "from_logits=True"),
    ],
)
def test_a_likely_mistake_keeps_mxnets_value_with_one_warning(route, metric, labels, preds, advice):
    metric, given = metric(), (np.float32(labels), np.float32(preds))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        values = [route.value(metric, *given) for _ in range(3)]
    assert sum(advice in str(each.message) for each in caught) == 1
    expected = route.value(mx.metric.create(metric.get_config()), *given)
    assert values == pytest.approx([expected] * 3)


def test_top_k_above_the_class_count(route):
    assert route.value(metrics.TopKAccuracy(9), [0, 2], np.eye(3)[:2]) == 1


@pytest.mark.parametrize(("average", "expected"), [("macro", 5), ("micro", 10 / 101)])
def test_batches_of_unequal_size(route, average, expected):
    metric = route.feed(metrics.MAE(average=average), np.zeros(100), np.zeros(100))
    assert route.value(metric, [0], [10]) == pytest.approx(expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda: metrics.MAE(average="mean"),
        lambda: metrics.Precision(average="samples"),
        lambda: metrics.Fbeta(beta=-1),
        lambda: metrics.AUC(bins=1),
        lambda: metrics.ConfusionMatrix(num_classes=2.5),
        lambda: metrics.MeanPairwiseDistance(p=0),
    ],
)
def test_a_bad_setting_is_refused(make):
    with pytest.raises(ValueError, match="but must be"):
        make()


@pytest.mark.parametrize(
    "metric", [metrics.AUC, lambda: metrics.Recall(average="macro", threshold=0.5)]
)
def test_one_hot_labels_are_not_silently_pooled(route, metric):
    with pytest.raises(ValueError, match="one-hot or multi-label"):
        route.feed(metric(), np.eye(2), np.eye(2))


THRESHOLDED = [
    metrics.BinaryAccuracy,
    metrics.Precision,
    metrics.Recall,
    metrics.Fbeta,
    lambda **options: metrics.ConfusionMatrix(**{"threshold": 0.5, **options}),
]


@pytest.mark.parametrize("make", THRESHOLDED)
@pytest.mark.parametrize("threshold", [0.5, 0.58])
def test_logits_are_noticed_once_or_read_as_logits(route, make, threshold):
    labels, logits = np.array([1, 1, 1, 0, 0.0]), np.array([0.2, 0.4, 7, -3, -9])
    expected = route.value(make(threshold=threshold), labels, 1 / (1 + np.exp(-logits)))
    actual = route.value(make(threshold=threshold, from_logits=True), labels, logits)
    np.testing.assert_array_equal(actual, expected)
    route.value(make(threshold=0), labels, logits)
    misled = make(threshold=threshold)
    with pytest.warns(UserWarning, match="outside 0 to 1.*from_logits=True") as caught:
        route.value(misled, labels, logits)
        route.value(misled, labels, logits)
    assert sum(each.category is UserWarning for each in caught) == 1


def test_auc_warns_when_its_bins_cannot_tell_the_scores_apart(route):
    with pytest.warns(UserWarning, match="may be off by 0.5"):
        route.value(metrics.AUC(from_logits=True), [0, 0, 1, 1], [20, 25, 30, 35])


@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.parametrize("constant", [0.1, 1e9 + 0.3])
def test_constant_float64_data_has_no_spread(route, parts, constant):
    same, varied = np.full(1500, constant), np.linspace(0, 1, 1500)
    assert route.value(metrics.R2(), same, same + 1e-3, parts) == 0
    assert route.value(metrics.R2(), same, same, parts) == 1
    for average in ("macro", "micro"):
        for pair in ((same, varied), (varied, same)):
            assert np.isnan(route.value(metrics.PearsonCorrelation(average=average), *pair, parts))


def test_a_stray_label_is_named_and_takes_little_memory():
    code = """
        import resource, estimator
        before, matrix = resource.getrusage(0).ru_maxrss, estimator.metrics.ConfusionMatrix()
        matrix.update([0, 1, 9999], [0, 1, 1])
        assert matrix.get()[1][9999, 1] == 1
        print((resource.getrusage(0).ru_maxrss - before) >> 10)
    """
    result = python(code=code)
    assert "If 9999 is a stray label" in result.stderr
    assert int(result.stdout) < 400  # MB, of the 800 that each copy of the matrix spans


@pytest.mark.parametrize("make", [metrics.ConfusionMatrix, metrics.PCC])
def test_a_matrix_of_too_many_classes_is_refused_at_once(make):
    with pytest.raises(ValueError, match="up to 16384 classes, and not 50000"):
        make().update(mx.nd.zeros(2), mx.nd.zeros((2, 50000)))


@pytest.mark.parametrize("name", ["F1", "MCC"])
@pytest.mark.parametrize("average", ["weighted", None, "Macro"])
def test_an_unknown_average_pools_as_in_mxnet_with_a_warning(route, name, average):
    batches = [([0, 1, 1], [[1, 0], [0, 1], [1, 0]]), ([0, 0, 1], [[0, 1], [1, 0], [0, 1]])]
    expected = getattr(mx.metric, name)(average=average)
    for labels, scores in batches:
        expected.update([mx.nd.array(labels)], [mx.nd.array(scores)])
    for _ in range(2):  # equal metrics share what they have planned
        metric = getattr(metrics, name)(average=average)
        with pytest.warns(UserWarning, match="counts as 'micro'.*Fbeta") as caught:
            for batch in batches:
                route.feed(metric, *batch)
        assert sum("counts as" in str(each.message) for each in caught) == 1
        assert metric.get()[1] == pytest.approx(expected.get()[1])
