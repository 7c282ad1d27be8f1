"""Gives every worker the first one's weights and optimizer, and checks that they stay alike."""

from __future__ import annotations

import warnings
import zlib
from typing import Any

from .._io import codec, params_file
from .._mxnet import trainers
from .._mxnet.parameters import all_parameters, apply_settings, settings_of
from .._step.shards import arrays_in
from .workers import Crew


def send_weights(crew: Crew, estimator: Any) -> None:
    by_name = all_parameters(estimator)
    ready = {name: p for name, p in by_name.items() if p._data is not None and crew.first}
    values = crew.broadcast({n: [p._data[0].asnumpy(), settings_of(p)] for n, p in ready.items()})
    if values.keys() != by_name.keys():
        raise ValueError(
            f"The first worker has no weights for {sorted(by_name.keys() - values.keys())}"
            ". Build the same net on every worker, and give the first at least one batch."
        )
    for name, (value, settings) in () if crew.first else values.items():
        by_name[name]._load_init(params_file.as_mxnet(value), None)
        apply_settings(by_name[name], settings)


def send_optimizer(crew: Crew, trainer: Any) -> None:
    """They differ after a run that ended in an error, or if only one has loaded its states."""
    optimizer, states = trainer.optimizer, dict(sorted(trainer._updaters[0].states.items()))
    signs = crew.gather((optimizer.num_update, _checksum(states)))
    if len(set(signs)) == 1:
        return
    counts = list(optimizer._all_index_update_counts.values())
    state = [states, counts, trainers.settings(trainer)]
    sent = crew.broadcast(state if codec.can_encode(state) else None)
    if sent and not crew.first:
        trainers.set_states(trainer, *sent[:2])
        trainers.set_settings(trainer, sent[2])


def compare_weights(crew: Crew, parameters: list[Any]) -> None:
    if len(set(crew.gather(_checksum([p._data[0] for p in parameters])))) > 1:
        warnings.warn(
            "The workers' weights differ. A handler has changed the weights or the optimizer "
            "on some workers only, or by a value that is each worker's own.",
            RuntimeWarning,
            stacklevel=3,
        )


def _checksum(nest: Any) -> int:
    checksum = 0
    for array in arrays_in(nest):
        host = array.asnumpy() if hasattr(array, "asnumpy") else array
        checksum = zlib.crc32(host.tobytes(), checksum)
    return checksum
