"""What holds for every metric: MXNet's values, copies, merges and saved state."""

import copy
import inspect
import json
import pickle

import mxnet as mx
import numpy as np
import pytest

from estimator import metrics

from support import build, loader, mlp

pytestmark = pytest.mark.filterwarnings("ignore:Metric .* may be off")  # areas have few bins here


def classes(rng, count, width=5):
    return rng.randint(width, size=count).astype("float32"), rng.dirichlet(
        np.ones(width), count
    ).astype("float32")


def two_classes(rng, count):
    return classes(rng, count, 2)


def one_score(rng, count):
    labels, scores = two_classes(rng, count)
    return labels, scores[:, 1].copy()


def flags(rng, count):
    return (rng.rand(count, 5) < 0.4).astype("float32"), rng.rand(count, 5).astype("float32")


def reals(rng, count):
    labels = rng.randn(count, 3).astype("float32")
    return labels, labels + rng.rand(count, 3).astype("float32")


IN_MXNET = [
    ("Accuracy", {}, classes),
    ("TopKAccuracy", {"top_k": 3}, classes),
    ("F1", {}, two_classes),
    ("F1", {"average": "micro"}, two_classes),
    ("MCC", {}, two_classes),
    ("MCC", {"average": "micro"}, two_classes),
    ("PCC", {}, classes),
    ("Perplexity", {"ignore_label": None}, classes),
    ("Perplexity", {"ignore_label": 0}, classes),
    ("CrossEntropy", {"eps": 1e-3}, classes),
    ("NegativeLogLikelihood", {}, classes),
    ("MAE", {}, reals),
    ("MSE", {}, reals),
    ("RMSE", {}, reals),
    ("PearsonCorrelation", {}, reals),
    ("PearsonCorrelation", {"average": "micro"}, reals),
    ("Loss", {}, classes),
]
POOLED = [
    ("BinaryAccuracy", {"threshold": 0.4}, one_score),
    ("Precision", {}, one_score),
    ("Recall", {"average": "macro"}, classes),
    ("Fbeta", {"beta": 2, "average": "weighted"}, classes),
    ("ConfusionMatrix", {}, classes),
    ("AUC", {"bins": 64}, two_classes),
    ("Accuracy", {"ignore_label": 0}, classes),
    ("IoU", {"ignore_label": 0}, classes),
    ("Precision", {"multilabel": True, "average": None}, flags),
    ("Recall", {"multilabel": True, "average": "samples", "top_k": 2}, flags),
    ("AUC", {"multilabel": True, "average": "samples"}, flags),
    ("AveragePrecision", {"multilabel": True, "bins": 64}, flags),
    ("R2", {}, reals),
    ("MeanCosineSimilarity", {}, reals),
    ("MeanPairwiseDistance", {"p": 3}, reals),
    ("RMSE", {"average": "micro"}, reals),
]


def each(cases):
    ids = [f"{name}{list(options.values()) or ''}" for name, options, _ in cases]
    return pytest.mark.parametrize(("name", "options", "draw"), cases, ids=ids)


def batches(draw):
    rng = np.random.RandomState(0)
    return [draw(rng, count) for count in (33, 12, 20, 41)]


def fed(route, metric, data):
    for labels, preds in data:
        route.feed(metric, labels, preds, parts=2)
    return metric


def assert_alike(actual, expected):
    for read in ("get", "get_global"):
        (name, value), (expected_name, wanted) = getattr(actual, read)(), getattr(expected, read)()
        assert name == expected_name
        np.testing.assert_allclose(value, wanted, rtol=1e-6)
    assert (actual.num_inst, actual.global_num_inst) == (
        expected.num_inst,
        expected.global_num_inst,
    )


def test_the_cases_cover_every_metric():
    covered = {name for name, _, _ in IN_MXNET + POOLED}
    assert covered == set(metrics.__all__) - {"create", "CompositeEvalMetric"}


@each([case for case in IN_MXNET if case[:2] != ("PearsonCorrelation", {"average": "micro"})])
def test_values_counts_and_config_are_mxnets(route, name, options, draw):
    pair = [getattr(module, name)(**options) for module in (metrics, mx.metric)]
    assert isinstance(pair[0], type(pair[1]))
    assert pair[0].get_config() == pair[1].get_config()
    for index, batch in enumerate(batches(draw) * 2):
        for metric in pair:
            fed(route, metric, [batch])
            {2: metric.reset_local, 5: metric.reset}.get(index, lambda: None)()
        if index != 1:
            assert_alike(*pair)
    for attribute, expected in vars(pair[1]).items():
        actual = getattr(pair[0], attribute)
        if isinstance(expected, (int, float, np.number, np.ndarray)):
            np.testing.assert_allclose(actual, expected, rtol=1e-6, err_msg=attribute)
        elif hasattr(expected, "true_positives"):
            assert vars(actual) == vars(expected)


