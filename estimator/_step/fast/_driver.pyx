# cython: language_level=3, cdivision=True, auto_pickle=False
"""Queues a step that Python has prepared: a bound graph's passes, and the optimizer's update."""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize

include "../../_native/library.pxi"
include "../../_native/threads.pxi"
include "../../_native/watch.pxi"
include "../../_native/updates.pxi"


cdef enum:
    MOST_INPUTS = 16
    WORDS_SEARCHED = 16

cdef struct Autograd:
    int (*is_recording)(char*) noexcept nogil
    int (*is_training)(char*) noexcept nogil
    int (*is_fresh)(Handle, int*) noexcept nogil
    int (*set_fresh)(Handle, int) noexcept nogil
    int (*forward)(Handle, int) noexcept nogil
    int (*backward)(Handle, uint32_t, Handle*, int) noexcept nogil

cdef Autograd autograd
cdef uintptr_t[6] autograd_addresses = [  # in the order of Autograd's fields
    address_of("MXAutogradIsRecording"),
    address_of("MXAutogradIsTraining"),
    address_of("MXNDArrayGetGradState"),
    address_of("MXNDArraySetGradState"),
    address_of("MXExecutorForward"),
    address_of("MXExecutorBackwardEx"),
]
memcpy(&autograd, autograd_addresses, sizeof(autograd))


cdef void* allocated(size_t size) except NULL:
    cdef void* memory = calloc(1, size)
    if memory == NULL:
        raise MemoryError
    return memory


def all_fresh(list weights):
    """Whether a backward pass has written each one's gradient since the last update."""
    cdef int fresh
    for array in weights:
        check(autograd.is_fresh(handle_of(array), &fresh))
        if not fresh:
            return False
    return True


cpdef set_all_fresh(list weights, bint fresh):
    for array in weights:
        check(autograd.set_fresh(handle_of(array), fresh))


cdef int history_word = -1


cdef bint has_history(Handle array) except -1:
    """Whether autograd has met it, so that a gradient may be owed to it or to what made it.

    The C API tells that only by failing, which is slow. So see which word marking an array sets.
    """
    global history_word
    cdef Handle[WORDS_SEARCHED] before
    if history_word < 0:
        probe = mx.nd.empty(1, mx.cpu())
        memcpy(before, handle_of(probe), sizeof(before))
        probe.attach_grad()
        history_word = [
            i for i in range(WORDS_SEARCHED) if before[i] != (<void**>handle_of(probe))[i]
        ][0]
    return (<void**>array)[history_word] != NULL


def forms_of(tuple arrays, bint training):
    """The key of the graph that is bound for these inputs, or None if no graph can serve now."""
    cdef Form[MOST_INPUTS] forms
    cdef Array array
    cdef char is_recording, is_training
    check(autograd.is_recording(&is_recording))
    check(autograd.is_training(&is_training))
    if is_recording or (is_training and not training) or len(arrays) > MOST_INPUTS:
        return None
    for i, each in enumerate(arrays):
        if type(each) is not NDArray or not describe(each, &array):
            return None
        forms[i] = array.form
        if array.form.device_type != CPU or array.form.device_id != forms[0].device_id:
            return None
        if not array.form.ndim or size_of(&array.form) < 1:
            return None
        if training and has_history(array.handle):
            return None
    return PyBytes_FromStringAndSize(<char*>forms, len(arrays) * sizeof(Form))


cdef struct CopyJob:
    int count
    Handle[MOST_INPUTS] sources
    Handle[MOST_INPUTS] targets
    int64_t[MOST_INPUTS] sizes


cdef void run_copies(void* run_context, void* argument) noexcept nogil:
    cdef CopyJob* job = <CopyJob*>argument
    cdef int i
    for i in range(job.count):
        if is_in_onednn_layout(job.targets[i]):  # as a field is left that a convolution weighs by
            reorder_in_place(storage_of(job.targets[i]))
        memcpy(values_in_task(&job.targets[i]), values_in_task(&job.sources[i]), job.sizes[i])


