"""Joins a net and its loss into one symbol, in a run without calling any code of the user's."""

from __future__ import annotations

import copy
import json
from typing import Any, NamedTuple

from ..._mxnet import Block, Parameter, mx
from ..._mxnet.unmodified import NoShortcut, name_of, untouched
from ._driver import Watch
from .loss import KNOWN_LOSSES, remedy_for_python

_nn = mx.gluon.nn
_CALLS = ("__call__", "forward")
_CONTAINERS = ("_children", "_reg_params", "_kwargs", "_forward_hooks", "_forward_pre_hooks")
_is_hybrid = untouched(mx.gluon.HybridBlock, *_CALLS, "_call_cached_op", exact=False)
_is_imported = untouched(mx.gluon.SymbolBlock, *_CALLS, "_call_cached_op")
_is_sequence = untouched(_nn.Sequential, *_CALLS)
_is_hybrid_sequence = untouched(_nn.HybridSequential, *_CALLS, "hybrid_forward")
_LAYERS = """
    Activation AvgPool1D AvgPool2D AvgPool3D BatchNorm Conv1D Conv2D Conv3D Dense Dropout ELU
    Embedding Flatten GELU GlobalAvgPool1D GlobalAvgPool2D GlobalMaxPool1D GlobalMaxPool2D LayerNorm
    LeakyReLU MaxPool1D MaxPool2D MaxPool3D SELU Swish
"""
# These call the same operators on symbols as on arrays.
_IS_KNOWN = {
    kind: untouched(kind, *_CALLS, "hybrid_forward")
    for kind in (*(getattr(_nn, name) for name in _LAYERS.split()), *KNOWN_LOSSES)
}
# A graph with Dropout is checked in prediction mode, where oneDNN has no backward pass for these.
_SPATIAL = {"Convolution", "Pooling"}
# Each keeps no state between calls, runs no Python, and has shapes that follow from its inputs'.
_OPERATORS = _SPATIAL | set(
    """
    Activation BatchNorm BlockGrad Cast Concat Dropout Embedding Flatten FullyConnected LayerNorm
    LeakyReLU L2Normalization Reshape SliceChannel SwapAxis _copy _div_scalar _equal_scalar
    _greater_scalar _lesser_scalar _maximum _maximum_scalar _minimum _minimum_scalar _minus_scalar
    _mul_scalar _plus_scalar _power_scalar _rdiv_scalar _rminus_scalar abs add_n batch_dot
    broadcast_add broadcast_div broadcast_mul broadcast_sub clip dot elemwise_add elemwise_div
    elemwise_mul elemwise_sub erf exp expand_dims log log_softmax make_loss max mean negative
    one_hot pick relu reshape_like rsqrt sigmoid slice slice_axis softmax sqrt square squeeze stack
    sum take tanh transpose where
    """.split()  # noqa: SIM905
)
# Kinds of LeakyReLU: the first has another gradient in an executor, and the second is random.
_OTHERWISE = ("prelu", "rrelu")


class Trace(NamedTuple):
    outputs: Any  # a symbol: the net's output and then the loss, if there is one
    parameters: dict[str, Parameter]  # by the names of their variables; a field's is its position
    draws: bool  # random numbers, so that two runs of it in training mode cannot be compared


def trace(
    net: Block, loss: Block, inputs: int, labels: int, training: bool, watch: Watch | None = None
) -> Trace:
    """`watch` is given all that the answer depends on, be that `NoShortcut`.

    Without one, a hybridized block that has yet to run has its graph made from a copy.
    """
    tracer = _Tracer(watch, training)
    # A name manager of our own, or the user's next unnamed layer would be numbered differently.
    with mx.name.NameManager():
        try:
            fields = [mx.sym.var(str(position)) for position in range(inputs + labels)]
            output = tracer.call(net, fields[:inputs])
            heads = [mx.sym.BlockGrad(output) if training else output]
            if loss is not None:
                values = tracer.call(loss, [output, *fields[inputs:]])
                heads.append(mx.sym.make_loss(values) if training else values)
        except (mx.MXNetError, TypeError) as error:
            raise NoShortcut("The net and the loss do not fit the batch's fields.") from error
    outputs = mx.sym.Group(heads)
    return Trace(outputs, tracer.parameters, _check_operators(outputs, training))


