"""A real process is killed at random moments. `make kills` does it 200 times."""

import collections
import contextlib
import os
import random
import signal
import subprocess
import sys
import time

import pytest

from support import environment

KILLS = int(os.environ.get("KILLS", "4"))
JOB = """
import hashlib, sys
import estimator, support
folder, mode = sys.argv[1:]
net = support.mlp(dropout=True, batch_norm=True, hybrid=True)
est = support.build(net=net, contexts=2, optimizer="adam", seed=1)
handlers = [
    estimator.CheckpointHandler(
        folder, "m", "training loss", save_best=True, batch_period=1, max_checkpoints=1,
        resume_from_checkpoint=True,
    ),
    estimator.GradientUpdateHandler(accumulate=2),
]
if mode != "background":
    handlers.append(support.call("batch_end", lambda est, **_: None))
if mode == "forking":
    def fork(est):
        est.workers = support.loader(num_workers=1)
        print("forked", flush=True)
        sys.stdin.read()
    handlers.append(support.call("epoch_end", fork))
train, validation = support.loader(shuffle=True, batch_size=6), support.loader()
print("ready", flush=True)
history = est.fit(train, validation, 6, handlers)
state = [x.tobytes() for x in support.weights(est).values()], history
best = open(f"{folder}/m-best.params", "rb").read()
print(hashlib.sha256(repr((state, best)).encode()).hexdigest(), flush=True)
"""


@contextlib.contextmanager
def started(folder, mode):
    command = [sys.executable, "-c", JOB, str(folder), mode]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        command, env=environment(), text=True, start_new_session=True, **pipes
    ) as child:
        try:
            assert child.stdout.readline() == "ready\n", child.stderr.read()
            yield child
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)


def finished(folder, mode):
    with started(folder, mode) as child:
        begun = time.monotonic()
        digest = child.stdout.readline()
        assert digest, child.stderr.read()
        return digest, time.monotonic() - begun


@pytest.mark.parametrize("mode", ["background", "watched"])
def test_random_kills_end_on_the_unbroken_runs_weights(tmp_path, mode):
    expected, seconds = finished(tmp_path / "unbroken", mode)
    rng, tally = random.Random(0), collections.Counter()
    while tally["kills"] < KILLS // 2:
        folder = tmp_path / str(tally["jobs"])
        for _ in range(min(4, KILLS // 2 - tally["kills"])):
            with started(folder, mode) as child:
                time.sleep(rng.uniform(0, seconds / 3))
                child.kill()
                output, errors = child.communicate()
            assert "Traceback" not in errors
            tally["kills"] += not output
            tally["during a save"] += not output and any(folder.glob("*.tmp"))
        assert finished(folder, mode)[0] == expected
        tally["jobs"] += 1
    print(f"\n{mode}: {dict(tally)}; every job ended on the unbroken run's weights")


def test_a_live_run_holds_the_lock_and_a_killed_ones_workers_do_not(tmp_path):
    with started(tmp_path, "forking") as child:
        assert child.stdout.readline() == "forked\n"
        with started(tmp_path, "watched") as second:
            assert "Another run is saving checkpoints" in second.communicate()[1]
        child.kill()
        child.wait()
        assert finished(tmp_path, "watched")[0]
