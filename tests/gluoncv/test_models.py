"""GluonCV's own models, losses, transforms and metrics, against loops written by hand."""

import json
import re

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon, nd

from estimator import (
    Batches,
    BatchProcessor,
    CheckpointHandler,
    EarlyStoppingHandler,
    LoggingHandler,
    ValidationHandler,
)
from estimator._mxnet.arrays import arrays_in

from gluoncv_models import CLASSES, FCN, SSD, YOLO, SegmentationMetric, VOC07MApMetric, zoo
from launching import launch
from support import ROOT, Crash, CrashAt, assert_same_weights, cpus, gpus, output_of

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning:gluoncv", "ignore:Cannot decide type"
)
ON_GPUS = [pytest.mark.gpu, pytest.mark.operators]
DEVICES = [(cpus, 1), (cpus, 2), *(pytest.param(gpus, n, marks=ON_GPUS) for n in (1, 2))]
tasks = pytest.mark.parametrize("task", [SSD, YOLO, FCN])


@tasks
@pytest.mark.parametrize(("devices", "count"), DEVICES)
def test_a_run_matches_a_loop_written_by_hand(task, devices, count):
    epochs = 6 if devices is cpus else 3
    by_hand = task(devices(count))
    scores = by_hand.by_hand(epochs)
    ours = task(devices(count))
    history = ours.estimator().fit(ours.train, ours.val, epochs=epochs)
    assert_same_weights(ours.net, by_hand.net)
    assert list(history[task.monitor]) == pytest.approx(scores)
    assert max(scores) > 0


@tasks
@pytest.mark.parametrize(("devices", "count"), DEVICES[1::2])
def test_a_resume_in_mid_epoch_is_exact(task, devices, count, tmp_path, monkeypatch):
    monkeypatch.setenv("MXNET_ENFORCE_DETERMINISM", "1")
    monkeypatch.setenv("MXNET_CUDNN_AUTOTUNE_DEFAULT", "0")

    def run(folder, *handlers):
        made = task(
            devices(count), task is YOLO and devices is cpus, static_alloc=True, static_shape=True
        )
        est = made.estimator(seed=0)
        saver = CheckpointHandler(
            tmp_path / folder,
            monitor=task.monitor,
            save_best=True,
            batch_period=2,
            resume_from_checkpoint=True,
        )
        stopper = EarlyStoppingHandler(task.monitor, patience=5)
        est.fit(made.train, made.val, epochs=3, event_handlers=[saver, stopper, *handlers])
        return est

    with pytest.raises(Crash):
        run("broken", CrashAt(5))
    resumed, whole = run("broken"), run("whole")
    assert_same_weights(resumed, whole)
    assert resumed.history[task.monitor] == whole.history[task.monitor]


@tasks
def test_the_metric_stops_a_run_and_chooses_its_best_model(task, tmp_path):
    scores = task(cpus(1)).by_hand(12)
    last = next(i for i in range(1, 12) if scores[i] <= max(scores[:i]) + 0.05)
    made = task(cpus(1))
    est = made.estimator()
    handlers = [
        EarlyStoppingHandler(task.monitor, min_delta=0.05, patience=1),
        CheckpointHandler(tmp_path, monitor=task.monitor, save_best=True),
    ]
    history = est.fit(made.train, made.val, epochs=12, event_handlers=handlers)
    assert list(history[task.monitor]) == pytest.approx(scores[: last + 1])
    est.load_checkpoint(tmp_path, "best")
    assert est.evaluate(made.val)[task.monitor] == pytest.approx(max(scores[: last + 1]))


@pytest.mark.parametrize("task", [SSD, YOLO])
@pytest.mark.parametrize("has_val_processor", [True, False])
def test_predict_and_export_give_detections(task, has_val_processor, tmp_path):
    made = task(cpus(1))
    est = made.estimator(**({} if has_val_processor else {"val_batch_processor": None}))
    est.fit(made.train, epochs=3)
    images = next(iter(made.val))[0].copyto(mx.cpu())
    graph, values = est.export(tmp_path / "model")
    exported = gluon.SymbolBlock.imports(graph, ["data"], values)(images)
    predicted = est.predict(images, batch_size=8)
    made.net.hybridize(False)
    expected = made.net(images)
    assert [x.shape[2] for x in expected] == [1, 1, 4]
    for found in (exported, predicted):
        for one, other in zip(found, expected):
            np.testing.assert_allclose(one.asnumpy(), other.asnumpy(), atol=1e-3)


@pytest.mark.parametrize("task", [SSD, YOLO])
def test_a_detector_goes_to_onnx_with_its_suppression(task, tmp_path):
    made = task(cpus(1))
    est = made.estimator()
    est.fit(made.train, epochs=3)
    images = next(iter(made.val))[0].asnumpy()
    path = est.export_onnx(tmp_path / "model.onnx", example=images[:2])
    found = pytest.importorskip("onnxruntime").InferenceSession(path).run(None, {"data": images})
    made.net.hybridize(False)
    for one, other in zip(found, made.net(nd.array(images))):
        np.testing.assert_allclose(one, other.asnumpy(), atol=1e-3, rtol=1e-3)


