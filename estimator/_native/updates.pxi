# Updates all of a device's weights in one task on MXNet's engine, by the loops of updates.h.

from libc.math cimport isfinite


cdef extern from "updates.h" nogil:
    ctypedef enum Formula:
        MULTI_SGD, MULTI_SGD_MOM, SGD, NAG_MOM, ADAM, RMSPROP, RMSPROP_ALEX

    ctypedef struct Settings:
        Formula formula
        float rescale, clip_gradient, clip_weights, first, second, epsilon

    ctypedef void (*UpdateLoop)(
        const Settings*, float, float, void**, int64_t, int64_t
    ) noexcept nogil
    UpdateLoop update_loop_for(int dtype)


cdef extern from * nogil:
    """
    #include <locale.h>
    static float nearest_float(const char *text, char **end) {
        static locale_t plain;
        if (!plain) plain = newlocale(LC_ALL_MASK, "C", 0);
        return strtof_l(text, end, plain);
    }
    """
    float nearest_float(const char* text, char** end)


cdef enum:
    MOST_ARRAYS = 5  # of one parameter
    WEIGHTS_A_THREAD = 1 << 18

cdef void (*reorder_in_place)(void*) noexcept nogil
reorder_in_place = <void (*)(void*) noexcept nogil><uintptr_t>address_of(
    "_ZN5mxnet7NDArray5Chunk15Reorder2DefaultEv"
)
HAS_KERNELS = reads_every_layout and (lib.in_onednn_layout == NULL or reorder_in_place != NULL)

FORMULAS = {
    "multi_sgd_update": MULTI_SGD,
    "multi_sgd_mom_update": MULTI_SGD_MOM,
    "sgd_update": SGD,
    "nag_mom_update": NAG_MOM,
    "adam_update": ADAM,
    "rmsprop_update": RMSPROP,
    "rmspropalex_update": RMSPROP_ALEX,
}


