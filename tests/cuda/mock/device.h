// The part of CUDA C++ that our kernels use, for building them with the host's compiler.
#include <math.h>
#include <string.h>

#include <utility>

#include "mock.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static thread_local
#define __syncthreads() mock_barrier(__LINE__)
#define __shfl_xor_sync(mask, value, bits) mock_shuffled(mask, value, bits, __LINE__)

template <class To, class From> To mock_bits(From value) {
    To result{};
    memcpy(&result, &value, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return result;
}

template <class T> T mock_shuffled(unsigned mask, T value, int bits, int line) {
    const int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    const auto sent = mock_bits<unsigned long long>(value);
    return mock_bits<T>(mock_shuffle(mask, sent, (thread ^ bits) % 32, line));
}

inline float __uint_as_float(unsigned bits) { return mock_bits<float>(bits); }
template <class T> T __ldg(const T *at) { return mock_note_read(at, sizeof(T)), *at; }

inline float half_to_float(unsigned short bits) { // one instruction on a GPU
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float finite = exponent ? ldexpf(1024 + fraction, exponent - 25) : ldexpf(fraction, -24);
    const float size = exponent < 31 ? finite : fraction ? NAN : INFINITY;
    return bits >> 15 ? -size : size;
}

// One thread runs at a time, so nothing comes between a read and a write.
inline void __threadfence() {}
template <class T> T atomicExch(T *at, T value) { return std::exchange(*at, value); }
template <class T> T atomicAdd(T *at, T value) { return atomicExch(at, *at + value); }
template <class T> T atomicMax(T *at, T value) { return atomicExch(at, *at < value ? value : *at); }
template <class T> T atomicCAS(T *at, T old, T to) { return atomicExch(at, *at == old ? to : *at); }

inline unsigned atomicInc(unsigned *at, unsigned top) {
    return atomicExch(at, *at >= top ? 0 : *at + 1);
}

template <class T> T mock_argument(T value) { return value; }

template <class T> T *mock_argument(T *address) {
    T *bytes = (T *)mock_bytes_on_this_device(address);
    if (!bytes) mock_fault("a kernel was given memory that is not its device's");
    return bytes;
}

template <class... A, size_t... I>
void mock_call(void (*kernel)(A...), void **arguments, std::index_sequence<I...>) {
    kernel(mock_argument(*(A *)arguments[I])...);
}

template <class... A> void mock_call(void (*kernel)(A...), void **arguments) {
    mock_call(kernel, arguments, std::index_sequence_for<A...>());
}

thread_local char mock_anchor;
