"""Gives a hybridized block a graph for each mode, if its code asks which mode it is in.

Gluon traces a block once, so `if autograd.is_training():` keeps the answer of the first call for
good. Tracing is wrapped here to note whether the question was asked. If it was, a call in another
mode goes to a *variant*: a shallow copy of the block, with the same parameters and its own graph.

The block's own graph is never replaced, and outside `modes_followed` it acts as in plain MXNet.
The variants belong to that graph, so whatever discards it, such as `hybridize`, discards them too.
"""

from __future__ import annotations

import copy
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, NamedTuple

from . import IS_MXNET_2, LIBRARY, Block, Symbol, mx

_HybridBlock = mx.gluon.HybridBlock
# However `is_training` and `is_recording` were imported, they end in these calls of the library.
_QUESTIONS = ("MXAutogradIsTraining", "MXAutogradIsRecording")
_tracing = threading.RLock()
# What code raises when it is given the outputs of another branch than it was written for.
SIGNS_OF_A_MISMATCH = (
    TypeError,
    ValueError,
    LookupError,
    AttributeError,
    AssertionError,
    mx.MXNetError,
)

following = ContextVar("following", default=False)
keeping_first_graphs = ContextVar("keeping_first_graphs", default=False)


class Mode(NamedTuple):
    """The state of autograd."""

    is_training: bool
    is_recording: bool

    @classmethod
    def now(cls) -> Mode:
        return cls(mx.autograd.is_training(), mx.autograd.is_recording())

    def entered(self) -> AbstractContextManager[None]:
        return (mx.autograd.record if self.is_recording else mx.autograd.pause)(self.is_training)


TRAINING, INFERENCE = Mode(True, True), Mode(False, False)


class _Graph(tuple):
    """A block's `_cached_graph`, which is its inputs and its output, that serves every mode."""

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return tuple, (tuple(self),)  # a pickle of the net must not need this package


class _Branch(_Graph):
    """One that serves only the `mode` in which it was traced. That is None if it is not known."""

    mode: Mode | None
    variants: dict[Mode, Block]


@contextmanager
def modes_followed() -> Iterator[None]:
    """Within this, on this thread, each call of a hybridized block takes its mode's branch."""
    outer = following.set(True)
    try:
        yield
    finally:
        following.reset(outer)


@contextmanager
def first_graphs_kept() -> Iterator[None]:
    """Within this, on this thread, eager calls act as in plain MXNet, despite `modes_followed`."""
    outer = keeping_first_graphs.set(True)
    try:
        yield
    finally:
        keeping_first_graphs.reset(outer)


def branches(block: object) -> bool:
    """Whether the block has a graph, for which it asked about the mode."""
    return type(getattr(block, "_cached_graph", None)) is _Branch


def variants_of(block: Block) -> list[Block]:
    return list(block._cached_graph.variants.values()) if branches(block) else []


def for_mode(block: Block, mode: Mode) -> Block:
    """The block itself if its graph serves this mode, or else a variant, which may be untraced."""
    if not branches(block) or block._cached_graph.mode == mode:
        return block
    variants = block._cached_graph.variants
    variant = variants.get(mode)
    if variant is None or variant._flags is not block._flags:
        variant = variants[mode] = _untraced_copy(block)
    variant._callback, variant._monitor_all = block._callback, block._monitor_all
    return variant


def replace_output(block: Block, output: Symbol) -> None:
    """Give a traced block an edited form of its graph, which serves the same modes."""
    old = block._cached_graph
    block._cached_graph, block._cached_op = type(old)((old[0], output)), None
    if type(old) is _Branch:
        vars(block._cached_graph).update(vars(old))


def discard_graph(block: Block) -> None:
    if isinstance(block, _HybridBlock):
        block._clear_cached_op()


def start_without_variants(block: Block) -> None:
    """Give the block a copy of its graph, so that the variants of the old one are left alone."""
    if branches(block):
        replace_output(block, block._cached_graph[1])
        block._cached_graph.variants = {}