cpdef float read_alone(value) except? -1:
    """What an operator makes of this number. It gets the text, and rounds at each stage of it."""
    cdef bytes text = str(value).encode()
    cdef const unsigned char* at = text
    cdef unsigned long long whole = 0, part = 0, unit = 1
    cdef unsigned int exponent = 0
    cdef float result, scale = 1
    cdef bint negative = at[0] == c"-", is_small = False
    at += negative
    cdef const unsigned char* start = at
    while c"0" <= at[0] <= c"9":
        whole = whole * 10 + (at[0] - 48)
        at += 1
    if not 0 < at - start < 20:
        raise ValueError(value)
    result = <float>whole
    if at[0] == c".":
        at += 1
        while c"0" <= at[0] <= c"9":
            if unit < 10_000_000_000_000_000_000ULL:  # further digits are passed over
                part = part * 10 + (at[0] - 48)
                unit *= 10
            at += 1
        result += <float>(<double>part / <double>unit)
    if at[0] == c"e" and (at[1] == c"-" or at[1] == c"+"):
        is_small = at[1] == c"-"
        at += 2
        while c"0" <= at[0] <= c"9" and exponent < 38:
            exponent = exponent * 10 + (at[0] - 48)
            at += 1
    if at[0] or exponent >= 38:
        raise ValueError(value)
    for _ in range(exponent // 8):
        scale *= <float>1e8
    for _ in range(exponent % 8):
        scale *= <float>10
    result = result / scale if is_small else result * scale
    return -result if negative else result


cpdef float read_in_list(value) except? -1:
    """What an operator makes of this number in a list, where it rounds the text just once."""
    cdef bytes text = str(value).encode()  # numpy 2's repr names the type
    cdef char* end
    cdef float result = nearest_float(text, &end)
    if end[0] or not isfinite(result):
        raise ValueError(value)
    return result


# Tasks may outlive their `Updates`, so whichever finishes last frees this.
cdef struct Weights:
    int references
    int count
    int arrays_each
    int64_t total
    UpdateLoop loop
    Context context
    Handle* handles  # a parameter's, then the next one's
    int64_t* sizes
    void** values  # MOST_ARRAYS for each parameter, filled by the task that is running

cdef struct UpdateJob:
    Weights* weights
    Settings settings
    float* rates  # each parameter's learning rate and weight decay


cdef void drop_weights(Weights* weights) noexcept nogil:
    cdef int i
    if ATOMIC_ADD(&weights.references, -1):
        return
    for i in range(weights.count * weights.arrays_each):
        if weights.handles[i] != NULL:
            lib.release(weights.handles[i])
    free(weights.handles)
    free(weights.sizes)
    free(weights.values)
    free(weights)


cdef void update_part(void* argument, int64_t part, int64_t parts) noexcept nogil:
    cdef UpdateJob* job = <UpdateJob*>argument
    cdef Weights* weights = job.weights
    cdef int64_t begin = weights.total * part // parts, end = weights.total * (part + 1) // parts
    cdef int i
    for i in range(weights.count):
        weights.loop(
            &job.settings, job.rates[2 * i], job.rates[2 * i + 1],
            &weights.values[i * MOST_ARRAYS], max(begin, 0), min(end, weights.sizes[i]),
        )
        begin -= weights.sizes[i]
        end -= weights.sizes[i]


cdef void run_update(void* run_context, void* argument) noexcept nogil:
    cdef Weights* weights = (<UpdateJob*>argument).weights
    cdef Handle array
    cdef int i, j
    for i in range(weights.count):
        for j in range(weights.arrays_each):
            array = weights.handles[i * weights.arrays_each + j]
            if is_in_onednn_layout(array):  # as a validation leaves a convolution's weights
                reorder_in_place(storage_of(array))
            lib.data(array, &weights.values[i * MOST_ARRAYS + j])
    run_in_parts(update_part, argument, weights.total // WEIGHTS_A_THREAD)


cdef void free_update(void* argument) noexcept nogil:
    drop_weights((<UpdateJob*>argument).weights)
    free(argument)


@cython.final
cdef class Updates:
    """Stands in for an operator. `members` has each parameter's weights, gradient and states."""

    cdef Weights* weights
    cdef Formula formula

    def __cinit__(self, str operator, list members):
        cdef Array first, leading, array
        cdef int count = len(members), arrays_each = len(members[0])
        self.formula = FORMULAS[operator]
        if arrays_each != 2 + (0, 1, 0, 1, 2, 1, 3)[self.formula]:
            raise ValueError(f"{operator} takes another number of states.")
        cdef Weights* weights = <Weights*>allocated(sizeof(Weights))
        self.weights = weights
        weights.references = 1
        weights.handles = <Handle*>allocated(count * arrays_each * sizeof(Handle))
        weights.sizes = <int64_t*>allocated(count * sizeof(int64_t))
        weights.values = <void**>allocated(count * MOST_ARRAYS * sizeof(void*))
        weights.count, weights.arrays_each = count, arrays_each
        describe(members[0][0], &first)
        storages = set()
        for i, arrays in enumerate(members):
            describe(arrays[0], &leading)
            for j in range(arrays_each):
                if (
                    not describe(arrays[j], &array)
                    or memcmp(&array.form, &leading.form, sizeof(Form))
                    or array.form.dtype != first.form.dtype
                    or array.form.dtype not in (T_F32, T_F64)
                    or array.form.device_type != CPU
                    or <uintptr_t>storage_of(array.handle) in storages  # a task would hang
                ):
                    raise ValueError("The arrays are not distinct, alike, dense and on the host.")
                storages.add(<uintptr_t>storage_of(array.handle))
                check(lib.detach(array.handle, &weights.handles[i * arrays_each + j]))
            weights.sizes[i] = size_of(&leading.form)
            weights.total += weights.sizes[i]
        weights.loop = update_loop_for(first.form.dtype)
        weights.context = Context(CPU, first.form.device_id)

    def __dealloc__(self):
        if self.weights != NULL:
            drop_weights(self.weights)

    def push(self, dict options, list rates, list decays):
        """False, with nothing queued, for a number so unusual that it is left to the operator."""
        cdef Weights* weights = self.weights
        cdef int kind = NORMAL_TASK
        cdef bint listed = self.formula in (MULTI_SGD, MULTI_SGD_MOM)
        cdef UpdateJob* job = <UpdateJob*>allocated(
            sizeof(UpdateJob) + 2 * weights.count * sizeof(float)
        )
        ATOMIC_ADD(&weights.references, 1)
        job.weights = weights
        job.rates = <float*>&job[1]
        try:
            read_settings(&job.settings, options)
            job.settings.formula = self.formula
            for i in range(weights.count):
                job.rates[2 * i] = read_in_list(rates[i]) if listed else read_alone(rates[i])
                job.rates[2 * i + 1] = read_in_list(decays[i]) if listed else read_alone(decays[i])
        except ValueError:
            free_update(job)
            return False
        # Gradients count as written too, since their layout may change.
        check(lib.push(
            run_update, job, free_update, &weights.context, NULL, 0,
            weights.handles, weights.count * weights.arrays_each, &kind, 0, "estimator_update",
        ))
        return True


cdef int read_settings(Settings* settings, dict options) except -1:
    cdef float number
    settings.clip_gradient = settings.clip_weights = -1
    for name, value in options.items():
        number = read_alone(value)
        if name == "rescale_grad":
            settings.rescale = number
        elif name == "clip_gradient":
            settings.clip_gradient = number
        elif name == "clip_weights":
            settings.clip_weights = number
        elif name == "epsilon":
            settings.epsilon = number
        elif name in ("beta2", "gamma2"):
            settings.second = number
        else:
            settings.first = number
    return 0
