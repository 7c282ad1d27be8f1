import pytest

from support import build, loader, ours


@pytest.mark.parametrize(
    ("rate", "text"), [(1e-5, "1e-05"), (0.00025, "0.00025"), (0.001, "0.0010"), (0, "0.0000")]
)
def test_a_learning_rate_has_four_decimals_unless_they_lose_it(rate, text):
    est = build(settings={"learning_rate": rate})
    est.fit(loader(), epochs=1)
    assert est.lines[0].endswith(f"rate {text} ")
    assert est.lines[2].endswith(f"rate: {text}")


def test_validation_is_logged_under_its_epoch():
    est = build()
    est.fit(loader(), loader(), epochs=3)
    assert [line[:9] for line in est.lines if "validation" in line] == [
        f"[Epoch {n}]" for n in range(3)
    ]


def test_a_training_epoch_without_metrics_is_not_called_validation():
    est = build()
    est.fit(loader(), epochs=1, event_handlers=ours.LoggingHandler())
    assert est.lines[2:4] == [
        "[Epoch 0] Begin, current learning rate: 0.1000",
        "[Epoch 0] Finished in Ts",
    ]


def test_a_resumed_run_counts_on(tmp_path):
    for batches in (6, 8):
        est = build()
        saver = ours.CheckpointHandler(
            tmp_path, epoch_period=None, batch_period=2, resume_from_checkpoint=True
        )
        est.fit(loader(), batches=batches, event_handlers=[saver, ours.LoggingHandler(1)])
    assert [line[:30] for line in est.lines if "[Batch" in line] == [
        "[Epoch 1][Batch 2][Samples 56]",
        "[Epoch 1][Batch 3][Samples 64]",
    ]


def test_a_confusion_matrix_goes_to_the_history_and_not_to_the_log():
    est = build(train_metrics=[ours.metrics.ConfusionMatrix(), ours.metrics.Accuracy()])
    matrix = est.fit(loader(), epochs=1)["training confusion_matrix"][0]
    assert sum(map(sum, matrix)) == 32
    assert est.lines[3].startswith("[Epoch 0] Finished in Ts, training accuracy")


@pytest.mark.parametrize("interval", [0, -1, 1.5, "batch"])
def test_a_bad_interval_is_refused(interval):
    with pytest.raises(ValueError, match="log_interval"):
        ours.LoggingHandler(interval)
