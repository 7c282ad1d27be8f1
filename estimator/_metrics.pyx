# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
# cython: auto_pickle=False
"""The per-batch path of every metric: look up the plan for these shapes, and queue its kernel.

Python checks each new combination of shapes once and returns a plan. From then on an update of
host arrays runs no Python code.
"""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.string cimport memcmp, memset

import os

import numpy

include "_kernels.pxi"
include "_engine.pxi"


cdef enum:
    MAX_DIMENSIONS = 10
    MAX_PLANS = 1024  # sequence lengths can make the shapes endless
    MAX_UPDATES_KEPT_APART = 1024

UPDATES_KEPT_APART = MAX_UPDATES_KEPT_APART


# Everything about an array that its plan depends on.
cdef struct Form:
    int dtype
    int device_type
    int device_id
    int ndim
    int[MAX_DIMENSIONS] shape

cdef struct Array:
    Handle handle
    Form form


cdef const Loops* available_loops[3]
cdef int available_count = supported_loops(available_loops)
cdef const Loops* active_loops = available_loops[0]
cdef bint device_route_forced = False
cdef object array_type = None


def set_array_type(cls):
    global array_type
    array_type = cls


def instruction_sets():
    """The instruction sets that this processor can run, best first."""
    return [available_loops[i].name.decode() for i in range(available_count)]


def instruction_set():
    return active_loops.name.decode()


def use_instruction_set(name):
    global active_loops
    active_loops = available_loops[<int>instruction_sets().index(name)]


def force_device_route(bint forced):
    """Treat host arrays as device arrays, and return the setting that this replaces."""
    global device_route_forced
    previous, device_route_forced = device_route_forced, forced
    return previous


cdef bint describe(object value, Array* out) except -1:
    """Fill `out`, or return False for anything but a dense array of a type that kernels read."""
    cdef int storage
    cdef const int* shape
    cdef Form* form = &out.form
    memset(out, 0, sizeof(Array))
    if not isinstance(value, array_type):
        return False
    out.handle = <Handle><uintptr_t>value.handle.value
    check(lib.storage(out.handle, &storage))
    if storage != 0:
        return False
    check(lib.dtype(out.handle, &form.dtype))
    check(lib.context(out.handle, &form.device_type, &form.device_id))
    check(lib.shape(out.handle, &form.ndim, &shape))
    if not (0 <= form.dtype <= T_BOOL or form.dtype == T_BF16):
        return False
    if not 0 <= form.ndim <= MAX_DIMENSIONS:
        return False
    if form.ndim:
        memcpy(form.shape, shape, form.ndim * sizeof(int))
    return True


cdef int64_t size_of(Form* form) noexcept:
    cdef int64_t size = 1
    for i in range(form.ndim):
        size *= form.shape[i]
    return size


@cython.final
cdef class CheckedPlan:
    """A plan, proven to stay within the arrays that it was made for."""

    cdef Plan fields
    cdef object plan
    cdef bint empty

    cdef int load(self, plan, Array* label, Array* pred) except -1:
        self.plan = plan
        self.empty = plan is None
        if self.empty:
            return 0
        self.fields = plan._asdict()
        cdef Plan* p = &self.fields
        cdef int64_t rows = p.outer * p.inner, values = rows * p.classes, labels = rows
        if p.kernel == SUM:
            labels = size_of(&label.form)
        elif p.label_rule == ARGMAX or p.kernel in (RESIDUALS, COSINE, DISTANCE):
            labels = values
        if (
            min(p.outer, p.classes, p.inner) < 1
            or values != size_of(&pred.form)
            or labels != size_of(&label.form)
            or (label.handle == NULL and p.kernel != SUM)
        ):
            raise ValueError(f"{plan} does not fit its arrays.")
        return 0


@cython.final
@cython.freelist(8)
@cython.no_gc
cdef class Pair:
    cdef Array label
    cdef Array pred
    cdef object label_object
    cdef object pred_object
    cdef CheckedPlan plan

    cdef bint describe(self, label, pred, bint labelled) except -1:
        self.label_object = label
        self.pred_object = pred
        return describe(pred, &self.pred) and (not labelled or describe(label, &self.label))


