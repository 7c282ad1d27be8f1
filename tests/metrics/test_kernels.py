"""Every kernel against a plain reference, scikit-learn or SciPy, on drawn shapes and types."""

import mxnet as mx
import numpy as np
import pytest
import scipy.spatial.distance
import scipy.special
import scipy.stats
import sklearn.metrics as sk
from hypothesis import given
from hypothesis import strategies as st

from estimator import metrics

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:sklearn")

seeds = st.integers(0, 2**32 - 1).map(np.random.RandomState)
floats = st.sampled_from(["float16", "float32", "float64"])
dtypes = st.sampled_from(["float16", "float32", "float64", "int8", "uint8", "int32", "int64"])
# Around each vector width, and around the block that is widened at a time.
widths = st.sampled_from([2, 3, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 65, 127, 511, 513, 1030])
counts = st.sampled_from([3, 5, 16, 33, 512, 1100])
layouts = st.sampled_from([((5,), 1), ((5,), 0), ((2, 3), 1), ((3, 2), -1), ((2, 1, 3), 2)])


def scored(rng, layout, width, dtype, awkward=False):
    """Labels, scores with classes along an axis, and the same scores as a plain table."""
    shape, axis = layout
    table = rng.randint(0, rng.choice([3, 100]), (*shape, width)).astype(dtype)
    if awkward and table.dtype.kind == "f":
        special = rng.choice([np.nan, np.inf, -np.inf, -0.0], table.shape)
        table = np.where(rng.rand(*table.shape) < 2 / width, special, table).astype(dtype)
    return (
        rng.randint(min(width, 100), size=shape),
        np.moveaxis(table, -1, axis),
        table.reshape(-1, width),
    )


def ranking(table):
    """Classes from best to worst: NaN first, then by score, then by index."""
    wide = table.astype("float64")
    return np.array(
        [np.lexsort((-np.nan_to_num(row, posinf=1e9, neginf=-1e9), ~np.isnan(row))) for row in wide]
    )


@given(seeds, layouts, widths, dtypes, dtypes, st.integers(1, 6))
def test_top_k(route, rng, layout, width, dtype, label_type, k):
    labels, scores, table = scored(rng, layout, width, dtype, awkward=True)
    order = ranking(table)
    near_top = order[np.arange(len(order)), rng.randint(min(width, 2 * k), size=len(order))]
    labels = np.minimum(near_top, 127).reshape(labels.shape).astype(label_type)
    metric = metrics.TopKAccuracy(k, axis=layout[1]) if k > 1 else metrics.Accuracy(layout[1])
    expected = (order[:, :k] == labels.reshape(-1, 1)).any(axis=1).mean()
    assert route.value(metric, labels, scores) == expected


@given(seeds, layouts, widths.filter(lambda width: width < 600), dtypes)
def test_argmax(route, rng, layout, width, dtype):
    labels, scores, table = scored(rng, layout, width, dtype, awkward=True)
    expected = sk.confusion_matrix(labels.ravel(), table.argmax(axis=1), labels=np.arange(width))
    actual = route.value(metrics.ConfusionMatrix(axis=layout[1]), labels, scores)
    np.testing.assert_array_equal(actual, expected)


@given(seeds, layouts, widths, floats)
def test_one_hot_labels(route, rng, layout, width, dtype):
    _, scores, table = scored(rng, layout, width, dtype)
    labels = np.where(rng.rand(len(table)) < 0.5, table.argmax(axis=1), 0)
    one_hot = np.moveaxis(np.eye(width)[labels].reshape(*layout[0], width), -1, layout[1])
    metric = metrics.Accuracy(layout[1], sparse_label=False)
    assert route.value(metric, one_hot, scores) == sk.accuracy_score(labels, table.argmax(axis=1))


@given(
    seeds, counts, dtypes, st.sampled_from(["binary", "micro", "macro", "weighted"]), st.booleans()
)
def test_counts_by_class(route, rng, count, dtype, average, as_indices):
    width = 2 if average == "binary" else 7
    labels, scores = rng.randint(width, size=count), rng.randint(9, size=(count, width))
    guesses = scores.argmax(axis=1)
    given = labels.astype(dtype), (guesses if as_indices else scores).astype(dtype)
    expected = sk.precision_recall_fscore_support(
        labels, guesses, beta=0.5, average=average, zero_division=0
    )
    kinds = [
        metrics.Precision(average=average),
        metrics.Recall(average=average),
        metrics.Fbeta(beta=0.5, average=average),
    ]
    assert [route.value(metric, *given, parts=3) for metric in kinds] == pytest.approx(expected[:3])
    assert route.value(metrics.Accuracy(), *given) == sk.accuracy_score(labels, guesses)
    if len(set(labels)) > 1 and len(set(guesses)) > 1:
        assert route.value(metrics.PCC(), *given, parts=3) == pytest.approx(
            sk.matthews_corrcoef(labels, guesses)
        )