def watch_traces() -> None:
    """Call this once."""
    if IS_MXNET_2:  # it traces by running the block on arrays
        return
    get_graph = _HybridBlock._get_graph

    @wraps(get_graph)
    def get_graph_and_record(block: Block, *args: Any) -> Any:
        if block._cached_graph:
            return get_graph(block, *args)
        with _questions_heard() as asked:
            get_graph(block, *args)
        _mark(block, bool(asked), Mode.now())
        return block._cached_graph

    _HybridBlock._get_graph = get_graph_and_record


def examine_older_graphs(*roots: object) -> None:
    """Find out which blocks branch, among those traced before this package was imported."""
    for block in (each for each in roots if isinstance(each, mx.gluon.Block)):
        if not getattr(block, "_active", False):
            examine_older_graphs(*block._children.values())
        elif _has_unseen_graph(block):
            inputs = iter(block._cached_graph[0])
            # A name manager of our own, or the user's next unnamed layer would be numbered
            # differently. An error is no matter: the inputs may be those of another mode.
            with mx.name.NameManager(), _questions_heard() as asked, suppress(Exception):
                _untraced_copy(block)._get_graph(*_regrouped(inputs, block._in_format))
            _mark(block, bool(asked), None)


def _has_unseen_graph(block: Block) -> bool:
    """An imported graph has no code to ask, and a backend's cannot be traced again."""
    if IS_MXNET_2 or isinstance(block, mx.gluon.SymbolBlock) or getattr(block, "_backend", None):
        return False
    return type(block._cached_graph) is tuple and bool(block._cached_graph)


def _regrouped(inputs: Iterator[Symbol], nesting: Any) -> Any:
    """A graph's inputs as the block was given them. Gluon notes an argument of None as -1."""
    if isinstance(nesting, list):
        return [_regrouped(inputs, each) for each in nesting]
    return None if nesting == -1 else next(inputs)


def _untraced_copy(block: Block) -> Block:
    variant = copy.copy(block)
    variant._clear_cached_op()
    return variant


def _mark(block: Block, has_asked: bool, mode: Mode | None) -> None:
    if not has_asked:
        block._cached_graph = _Graph(block._cached_graph)
        return
    graph = block._cached_graph = _Branch(block._cached_graph)
    graph.mode, graph.variants = mode, {}
    # This is put off until now, so that a program with no such block pays nothing for a call.
    if not isinstance(call := vars(_HybridBlock)["_call_cached_op"], _CallByMode):
        _HybridBlock._call_cached_op = _CallByMode(call)


@contextmanager
def _questions_heard() -> Iterator[list[str]]:
    """Yields a list, which gets an entry each time that this thread asks autograd for its mode."""
    asked: list[str] = []
    thread = threading.get_ident()

    def hear(name: str, answer: Callable[..., int], *args: Any) -> int:
        if threading.get_ident() == thread:
            asked.append(name)
        return answer(*args)

    with _tracing:
        answers = {name: getattr(LIBRARY, name) for name in _QUESTIONS}
        vars(LIBRARY).update({name: partial(hear, name, x) for name, x in answers.items()})
        try:
            yield asked
        finally:
            vars(LIBRARY).update(answers)


class _CallByMode:
    """Takes the place of `HybridBlock._call_cached_op`, and sends a call to the mode's variant.

    Read from the class, it is still MXNet's function. So the fast paths, which pick the variant
    themselves, do not take it for a change of the user's.
    """

    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def __get__(self, block: Block, owner: type | None = None) -> Callable[..., Any]:
        if block is None:
            return self._call
        if branches(block) and following.get() and not keeping_first_graphs.get():
            variant = for_mode(block, Mode.now())
            if variant is not block:
                return partial(self._call_variant, variant)
        return partial(self._call, block)

    def _call_variant(self, variant: Block, *args: Any) -> Any:
        if variant._cached_op is None:
            with _tracing, warnings.catch_warnings():
                # A branch need not use all that the block has, such as a head for training alone.
                warnings.filterwarnings("ignore", ".* is not used by any computation")
                variant._build_cache(*args)
        return self._call(variant, *args)
