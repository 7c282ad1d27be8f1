"""The helpers that other libraries import from MXNet's module of this name."""

from ._checks import check_metric_known as _check_metric_known  # noqa: F401
from ._checks import check_metric_references as _check_handler_metric_ref  # noqa: F401
from ._checks import check_metrics as _check_metrics  # noqa: F401
from ._run.tracker import suggested_metric as _suggest_metric_for_loss  # noqa: F401