def test_a_detector_of_the_zoo_trains_validates_and_trains_on():
    class FromZoo(YOLO):
        def make_net(self):
            return zoo.yolo3_mobilenet0_25_custom(CLASSES, pretrained_base=False)

    made = FromZoo(cpus(1))
    est = made.estimator()
    validation = ValidationHandler(made.val, est.evaluate, batch_period=1, epoch_period=None)
    history = est.fit(made.train, batches=2, event_handlers=[validation])
    assert len(history[made.monitor]) == 2
    assert [x.shape[2] for x in arrays_in(est.predict(made.val))] == [1, 1, 4]


def test_with_class_names_a_monitor_of_the_metric_watches_the_mean(tmp_path):
    made, metric = SSD(cpus(1)), VOC07MApMetric(class_names=CLASSES)
    est = made.estimator(val_metrics=metric)
    stopper = EarlyStoppingHandler(metric, patience=9)
    history = est.fit(made.train, made.val, epochs=4, event_handlers=[stopper])
    assert stopper.best == max(history["validation mAP"]) != max(history["validation red"])
    made.net.hybridize()
    expected = made.score_by_hand(VOC07MApMetric(class_names=CLASSES))
    assert [history[f"validation {x}"][-1] for x in (*CLASSES, "mAP")] == pytest.approx(expected)


@tasks
def test_a_metric_that_was_never_fed_is_not_logged_or_recorded(task):
    made = task(cpus(1))
    est = made.estimator()
    log = LoggingHandler(1, [*est.train_metrics, *est.val_metrics])
    assert not est.fit(made.train, epochs=1, event_handlers=[log]).get(task.monitor)
    assert not any("validation" in line for line in est.logger.handlers[0].lines)


def test_a_segmentation_metric_is_copied_for_validation_and_for_a_test_set():
    made = FCN(cpus(1))
    est = made.estimator(train_metrics=SegmentationMetric(3), val_metrics=None)
    test = ValidationHandler(made.val, est.evaluate, name="test")
    history = est.fit(made.train, made.val, epochs=2, event_handlers=[test])
    expected = made.score_by_hand()
    for role in ("validation", "test"):
        assert history[f"{role} pixAcc & mIoU.1"][-1] == pytest.approx(expected)
    assert history["training pixAcc & mIoU.1"][-1] > 0


def test_a_subclass_with_its_own_update_is_fed_as_any_metric_is():
    class Clipped(VOC07MApMetric):
        def update(self, labels, preds):
            for y, (ids, scores, boxes) in zip(labels, preds):
                super().update(boxes.clip(0, 1), ids, scores, y[:, :, :4], y[:, :, 4], y[:, :, 5])

    made = SSD(cpus(1))
    est = made.estimator(val_metrics=[Clipped(), VOC07MApMetric()])
    history = est.fit(made.train, made.val, epochs=4)
    assert history[made.monitor][-1] == 0 < history[f"{made.monitor} (2)"][-1]


def test_what_a_metric_cannot_read_is_refused():
    made = SSD(cpus(1))
    with pytest.raises(ValueError, match="as val_metrics, and not as train_metrics"):
        made.estimator(train_metrics=VOC07MApMetric()).fit(made.train, epochs=1)
    with pytest.raises(ValueError, match="needs one label"):
        made.estimator(val_batch_processor=BatchProcessor(labels=0)).evaluate(made.val)
    with pytest.raises(ValueError, match="branch for inference"):
        made.estimator(val_loss=None).evaluate(made.val)


def test_masks_of_another_size_are_left_out_with_a_warning():
    made = FCN(cpus(1))
    est = made.estimator(val_loss=lambda *_: None)
    images, masks = next(iter(made.val))
    wrong = images, masks[:, ::2, ::2]
    stopping = EarlyStoppingHandler(made.monitor, mode="max")
    with pytest.warns(UserWarning, match="Give the net and the masks the same size"):
        history = est.fit(made.train, Batches([wrong]), epochs=1, event_handlers=[stopping])
        mixed = est.evaluate(Batches([wrong, (images, masks), wrong]))
    assert list(history[made.monitor]) == [0]
    expected = SegmentationMetric(3)
    expected.update(masks, est.predict(images, batch_size=len(images))[0])
    assert (mixed["validation pixAcc"], mixed[made.monitor]) == expected.get()
    assert expected.get()[1] > 0


@pytest.mark.parametrize("task", ["SSD", "FCN"])
def test_several_workers_measure_the_whole_of_the_validation_data(task, tmp_path):
    status, output = launch("dist_sync", 2, ROOT / "tests/gluoncv/worker.py", tmp_path, task)
    assert status == 0, output
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert first[0] == second[0] > 0
    assert first[0] == pytest.approx(first[1])


@pytest.mark.parametrize("page", ["detection", "segmentation"])
def test_the_scripts_of_the_manual_run(page, tmp_path):
    text = (ROOT / f"docs/how-to/{page}.md").read_text()
    script = re.findall(r"^```py\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert script
    (tmp_path / "page.py").write_text("\n".join([*script, "print('ran to the end')"]))
    assert output_of("page.py", cwd=tmp_path).endswith("ran to the end\n")