@each(IN_MXNET)
def test_the_constructor_is_mxnets(name, options, draw):
    mine, theirs = (inspect.signature(getattr(x, name)).parameters for x in (metrics, mx.metric))
    positional = [(p.name, p.default) for p in mine.values() if p.kind is not p.KEYWORD_ONLY]
    assert positional == [(p.name, p.default) for p in theirs.values()]


@each(IN_MXNET)
def test_mxnets_own_object_is_compiled_inside_the_estimator(name, options, draw, monkeypatch):
    labels, preds = batches(draw)[0]
    expected, metric = (getattr(mx.metric, name)(**options) for _ in range(2))
    loss = mx.gluon.loss.L2Loss() if draw is reals else None
    est = build(net=mlp(), val_net=mx.gluon.nn.Lambda(lambda x: x), loss=loss, val_metrics=metric)
    given = mx.nd.array(preds), mx.nd.array(labels)
    expected.update([given[1]], [est.loss(*given) if name == "Loss" else given[0]])
    expected.name = metric.name
    monkeypatch.setattr(type(metric), "update", None)
    est.evaluate(loader(preds, labels, batch_size=64))
    assert type(metric) is type(expected)
    assert_alike(metric, expected)


@each(POOLED)
def test_batch_size_does_not_change_a_pooled_metric(route, name, options, draw):
    data = batches(draw)
    whole = route.feed(getattr(metrics, name)(**options), *map(np.concatenate, zip(*data)))
    assert_alike(fed(route, getattr(metrics, name)(**options), data), whole)


@each(IN_MXNET + POOLED)
class TestEveryMetric:
    def test_merging_equals_one_metric_given_everything(self, route, name, options, draw):
        data = batches(draw)
        first, second, empty, whole = (getattr(metrics, name)(**options) for _ in range(4))
        fed(route, first, data[:1]).merge(fed(route, second, data[1:])).merge(empty)
        assert_alike(first, fed(route, whole, data))
        assert_alike(empty.merge(whole), whole)

    @pytest.mark.parametrize("how", ["pickle", "deepcopy", "state_dict"])
    def test_a_copy_made_with_work_queued_goes_on_alone(self, route, name, options, draw, how):
        data = batches(draw)
        original, duplicate, whole, half = (getattr(metrics, name)(**options) for _ in range(4))
        fed(route, original, data[:2])
        if how == "state_dict":
            fed(route, duplicate, data[3:]).load_state_dict(
                json.loads(json.dumps(original.state_dict()))
            )
        else:
            duplicate = (
                copy.deepcopy(original)
                if how == "deepcopy"
                else pickle.loads(pickle.dumps(original))
            )
        assert_alike(fed(route, duplicate, data[2:]), fed(route, whole, data))
        assert_alike(original, fed(route, half, data[:2]))

    def test_reads_and_local_resets_change_no_bit_of_the_whole(self, route, name, options, draw):
        rng = np.random.RandomState(1)
        data = [draw(rng, count) for count in rng.randint(8, 40, 12)]
        broken, whole, rest = (getattr(metrics, name)(**options) for _ in range(3))
        for start in range(0, 9, 3):
            fed(route, broken, data[start : start + 3]).reset_local()
        fed(route, broken, data[9:])
        np.testing.assert_array_equal(broken.get_global()[1], fed(route, whole, data).get()[1])
        np.testing.assert_array_equal(broken.get()[1], fed(route, rest, data[9:]).get()[1])

    def test_reset_forgets_queued_work(self, route, name, options, draw):
        data = batches(draw)
        metric, expected = (getattr(metrics, name)(**options) for _ in range(2))
        fed(route, metric, data).reset()
        assert np.isnan(metric.get()[1])
        assert_alike(fed(route, metric, data[:1]), fed(route, expected, data[:1]))

    def test_an_empty_batch_changes_nothing(self, route, name, options, draw):
        labels, preds = batches(draw)[0]
        metric, expected = (
            route.feed(getattr(metrics, name)(**options), labels, preds) for _ in range(2)
        )
        metric.update(labels[:0], preds[:0])
        metric.update([], [])
        assert_alike(route.feed(metric, labels[:0], preds[:0]), expected)

    def test_numpy_and_mx_np_arrays_work(self, route, name, options, draw):
        labels, preds = batches(draw)[0]
        expected = route.feed(getattr(metrics, name)(**options), labels, preds)
        forms = [
            np.asfortranarray,
            lambda x: x.astype(">f8"),
            lambda x: route.array(x).as_np_ndarray(),
        ]
        for form in forms:
            metric = getattr(metrics, name)(**options)
            metric.update(form(labels), form(preds))
            assert_alike(metric, expected)

    @pytest.mark.operators
    def test_sparse_arrays_work(self, route, name, options, draw):
        given = batches(draw)[0]
        metric, expected = (getattr(metrics, name)(**options) for _ in range(2))
        metric.update(*(route.array(x).tostype("csr" if x.ndim == 2 else "default") for x in given))
        assert_alike(metric, route.feed(expected, *given))

    def test_it_works_in_numpy_mode_and_while_recording(self, route, name, options, draw):
        labels, preds = batches(draw)[0]
        expected, metric = (getattr(metrics, name)(**options) for _ in range(2))
        route.feed(expected, labels[:7], preds[:7])
        with mx.np_shape(True), mx.util.np_array(True), mx.autograd.record():
            metric.update(*(route.array(x[:7]).as_np_ndarray() for x in (labels, preds)))
            assert_alike(metric, expected)

    def test_a_wrong_shape_raises_at_update_and_adds_nothing(self, route, name, options, draw):
        labels, preds = (route.array(x) for x in batches(draw)[0])
        metric = getattr(metrics, name)(**options)
        wrong = [preds, "text"] if name == "Loss" else [preds, preds[:5]]
        with pytest.raises(ValueError, match="does not match shape|array of numbers"):
            metric.update([labels, labels], wrong)
        assert metric.num_inst == 0

    def test_create_rebuilds_it_from_its_config(self, name, options, draw):
        config = getattr(metrics, name)(**options).get_config()
        rebuilt = metrics.create(json.dumps({**config, **options}))
        assert type(rebuilt) is getattr(metrics, name)
        assert rebuilt._identity() == getattr(metrics, name)(**options)._identity()


