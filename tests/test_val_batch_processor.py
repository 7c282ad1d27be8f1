"""Validation and prediction read their own fields, where an estimator has a processor for them."""

import numpy as np
import pytest
from mxnet import gluon, nd

from estimator import Batches, BatchProcessor, CheckpointHandler, LoggingHandler
from estimator.description import describe, rebuild

from support import Crash, CrashAt, arrays, assert_same_weights, build, loader, mlp, ours

X, Y = arrays()


def keyed():
    return Batches([{"y": nd.array(Y[i : i + 8]), "x": nd.array(X[i : i + 8])} for i in (0, 8)])


def by_key():
    return BatchProcessor(inputs="x", labels="y")


@pytest.mark.parametrize("contexts", [1, 3])
def test_a_run_is_as_if_validation_had_the_fields_of_training(contexts):
    plain = build(contexts=contexts)
    expected = plain.fit(loader(), loader(X[:16], Y[:16]), epochs=2)
    est = build(contexts=contexts, val_batch_processor=by_key())
    history = est.fit(loader(), keyed(), epochs=2)
    assert_same_weights(est, plain)
    for name in ("validation loss", "validation accuracy"):
        assert history[name] == expected[name]
    wanted = plain.net(nd.array(X[:16])).asnumpy()
    np.testing.assert_allclose(est.predict(keyed()).asnumpy(), wanted, atol=1e-6)
    assert next(est.predict_batches(keyed())).label.asnumpy().tolist() == Y[:8].tolist()


def test_arrays_are_cast_for_the_fields_that_validation_reads():
    est = build(val_batch_processor=BatchProcessor(inputs=1, labels=0))
    pixels = (X * 10).astype("int64")
    history = est.fit((pixels, Y), (Y, pixels), epochs=1, batch_size=8)
    expected = est.loss(est.net(nd.array(pixels)), nd.array(Y)).mean().asscalar()
    assert history["validation loss"] == [pytest.approx(expected)]


def test_the_log_counts_the_samples_of_validation():
    est = build(val_batch_processor=BatchProcessor(inputs=1, labels=2))
    batches = Batches([(nd.zeros(1), nd.array(X[:8]), nd.array(Y[:8]))])
    est.evaluate(batches, event_handlers=[LoggingHandler(log_interval=1)])
    assert any("[Samples 8]" in line for line in est.lines)


def test_a_deferred_net_finds_its_shapes_by_the_fields_of_training():
    batch = nd.array(X), nd.array(Y)
    expected = build().gradients(batch)
    for name, gradient in build(val_batch_processor=by_key()).gradients(batch).items():
        np.testing.assert_array_equal(gradient.asnumpy(), expected[name].asnumpy())


class Counting:
    """No `BatchProcessor`, and with no `fit_batch`."""

    count = 0

    def evaluate_batch(self, estimator, batch, batch_axis=0):
        self.count += 1
        return by_key().evaluate_batch(estimator, batch, batch_axis)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_its_state_is_resumed(tmp_path):
    def run(*handlers):
        est = build(val_batch_processor=Counting())
        saver = CheckpointHandler(tmp_path, resume_from_checkpoint=True)
        est.fit(loader(), keyed(), epochs=3, event_handlers=[saver, *handlers])
        return est

    with pytest.raises(Crash):
        run(CrashAt(9))
    assert run().val_batch_processor.count == 3 * 2


def test_rebuild_takes_it():
    loss = gluon.loss.SoftmaxCrossEntropyLoss()
    est, _ = rebuild(describe(build()), mlp(), loss, val_batch_processor=by_key())
    assert len(est.fit(loader(), keyed(), epochs=1)["validation loss"]) == 1


def test_an_older_subclass_keeps_the_name_for_itself():
    class Older(ours.Estimator):
        def __init__(self, *args, **options):
            self.val_batch_processor = "mine"
            super().__init__(*args, **options)

    est = build(cls=Older)
    assert est.evaluate(loader()) == build().evaluate(loader())
    assert est.val_batch_processor == "mine"


@pytest.mark.parametrize("given", [BatchProcessor, "x", 0])
def test_what_is_no_processor_is_refused(given):
    with pytest.raises(ValueError, match="val_batch_processor must be an object with"):
        build(val_batch_processor=given)


@pytest.mark.parametrize("contexts", [1, 3])
def test_a_validation_loss_may_return_none(contexts):
    expected = build(contexts=contexts).fit(loader(), loader(), epochs=2)
    est = build(contexts=contexts, val_loss=lambda *_: None)
    history = est.fit(loader(), loader(), epochs=2)
    assert history["validation accuracy"] == expected["validation accuracy"]
    assert history["validation loss"] == []
    assert next(est.predict_batches(loader())).loss is None


def test_class_weights_for_validation_draw_a_warning_and_change_nothing():
    weighted = BatchProcessor(class_weight=[1, 2, 5])
    with pytest.warns(UserWarning, match="class_weight, which has no effect.*sample_weight="):
        est = build(val_batch_processor=weighted)
    assert est.evaluate(loader()) == pytest.approx(build().evaluate(loader()))
    build(batch_processor=weighted, val_batch_processor=weighted)  # here it serves training
