# Splits a long loop among threads that live only as long as it does.

import os


cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_t:
        pass

    int pthread_create(pthread_t*, const void*, void* (*)(void*) noexcept nogil, void*)
    int pthread_join(pthread_t, void**)


ctypedef void (*Part)(void* work, int64_t part, int64_t parts) noexcept nogil

cdef enum:
    MAX_THREADS = 16

cdef int64_t threads = min(
    MAX_THREADS,
    len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1,
)

cdef struct Share:
    Part function
    void* work
    int64_t part
    int64_t parts
    pthread_t thread
    bint started


cdef void* run_share(void* argument) noexcept nogil:
    cdef Share* share = <Share*>argument
    share.function(share.work, share.part, share.parts)
    return NULL


cdef void run_in_parts(Part function, void* work, int64_t most) noexcept nogil:
    cdef Share[MAX_THREADS] shares
    cdef int64_t i, parts = max(1, min(threads, most))
    for i in reversed(range(parts)):
        shares[i].function = function
        shares[i].work = work
        shares[i].part = i
        shares[i].parts = parts
        shares[i].started = i and not pthread_create(&shares[i].thread, NULL, run_share, &shares[i])
    for i in range(parts):
        if shares[i].started:
            pthread_join(shares[i].thread, NULL)
        else:
            run_share(&shares[i])