cdef void free_copies(void* argument) noexcept nogil:
    cdef CopyJob* job = <CopyJob*>argument
    cdef int i
    for i in range(job.count):
        lib.release(job.sources[i])
        lib.release(job.targets[i])
    free(job)


cdef int push_copies(Array* sources, Array* targets, int count) except -1:
    cdef CopyJob* job = <CopyJob*>allocated(sizeof(CopyJob))
    cdef Context context = Context(CPU, targets[0].form.device_id)
    cdef Handle[MOST_INPUTS] read
    cdef int kind = NORMAL_TASK, distinct = 0
    job.count = count
    for i in range(count):
        lib.detach(sources[i].handle, &job.sources[i])
        lib.detach(targets[i].handle, &job.targets[i])
        job.sizes[i] = size_of(&targets[i].form) * bytes_of_type(targets[i].form.dtype)
        list_once(read, &distinct, job.sources[i])
    return check(lib.push(
        run_copies, job, free_copies, &context, read, distinct, job.targets, count, &kind, 0,
        "estimator_copies",
    ))


cdef void do_nothing(void* run_context, void* argument) noexcept nogil:
    pass


cpdef fence(list arrays):
    """All that has been queued for these arrays runs before all that will be, even reads.

    Executors and static graphs write BatchNorm's statistics, but tell the engine that they read.
    """
    if not arrays:
        return
    cdef Handle* handles = <Handle*>allocated(len(arrays) * sizeof(Handle))
    cdef Context context = Context(CPU, 0)
    cdef int kind = INLINE_IF_READY, count = 0
    try:
        for array in arrays:
            list_once(handles, &count, handle_of(array))
        check(lib.push(
            do_nothing, NULL, NULL, &context, NULL, 0, handles, count, &kind, 0, "estimator_fence"
        ))
    finally:
        free(handles)


@cython.final
cdef class BoundGraph:
    """An executor, with the arrays that it reads a batch from and the weights that it trains."""

    cdef object executor
    cdef Handle handle
    cdef list kept, trained, statistics
    cdef Array[MOST_INPUTS] inputs
    cdef Array[MOST_INPUTS] outputs
    cdef int input_count, output_count

    def __cinit__(self, executor, list inputs, list trained):
        self.executor, self.handle, self.trained = executor, handle_of(executor), trained
        self.kept = [*inputs, *executor.outputs]
        self.statistics = list(executor.aux_arrays) if trained else []
        self.input_count, self.output_count = len(inputs), len(executor.outputs)
        if max(self.input_count, self.output_count) > MOST_INPUTS or not (
            all([describe(x, &self.inputs[i]) for i, x in enumerate(inputs)])
            and all([describe(x, &self.outputs[i]) for i, x in enumerate(executor.outputs)])
        ):
            raise ValueError("The graph's inputs and outputs are not a few dense arrays.")

    def run(self, tuple inputs, bint train_mode=True):
        """Queue the passes. The outputs are copies, so a handler may keep them."""
        cdef Array[MOST_INPUTS] arrays
        cdef Array[MOST_INPUTS] copies
        cdef bint training = len(self.trained) > 0
        for i in range(self.input_count):
            describe(inputs[i], &arrays[i])
            if memcmp(&arrays[i].form, &self.inputs[i].form, sizeof(Form)):
                raise ValueError("The graph was bound for other inputs.")
        results = []
        for i in range(self.output_count):
            copies[i].form = self.outputs[i].form
            results.append(new_array(&copies[i].form, &copies[i].handle))
        # No Python runs from here on, so another thread's batch cannot come between these.
        push_copies(arrays, self.inputs, self.input_count)
        fence(self.statistics)
        check(autograd.forward(self.handle, training and train_mode))
        push_copies(self.outputs, copies, self.output_count)
        if training:
            check(autograd.backward(self.handle, 0, NULL, train_mode))
            fence(self.statistics)
            set_all_fresh(self.trained, True)
        return results