@cython.final
cdef class Accumulator:
    """What a metric has been given since it was last read."""

    cdef dict plans
    cdef CheckedPlan last_plan
    cdef Form[2] last_forms
    cdef HostSums host
    cdef readonly int64_t updates
    cdef public object devices
    cdef public bint warned

    def __cinit__(self):
        self.plans = {}

    def forget_plans(self):
        self.plans = {}
        self.last_plan = None

    cdef Pair prepare(self, metric, label, pred, bint labelled):
        cdef Pair pair = Pair.__new__(Pair)
        cdef Form[2] forms
        if pair.describe(label, pred, labelled):
            forms[0] = pair.label.form
            forms[1] = pair.pred.form
            if self.last_plan is None or memcmp(forms, self.last_forms, sizeof(forms)):
                key = PyBytes_FromStringAndSize(<char*>forms, sizeof(forms))
                self.last_plan = self.plans.get(key)
                self.last_forms = forms
            pair.plan = self.last_plan
            if pair.plan is not None:
                return pair
        label, pred, plan = metric._prepare(label, pred)
        if plan is not None and not pair.describe(label, pred, labelled):
            raise ValueError(
                f"{type(metric).__name__} reads numeric arrays of up to {MAX_DIMENSIONS} "
                f"dimensions, but was given {pred.dtype} of shape {pred.shape}. Reshape or cast it."
            )
        pair.plan = CheckedPlan.__new__(CheckedPlan)
        pair.plan.load(plan, &pair.label, &pair.pred)
        if plan is not None:
            if len(self.plans) >= MAX_PLANS:
                self.plans = {}
            forms[0] = pair.label.form
            forms[1] = pair.pred.form
            self.plans[PyBytes_FromStringAndSize(<char*>forms, sizeof(forms))] = pair.plan
        return pair

    def add(self, metric, labels, preds, bint labelled=True):
        """Queue one update. Nothing is queued unless every pair of arrays has a fitting shape."""
        cdef list pairs
        cdef Pair pair
        cdef HostSums host
        cdef Handle marker = NULL
        cdef bint added = False, per_update = False
        if type(preds) is not list or (labelled and (
            type(labels) is not list or len(<list>labels) != len(<list>preds)
        )):
            if isinstance(preds, array_type) and (not labelled or isinstance(labels, array_type)):
                labels, preds = [labels], [preds]
            else:
                labels, preds = metric._as_lists(labels, preds)
        pairs = [
            self.prepare(metric, labels[i] if labelled else None, pred, labelled)
            for i, pred in enumerate(<list>preds)
        ]
        for pair in pairs:
            if pair.plan.empty:
                continue
            per_update = pair.plan.fields.per_update
            if device_route_forced or GPU in (
                pair.pred.form.device_type, pair.label.form.device_type
            ):
                if metric._add_on_device(pair.plan.plan, pair.label_object, pair.pred_object):
                    added = True
                    continue
                pair = self.on_host(metric, pair, labelled)
            host = self.host_sums()
            marker = NULL
            if self.updates % UPDATES_PER_MARKER == UPDATES_PER_MARKER - 1 and not added:
                marker = host.next_marker()
            if host is not self.host:  # another thread read the metric while this one waited
                host = self.host_sums()
                marker = NULL
            host.push(&pair.plan.fields, &pair.label, &pair.pred, self.updates, marker)
            added = True
        self.updates += added
        if per_update and self.updates >= MAX_UPDATES_KEPT_APART:
            metric._settle()

    cdef HostSums host_sums(self):
        if self.host is None:
            self.host = HostSums()
        return self.host

    cdef Pair on_host(self, metric, Pair pair, bint labelled):
        label, pred = metric._to_host(pair.label_object), metric._to_host(pair.pred_object)
        return self.prepare(metric, label, pred, labelled)

    def take_host(self):
        """Start afresh, and return what the host arrays summed to, or None if there were none."""
        cdef HostSums host = self.host
        self.discard()
        return None if host is None else host.finish()

    cpdef discard(self):
        self.host = None
        self.devices = None
        self.updates = 0
