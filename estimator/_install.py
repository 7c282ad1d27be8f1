"""Puts this package where scripts look for MXNet's estimator."""

import importlib
import sys

from ._mxnet import mx

_STOCK = "mxnet.gluon.contrib.estimator"


def install() -> None:
    """Make `mxnet.gluon.contrib.estimator` and its modules resolve to this package.

    It lasts for this process. Names that were imported before the call stay MXNet's.
    """
    package = sys.modules[_STOCK] = sys.modules[__package__]
    mx.gluon.contrib.estimator = package
    for name in ("estimator", "event_handler", "batch_processor", "utils"):
        sys.modules[f"{_STOCK}.{name}"] = importlib.import_module(f".{name}", __package__)