@given(seeds, counts, dtypes)
def test_binary_counts(route, rng, count, dtype):
    labels, scores = rng.randint(2, size=count), rng.randint(4, size=(count, 2))
    guesses, given = scores.argmax(axis=1), (labels.astype(dtype), scores.astype(dtype))
    assert route.value(metrics.F1(), *given, parts=3) == pytest.approx(
        sk.f1_score(labels, guesses, zero_division=0)
    )
    assert route.value(metrics.MCC(), *given, parts=3) == pytest.approx(
        sk.matthews_corrcoef(labels, guesses)
    )
    right = route.value(metrics.BinaryAccuracy(threshold=1), given[0], given[1][:, 1])
    assert right == sk.accuracy_score(labels, scores[:, 1] > 1)


@given(seeds, layouts, widths, floats)
def test_log_loss(route, rng, layout, width, dtype):
    labels, _, table = scored(rng, layout, width, "float64")
    logits = (table * rng.choice([0.01, 1, 30]) + rng.randn(*table.shape)).astype(dtype)
    picked = np.arange(len(table)), labels.ravel()

    def laid_out(values):
        return np.moveaxis(values.reshape(*layout[0], width), -1, layout[1])

    expected = -scipy.special.log_softmax(logits.astype("float64"), axis=1)[picked].mean()
    actual = route.value(
        metrics.CrossEntropy(from_logits=True, axis=layout[1]), labels, laid_out(logits)
    )
    assert actual == pytest.approx(expected, rel=1e-6, abs=1e-7)
    chances = scipy.special.softmax(logits.astype("float64"), axis=1).astype(dtype)
    kept = chances[picked].astype("float64")[labels.ravel() != 1]
    if len(kept):
        actual = route.value(metrics.Perplexity(1, layout[1]), labels, laid_out(chances))
        assert actual == pytest.approx(1 / scipy.stats.gmean(np.maximum(kept, 1e-10)))


def test_log_loss_over_many_tiny_probabilities(route):
    chances = np.logspace(-300, 0, 5000).reshape(-1, 1)
    actual = route.value(metrics.CrossEntropy(0), np.zeros(5000), chances)
    assert actual == pytest.approx(-np.log(chances).mean(), rel=1e-12)


@given(seeds, counts, st.integers(1, 9), dtypes, dtypes)
def test_real_values(route, rng, count, width, label_type, pred_type):
    given = [(rng.rand(count, width) * 120).astype(dtype) for dtype in (label_type, pred_type)]
    y, p = (x.astype("float64") for x in given)
    cases = [
        (metrics.Loss(), p.mean()),
        (metrics.MAE(average="micro"), sk.mean_absolute_error(y, p)),
        (metrics.MSE(average="micro"), sk.mean_squared_error(y, p)),
        (metrics.RMSE(average="micro"), sk.mean_squared_error(y, p) ** 0.5),
        (metrics.R2(), sk.r2_score(y, p)),
        (
            metrics.PearsonCorrelation(average="micro"),
            scipy.stats.pearsonr(y.ravel(), p.ravel())[0],
        ),
    ]
    for metric, expected in cases:
        assert route.value(metric, *given, parts=2) == pytest.approx(expected, rel=1e-9), (
            metric.name
        )


@given(seeds, widths, floats, st.sampled_from([1, 2, 3.5]))
def test_vectors(route, rng, width, dtype, power):
    given = rng.randn(2, 5, width).astype(dtype)
    pairs = list(zip(*given.astype("float64")))
    cosine = np.mean([1 - scipy.spatial.distance.cosine(*pair) for pair in pairs])
    distance = np.mean([scipy.spatial.distance.minkowski(*pair, power) for pair in pairs])
    assert route.value(metrics.MeanCosineSimilarity(), *given) == pytest.approx(cosine)
    assert route.value(
        metrics.MeanCosineSimilarity(axis=0), *given.transpose(0, 2, 1)
    ) == pytest.approx(cosine)
    assert route.value(metrics.MeanPairwiseDistance(p=power), *given) == pytest.approx(distance)


