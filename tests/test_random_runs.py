"""Random scripts give stock's weights, and the same again when they are broken and resumed."""

import random
from collections import Counter

import numpy as np
import pytest

from estimator import ValidationHandler
from estimator._step.fast import _driver, bound, update_rules
from estimator.data import _array_batches, _transforms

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


class Spy:
    """Notes the name of a path as the real object takes it."""

    def __init__(self, real, method, name, taken):
        self.real, self.method, self.name, self.taken = real, method, name, taken

    def __getattr__(self, attribute):
        if attribute == self.method:
            self.taken[self.name] += 1
        return getattr(self.real, attribute)


def paths_taken(monkeypatch):
    taken = Counter()

    def spy_on(module, kind, method, name):
        make = getattr(module, kind)
        monkeypatch.setattr(module, kind, lambda *x: Spy(make(*x), method, name(*x), taken))

    spy_on(_array_batches, "Rows", "take", lambda field: "gather")
    spy_on(_array_batches, "Rows", "checksums", lambda field: "worker processes")
    spy_on(_transforms, "Rows", "look_up", lambda field: "table")
    spy_on(bound, "BoundGraph", "run", lambda _, __, trained: "step" if trained else "evaluation")
    spy_on(update_rules, "Updates", "push", lambda operator, _: operator)
    transformed = _array_batches.transformed
    monkeypatch.setattr(
        _array_batches, "transformed", lambda *x: taken.update(["transforms"]) or transformed(*x)
    )
    return taken


def test_the_seeds_reach_every_path(tmp_path):
    scripts = (Script(seed, ours, tmp_path, extras=False) for seed in SEEDS[:120])
    expected = {path for script in scripts for path in script.paths()}
    data = {"gather", "worker processes", "table", "transforms"}
    assert expected == {*data, "step", "evaluation", *_driver.FORMULAS}


@every_seed
def test_a_script_gives_what_stock_gives(seed, tmp_path, monkeypatch):
    theirs = Script(seed, stock, tmp_path / "stock", extras=False)
    print(theirs.choices)
    expected = outcome(theirs.fit())
    mine = Script(seed, ours, tmp_path / "ours", extras=False)
    taken = paths_taken(monkeypatch)
    actual = outcome(mine.fit())
    for path in mine.paths():  # more often than the checks of its first use would
        assert taken[path] > (4 if path in _driver.FORMULAS else len(mine.contexts)), path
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
