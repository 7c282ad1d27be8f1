"""Random scripts give stock's weights, and the same again when they are broken and resumed."""

import random
from unittest import mock

import numpy as np
import pytest

from estimator import ValidationHandler
from estimator.data import _transforms

from random_scripts import SEEDS, Script
from support import Crash, CrashAt, assert_same_weights, call, ours, stock, stock_files, weights

every_seed = pytest.mark.parametrize("seed", SEEDS)


def outcome(script):
    measured = [*script.est.train_metrics, *script.est.val_metrics]
    return {
        "values": [metric.get()[1] for metric in measured],
        "files": stock_files(script.folder),
        "generators": (np.random.rand(), random.random()),
    }


@every_seed
def test_a_script_gives_what_stock_gives(seed, tmp_path, monkeypatch):
    theirs = Script(seed, stock, tmp_path / "stock", extras=False)
    print(theirs.choices)
    expected = outcome(theirs.fit())
    mine = Script(seed, ours, tmp_path / "ours", extras=False)
    paths = {name: mock.Mock(wraps=getattr(_transforms, name)) for name in ("_graph", "Rows")}
    for name, path in paths.items():
        monkeypatch.setattr(_transforms, name, path)
    actual = outcome(mine.fit())
    assert any(path.called for path in paths.values()) == (mine.layer == "images")
    assert paths["Rows"].called or mine.choices.get("image 2") != (2, 2, 3)
    assert_same_weights(theirs.est, mine.est)
    np.testing.assert_allclose(actual.pop("values"), expected.pop("values"), rtol=1e-5)
    assert actual == expected


@every_seed
def test_a_broken_run_ends_as_the_unbroken_one_does(seed, tmp_path):
    def script(folder):
        return Script(seed, ours, tmp_path / folder, extras=True)

    whole = script("whole")
    print(whole.choices)
    whole.fit()
    for steps in random.Random(seed).sample(range(1, 12), 2):
        try:
            script("broken").fit(CrashAt(steps))
        except Crash:
            continue
    resumed = script("broken").fit()
    assert_same_weights(whole.est, resumed.est)
    assert resumed.est.history._as_dict() == whole.est.history._as_dict()
    assert resumed.saver.best == whole.saver.best
    assert resumed.saver.best_checkpoints == whole.saver.best_checkpoints
    for each in (whole, resumed):
        each.est.load_checkpoint(each.folder, "best")
    assert_same_weights(whole.est, resumed.est)


@every_seed
def test_the_best_model_has_the_weights_that_earned_its_score(seed, tmp_path):
    script, by_value = Script(seed, ours, tmp_path, extras=True), {}
    print(script.choices)

    def note(est):
        saved = {k: x.mean(axis=0) for k, x in weights(est).items()}
        by_value.setdefault(script.monitor.get()[1], []).append(saved)

    validator = next(each for each in script.listed if isinstance(each, ValidationHandler))
    validator.event_handlers = [call("epoch_end", note)]
    script.fit()
    kept = {} if script.choices["average"] else script.saver.best_checkpoints
    for name, value in {"best": script.saver.best, **kept}.items():
        script.est.load_checkpoint(tmp_path, name)
        loaded = weights(script.est)
        assert any(
            all(np.allclose(loaded[key][0], x, atol=1e-6) for key, x in measured.items())
            for measured in by_value[value]
        )
