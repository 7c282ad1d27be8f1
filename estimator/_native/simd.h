/* The vectorised inner loops, built once for each instruction set and chosen at run time. */
#ifndef ESTIMATOR_SIMD_H
#define ESTIMATOR_SIMD_H

#include <math.h>
#include <stdint.h>
#include <string.h>

#include "types.h"

typedef struct {
    const char *name;
    /* Read n values, `stride` apart, as float64. */
    void (*widen)(const void *data, int dtype, int64_t start, int64_t stride, int64_t n,
                  double *out);
    /* How many rows of n scores have their label among the best k. NaN is greatest, the lower
       index wins a tie, and a label that is no class is a miss. */
    int64_t (*hits_f32)(const float *scores, int32_t n, const double *labels, int64_t rows,
                        int32_t k);
    int64_t (*hits_f64)(const double *scores, int32_t n, const double *labels, int64_t rows,
                        int32_t k);
    int32_t (*argmax_f32)(const float *row, int32_t n);
    int32_t (*argmax_f64)(const double *row, int32_t n);
    int (*any_negative)(const double *x, int64_t n);
    double (*sum)(const double *x, int64_t n);
    double (*absolute_error)(const double *x, const double *y, int64_t n);
    double (*squared_error)(const double *x, const double *y, int64_t n);
    double (*absolute_error_f32)(const float *x, const float *y, int64_t n);
    double (*squared_error_f32)(const float *x, const float *y, int64_t n);
    /* out = sums of dx*dx, dy*dy and dx*dy, where dx = x - x0 and dy = y - y0. */
    void (*products)(const double *x, const double *y, int64_t n, double x0, double y0,
                     double *out);
    /* The sum of exp(x - top), where no x exceeds top. */
    double (*sum_exp)(const double *x, int64_t n, double top);
    /* How many of x are none of 0, 1 and `other`. */
    int64_t (*count_non_flags)(const double *x, int64_t n, double other);
    /* Predict the scores above `threshold`, leaving out labels that are `ignore` or NaN. out = the
       counts of hits, predictions, labels of 1, entries, and scores outside 0 to 1. The first
       three are also added to each class's three in `table`, unless that is NULL. */
    void (*count_flags)(const double *labels, const double *scores, int64_t n, double threshold,
                        double ignore, double *table, int64_t *out);
} Loops;

static inline float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Integer arithmetic and selects only, so that it vectorises and flush-to-zero cannot touch it. */
static inline float float_from_half(uint16_t half) {
    uint32_t magnitude = half & 0x7fffu;
    uint32_t bias = magnitude >= 0x7c00u ? 0x70000000u : 0x38000000u;
    float normal = float_from_bits((magnitude << 13) + bias);
    float value = magnitude < 0x0400u ? (float)(int32_t)magnitude * 0x1p-24f : normal;
    return half & 0x8000u ? -value : value;
}

/* exp(x) for x <= 0, to 1e-11 relative. libm's would not vectorise. */
static inline double exp_nonpositive(double x) {
    const double round_to_integer = 0x1.8p52;
    double clamped = x < -700.0 ? -700.0 : x;
    double shifted = clamped * 1.4426950408889634 + round_to_integer;
    double r = clamped - (shifted - round_to_integer) * 0.6931471805599453;
    double series = 1 + r * (1 + r * (1. / 2 + r * (1. / 6 + r * (1. / 24 + r * (1. / 120
        + r * (1. / 720 + r * (1. / 5040 + r * (1. / 40320 + r * (1. / 362880)))))))));
    uint64_t bits;
    double power_of_two;
    memcpy(&bits, &shifted, sizeof bits);
    bits = (bits + 1023) << 52;
    memcpy(&power_of_two, &bits, sizeof bits);
    return series * power_of_two;
}

#define SIMD_JOIN_(a, b) a##_##b
#define SIMD_JOIN(a, b) SIMD_JOIN_(a, b)
#define SIMD_QUOTE_(a) #a
#define SIMD_QUOTE(a) SIMD_QUOTE_(a)

#define ISA baseline
#define TARGET
#include "simd_loops.h"

#if defined(__x86_64__)
#define ISA avx2
#define TARGET __attribute__((target("avx2,fma")))
#include "simd_loops.h"

#define ISA avx512
#define TARGET __attribute__((target("avx512f,avx512vl,avx512bw,avx512dq,avx2,fma")))
#include "simd_loops.h"
#endif

/* Fill `out` with the sets that this processor runs, best first, and return how many. */
static int supported_loops(const Loops **out) {
    int count = 0;
#if defined(__x86_64__)
    int avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl")
        && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq"))
        out[count++] = &loops_avx512;
    if (avx2)
        out[count++] = &loops_avx2;
#endif
    out[count++] = &loops_baseline;
    return count;
}

#endif