@pytest.mark.filterwarnings("ignore:Metric .auc. may be off")
@given(seeds, counts, floats, st.sampled_from([16, 8192]), st.booleans(), st.booleans())
def test_auc_is_within_its_stated_bound(route, rng, count, dtype, bins, from_logits, two_columns):
    labels = np.arange(count) % 2
    logits = rng.randn(count) * rng.choice([0.1, 3, 20]) + labels
    scores = (logits if from_logits else scipy.special.expit(logits)).astype(dtype)
    given = (
        np.stack([0 * scores if from_logits else 1 - scores, scores], 1) if two_columns else scores
    )
    metric = route.feed(metrics.AUC(bins=bins, from_logits=from_logits), labels, given, parts=2)
    assert abs(metric.get()[1] - sk.roc_auc_score(labels, scores)) <= metric.error_bound + 1e-12


def test_the_default_auc_is_close_on_smooth_scores(route):
    labels = np.arange(20000) % 2
    metric = route.feed(metrics.AUC(), labels, scipy.special.expit(np.random.randn(20000) + labels))
    assert 0 < metric.error_bound < 5e-4


def test_every_float16_is_read_exactly(route):
    values = np.arange(2**16, dtype="uint16").view("float16")
    finite = values[np.isfinite(values)]
    assert route.value(metrics.MAE(), finite.astype("float64"), finite) == 0
    assert route.value(metrics.Loss(), [0], np.array([-np.inf], "float16")) == -np.inf


def test_a_large_mean_does_not_cancel_the_variance(route):
    y = np.random.randn(3000)
    p = y + np.random.randn(3000)
    shifted = y + 1e8, p + 1e8
    assert route.value(metrics.R2(), *shifted, parts=3) == pytest.approx(
        sk.r2_score(y, p), abs=1e-6
    )
    pooled = route.value(metrics.PearsonCorrelation(average="micro"), *shifted, parts=3)
    assert pooled == pytest.approx(np.corrcoef(y, p)[0, 1])


@pytest.mark.parametrize("count", [3, 700, 5000])
def test_constant_values_have_no_spread(route, count):
    constant, varied = np.full(count, 0.1), np.random.rand(count)
    assert route.value(metrics.R2(), constant, varied, parts=2) == 0
    assert route.value(metrics.R2(), constant, constant, parts=2) == 1
    assert np.isnan(route.value(metrics.PearsonCorrelation(), constant, varied))


def test_bool_bfloat16_and_an_array_without_axes(route):
    context, bfloat16 = route.contexts[0], np.dtype([("bfloat16", np.uint16)])
    cases = [
        (mx.np.array([True, False], bool).as_in_ctx(context), 0.5),
        (mx.nd.amp_cast(mx.nd.array([1.5, -300]), dtype=bfloat16).as_in_context(context), -149.25),
        (mx.np.array(3.0, ctx=context), 3),
    ]
    for array, mean in cases:
        metric = metrics.Loss()
        metric.update(None, array)
        assert metric.get()[1] == mean


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_an_input_large_enough_for_several_threads(route, dtype):
    scores = np.random.rand(701, 3001).astype(dtype)
    labels = np.where(np.arange(701) % 3, scores.argmax(axis=1), 5)
    assert (
        route.value(metrics.Accuracy(), labels, scores) == (scores.argmax(axis=1) == labels).mean()
    )


@pytest.mark.parametrize("odd", [0, 1e-40, 1e38, np.nan, np.inf])
@pytest.mark.parametrize("eps", [0, 1e-12])
def test_an_odd_score_among_many_ordinary_ones(route, odd, eps):
    rng = np.random.RandomState(0)
    labels, scores = rng.randint(3, size=2000), rng.rand(2000, 3).astype("float32")
    scores[[700, 1999]] = odd
    with np.errstate(divide="ignore"):
        expected = -np.log(scores[np.arange(2000), labels].astype("float64") + eps).mean()
    actual = route.value(metrics.CrossEntropy(eps), labels.astype("float32"), scores)
    np.testing.assert_allclose(actual, expected, rtol=1e-12)


def test_a_bad_value_after_many_ordinary_ones(route):
    labels, scores = np.zeros(2000, "float32"), np.full((2000, 2), 0.5, "float32")
    scores[-1] = -1e-20
    with pytest.warns(UserWarning, match="negative score"):
        route.value(metrics.CrossEntropy(), labels, scores)
    labels[[5, -2]] = 1, 2
    for metric in (metrics.CrossEntropy(), metrics.MCC()):
        with pytest.raises(ValueError, match="the label 2,"):
            route.value(metric, labels, np.abs(scores))