class _Tracer:
    def __init__(self, watch: Watch | None, training: bool) -> None:
        self._watch, self._is_trial, self._training = watch or Watch(), watch is None, training
        self.parameters: dict[str, Parameter] = {}

    def call(self, block: Block, inputs: list[Any]) -> Any:
        self._check_hooks(block)
        if _is_imported(block) or (_is_hybrid(block) and block._active):
            return self._hybridized(block, inputs)
        if (_is_sequence(block) or _is_hybrid_sequence(block)) and len(inputs) == 1:
            for child in block._children.values():
                inputs = [self.call(child, inputs)]
            return inputs[0]
        for each in (block, *block._children.values()):  # a layer's child is its activation
            self._check_hooks(each)
            if type(each) not in _IS_KNOWN or not _IS_KNOWN[type(each)](each):
                raise NoShortcut(
                    f"{name_of(each)} runs its own Python for each batch.",
                    remedy_for_python(each),
                )
        variables = self._variables(list(block._reg_params.values()))
        return block.hybrid_forward(mx.sym, *inputs, **dict(zip(block._reg_params, variables)))

    def _check_hooks(self, block: Block) -> None:
        if not isinstance(block, mx.gluon.Block):
            raise NoShortcut(f"{name_of(block)} is not a Block.", remedy_for_python(block))
        self._watch.add(block, *_CONTAINERS)
        if block._forward_hooks or block._forward_pre_hooks or getattr(block, "_callback", None):
            raise NoShortcut(f"{block.name} has a hook.", "Detach it when you are done with it.")

    def _hybridized(self, block: Block, inputs: list[Any]) -> Any:
        if block._cached_op is not None:
            graph, sources = block._cached_graph[1], [each for _, each in block._cached_op_args]
        elif self._is_trial:
            block = copy.copy(block)
            fields, graph = block._get_graph(*inputs)
            named = {**block.collect_params(), **{x.name: i for i, x in enumerate(fields)}}
            sources = [named[name] for name in graph.list_inputs()]
        else:
            raise NoShortcut(f"{block.name} has yet to run.")
        if block._in_format != [0] * len(inputs) or block._out_format != 0:
            raise NoShortcut(f"{block.name} has several outputs, or nested inputs.")
        variables = iter(self._variables([x for x in sources if not isinstance(x, int)]))
        arguments = [inputs[x] if isinstance(x, int) else next(variables) for x in sources]
        return graph(**dict(zip(graph.list_inputs(), arguments)))

    def _variables(self, parameters: list[Parameter]) -> list[Any]:
        names = []
        for parameter in parameters:
            self._watch.add_attributes(parameter, "_data", "_grad", "_grad_req")
            _check_parameter(parameter, self._training)
            if parameter in self.parameters.values():  # its gradients would add up in another order
                raise NoShortcut(f"Layers share {parameter.name}.", "Hybridize the whole net.")
            names.append(f"p{len(self.parameters)}")
            self.parameters[names[-1]] = parameter
        return [mx.sym.var(name) for name in names]


def _check_parameter(parameter: Parameter, training: bool) -> None:
    if parameter._stype != "default" or (training and parameter._grad_stype != "default"):
        raise NoShortcut(f"{parameter.name} is sparse, or its gradient is.")
    if training and parameter._grad_req == "add":
        raise NoShortcut(
            f'{parameter.name} has grad_req="add".', "Use GradientUpdateHandler(accumulate=)."
        )


def _check_operators(outputs: Any, training: bool) -> bool:
    """Returns whether any draws random numbers."""
    nodes = [node for node in json.loads(outputs.tojson())["nodes"] if node["op"] != "null"]
    for node in nodes:
        settings = node.get("attrs", {})
        name = settings["act_type"] if settings.get("act_type") in _OTHERWISE else node["op"]
        if name not in _OPERATORS or settings.get("mode") == "always":
            raise NoShortcut(f"The operator {name} is not known to give the same bits there.")
    operators = {node["op"] for node in nodes}
    draws = training and "Dropout" in operators
    if draws and operators & _SPATIAL:
        raise NoShortcut("With both Dropout and convolutions or pooling, it cannot be checked.")
    return draws
