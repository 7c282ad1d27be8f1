"""What the benchmarks share: interleaved timing, tables and targets."""

import argparse
import platform
import re
import statistics
import sys
from pathlib import Path

import estimator

import mxnet as mx
import numpy as np


def parser(description):
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--context", choices=["cpu", "gpu"], default="cpu")
    result.add_argument("--rounds", type=int, default=7, help="interleaved rounds; medians count")
    return result


def context_of(options):
    if options.context == "gpu" and not mx.context.num_gpus():
        sys.exit(
            "MXNet finds no GPU. Install its GPU build (make bench MXNET=cu117), or drop --context."
        )
    return mx.Context(options.context)


def describe_machine(context):
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    print(
        f"{len(names)} x {names[0] if names else platform.machine()}, {context}, "
        f"kernels {estimator._metrics.instruction_set()}, Python {platform.python_version()}, "
        f"MXNet {mx.__version__}, numpy {np.__version__}\n"
    )


def interleaved(timers, rounds):
    """The median of each timer. They take turns, so that a noisy moment strikes all alike."""
    samples = {name: [] for name in timers}
    for _ in range(rounds + 1):
        for name, timer in timers.items():
            samples[name].append(timer())
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells):
    row(*cells)
    row(*["---"] * len(cells))


class Targets:
    def __init__(self):
        self.missed = []

    def check(self, met, description):
        if not met:
            self.missed.append(description)

    def finish(self):
        print("\n" + ("\n".join(f"MISSED: {each}" for each in self.missed) or "All targets met."))
        sys.exit(bool(self.missed))
