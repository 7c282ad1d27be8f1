"""The graph of a net that may never have run, and need not be a hybrid one."""

from __future__ import annotations

import inspect
import warnings
from collections import OrderedDict, defaultdict, deque
from types import FunctionType, MethodType, SimpleNamespace

from . import Block, Parameter, Symbol, mx
from .blocks import GraphJson, blocks_in, flatten, graph_as_dict
from .generators import host_state, set_host_state
from .scratch import blocks_set_aside, own_parameters


def trace(block: Block) -> tuple[GraphJson, dict[str, Parameter]] | None:
    """The block's graph and the parameter of each variable, or None if it needs real arrays.

    Its attributes and the host's random generators are left as they were, and no hook is called.
    """
    blocks = blocks_in(block)
    variables = {f"parameter{index}": each for index, each in enumerate(own_parameters(blocks))}
    state = host_state()
    # A name manager of our own, or the user's next unnamed layer would be numbered differently.
    with blocks_set_aside(blocks), mx.name.NameManager(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, parameter in variables.items():
            parameter._var = _variable(name)
        try:
            inputs = [_variable(f"input{index}") for index in range(_input_count(block))]
            for each in blocks:
                _copy_containers(each)
                each._forward_hooks.clear()
                each._forward_pre_hooks.clear()
                if not isinstance(each, mx.gluon.HybridBlock):
                    _use_symbols(each)
            return graph_as_dict(mx.sym.Group(flatten(block(*inputs))[0])), variables
        except Exception:  # the net's own code may do anything with a symbol
            return None
        finally:
            set_host_state(state)


def _copy_containers(block: Block) -> None:
    """A `forward` may collect its activations in a list or a dict, which must not get symbols."""
    for name, value in vars(block).items():
        # A subclass, such as a dict of settings, may not let itself be copied.
        if type(value) in (list, dict, set, deque, OrderedDict, defaultdict):
            object.__setattr__(block, name, value.copy())


def _variable(name: str) -> Symbol:
    return mx.sym.var(name).as_np_ndarray() if mx.is_np_array() else mx.sym.var(name)


def _input_count(block: Block) -> int:
    is_hybrid = isinstance(block, mx.gluon.HybridBlock)
    arguments = inspect.signature(block.hybrid_forward if is_hybrid else block.forward).parameters
    required = [
        name
        for name, each in arguments.items()
        if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
    ]
    inputs = set(required[1:] if is_hybrid else required) - set(block._reg_params)
    return max(len(inputs), 1)


def _use_symbols(block: Block) -> None:
    """Give a block that is set aside a copy of its `forward`, in which `nd` stands for `sym`."""
    forward = getattr(block.forward, "__func__", None)
    if not isinstance(forward, FunctionType):
        return
    library = SimpleNamespace(**{**vars(mx), "nd": mx.sym, "ndarray": mx.sym})
    stand_ins = {id(mx.nd): mx.sym, id(mx): library}
    names = {name: stand_ins.get(id(value), value) for name, value in forward.__globals__.items()}
    twin = FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__)
    twin.__kwdefaults__ = forward.__kwdefaults__
    block.forward = MethodType(twin, block)
