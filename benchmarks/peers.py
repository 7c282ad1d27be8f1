"""Whole runs of the MLPs beside Keras on JAX, Ignite and Lightning, where they are installed.

They need a newer numpy than MXNet takes, so each runs in a process of its own, under --python.
"""

import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import common
import fit

PEERS = ("Keras on JAX", "Ignite", "Lightning")
HIDDEN = {"MLP 64-64-10": 64, "MLP 784-128-10": 128, "MLP 64-64-1000, top-5": 64}


def peer_timer(python, peer, model, processes):
    """Its version, which is empty if it is not installed, and its timer."""
    _, (width,), classes, batch, batches = fit.MODELS[model]
    sizes = json.dumps([width, HIDDEN[model], classes, batch, batches, "top-5" in model])
    command = [python, str(Path(__file__).with_name("peer_runs.py")), peer, sizes]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = processes.enter_context(subprocess.Popen(command, **pipes))
    version = process.stdout.readline().strip()

    def microseconds_a_batch():
        print(file=process.stdin, flush=True)
        return float(process.stdout.readline())

    return version, microseconds_a_batch


def draw(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 2.6), layout="constrained")
    colours = {"estimator": "#0072b2", "MXNet": "#d55e00"}
    for axes, (model, times) in zip(figure.subplots(1, len(results), sharey=True), results.items()):
        bars = axes.barh(
            list(times), list(times.values()), color=[colours.get(x, "#999999") for x in times]
        )
        axes.bar_label(bars, [f"{time:,.0f}" for time in times.values()], padding=3)
        axes.set(title=model, xticks=[], xlim=(0, 1.3 * max(times.values())))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.invert_yaxis()
    figure.supxlabel("microseconds a batch of training on the CPU (lower is better)", size=10)
    figure.savefig(path, dpi=110)


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--python", default=sys.executable, help="the one that has the peers")
    parser.add_argument("--chart", help="draw the times into this file, if any peer is installed")
    options = parser.parse_args()
    context, targets, results, versions = common.context_of(options), common.Targets(), {}, {}
    common.describe_machine(context)
    packages = {"estimator": fit.estimator, "MXNet": fit.stock}
    common.header("Model", *packages, *PEERS)
    for model in HIDDEN:
        timers = {who: fit.Job(x, context, model).timer("fit") for who, x in packages.items()}
        with ExitStack() as processes:
            for peer in PEERS if options.context == "cpu" else ():
                version, timer = peer_timer(options.python, peer, model, processes)
                if version:
                    versions[peer], timers[peer] = version, timer
            times = results[model] = common.interleaved(timers, options.rounds)
        common.row(model, *(f"{times[x]:,.0f}" if x in times else "" for x in (*packages, *PEERS)))
        targets.check(min(times, key=times.get) == "estimator", f"{model} is behind a peer")
    print("\n" + (", ".join(versions.values()) or "No peer is installed."))
    if options.chart and versions:
        draw(results, options.chart)
    targets.finish()


if __name__ == "__main__":
    main()