@each(POOLED[:-1])
def test_the_config_holds_every_new_setting(name, options, draw):
    assert getattr(metrics, name)(**options).get_config().items() >= options.items()


def test_pooled_correlation_is_mxnets(route):
    pair = [module.PearsonCorrelation(average="micro") for module in (metrics, mx.metric)]
    values = [fed(route, metric, batches(reals)).get()[1] for metric in pair]
    assert values[0] == pytest.approx(values[1], rel=1e-9)


def test_metrics_of_another_kind_do_not_merge_or_load():
    with pytest.raises(ValueError, match="Cannot merge TopKAccuracy.*top_k=3.* into .*top_k=2"):
        metrics.TopKAccuracy(2).merge(metrics.TopKAccuracy(3))
    with pytest.raises(ValueError, match="same kind"):
        metrics.PCC().load_state_dict(metrics.Accuracy().state_dict())


def test_composites_hold_compiled_metrics(route):
    labels, preds = batches(classes)[0]
    group = metrics.create(["acc", "confusion_matrix", mx.metric.CrossEntropy()])
    assert type(group.metrics[0]) is metrics.Accuracy
    other = metrics.create(["acc", "confusion_matrix", "ce"])
    other.load_state_dict(route.feed(group, labels, preds).state_dict())
    names, values = other.merge(group).get()
    assert names == ["accuracy", "confusion_matrix", "cross-entropy"]
    assert (values[0], values[1].sum()) == ((preds.argmax(1) == labels).mean(), 66)
    in_mxnets = mx.metric.CompositeEvalMetric([metrics.Accuracy(), metrics.Recall(average="micro")])
    assert route.value(in_mxnets, labels, preds) == [values[0]] * 2


def test_a_subclass_may_assign_the_counts(route):
    class Offset(metrics.Accuracy):
        def update(self, labels, preds):
            super().update(labels, preds)
            self.sum_metric += 1
            self.num_inst = 8

    assert route.value(Offset(), [0, 1], [[1, 0], [1, 0]]) == 2 / 8


def test_a_setting_changed_between_updates_takes_effect(route):
    metric = route.feed(metrics.TopKAccuracy(2), [0], [[0, 1, 2]])
    metric.top_k = 3
    assert route.value(metric, [0], [[0, 1, 2]]) == 0.5
