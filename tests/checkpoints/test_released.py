"""What release f7a449c stored of every kind of handler, sampler and metric still opens, whole."""

import json
import runpy
import shutil
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest

from estimator import History
from estimator.description import describe, rebuild

from support import Crash, CrashAt, mlp, weights

RELEASED = Path(__file__).with_name("format1_states")
runs = runpy.run_path(str(Path(__file__).with_name("released_runs.py")))
# Its AUC has 16 bins, and its binary accuracy is given raw outputs.
pytestmark = pytest.mark.filterwarnings("ignore:Metric .* (may be off|was given a score outside)")
every_run = pytest.mark.parametrize("name", runs["RUNS"])


def assert_same_history(actual, expected):
    assert list(actual) == list(expected)
    for key, series in expected.items():
        assert actual[key].batches == series.batches
        np.testing.assert_allclose(actual[key], series, rtol=1e-4, atol=1e-6, err_msg=key)


@every_run
def test_a_released_checkpoint_ends_as_the_unbroken_run_did(name, tmp_path):
    shutil.copytree(RELEASED / name, tmp_path, dirs_exist_ok=True)
    est, _ = runs["fit"](name, tmp_path)
    assert any("resumed from epoch 2 batch 11" in line for line in est.lines)
    assert_same_history(est.history, History.from_json(tmp_path / "unbroken.json"))
    assert_same_history(est.history, History.from_csv(tmp_path / "unbroken.csv"))
    for key, expected in np.load(tmp_path / "unbroken.npz").items():
        np.testing.assert_allclose(weights(est)[key].mean(axis=0), expected, atol=1e-5)


def keys_of(value, path=""):
    if isinstance(value, dict) and value.get("$") == "numpy":  # where format 1 may have a list
        return {path}
    if isinstance(value, dict):
        return {x for key, item in value.items() for x in keys_of(item, f"{path}/{key}")}
    return {x for item in value for x in keys_of(item, path)} if isinstance(value, list) else {path}


@every_run
def test_the_same_names_are_written_today(name, tmp_path):
    with pytest.raises(Crash):
        runs["fit"](name, tmp_path, CrashAt(runs["BROKEN_AFTER"]))
    today, released = (
        json.loads((folder / "model-epoch2batch11.manifest.json").read_text())
        for folder in (tmp_path, RELEASED / name)
    )
    migrated = ("/workers/data/", "/workers/samplers/", "/score/")  # that score was a stale one
    assert {key for key in keys_of(released) if not key.startswith(migrated)} <= keys_of(today)


def test_a_released_description_is_rebuilt():
    text = (RELEASED / "classifier/description.json").read_text()
    gaps = json.loads(text)["not_described"]
    supply = {path: mx.metric.create(lambda *_: 0, name="custom(mean label)") for path in gaps}
    logged = json.loads(text)["handlers"][-1]["arguments"]["metrics"][-1]["metric"]
    supply[min(gaps)].name = logged
    est, listed = rebuild(text, mlp(True, True), mx.gluon.loss.SoftmaxCELoss(), supply=supply)
    assert json.loads(describe(est, listed))["handlers"] == json.loads(text)["handlers"]
