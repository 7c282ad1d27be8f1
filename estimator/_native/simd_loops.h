/* The body of every loop in `Loops`. simd.h includes it once for each ISA and TARGET. */
#define LOOP(type, name) static TARGET type SIMD_JOIN(name, ISA)

#define WIDEN(type, convert)                                                                   \
    {                                                                                          \
        const type *values = (const type *)data + start;                                       \
        if (stride == 1)                                                                       \
            for (int64_t i = 0; i < n; i++) out[i] = convert(values[i]);                       \
        else                                                                                   \
            for (int64_t i = 0; i < n; i++) out[i] = convert(values[i * stride]);              \
        return;                                                                                \
    }
#define FROM_BFLOAT(bits) float_from_bits((uint32_t)(bits) << 16)

LOOP(void, widen)(const void *data, int dtype, int64_t start, int64_t stride, int64_t n,
                  double *restrict out) {
    switch (dtype) {
    case T_F32: WIDEN(float, (double))
    case T_F64: WIDEN(double, (double))
    case T_F16: WIDEN(uint16_t, float_from_half)
    case T_BF16: WIDEN(uint16_t, FROM_BFLOAT)
    case T_I32: WIDEN(int32_t, (double))
    case T_I64: WIDEN(int64_t, (double))
    case T_I8: WIDEN(int8_t, (double))
    default: WIDEN(uint8_t, (double))
    }
}

/* Counting the scores that beat the label's needs neither an argmax nor a sort. */
#define HITS(name, type)                                                                       \
    LOOP(int64_t, name)(const type *row, int32_t n, const double *labels, int64_t rows,        \
                        int32_t k) {                                                           \
        int64_t hits = 0;                                                                      \
        for (int64_t r = 0; r < rows; r++, row += n) {                                         \
            if (!(labels[r] > -1 && labels[r] < n)) continue;                                  \
            const int32_t target = (int32_t)labels[r];                                         \
            const type score = row[target];                                                    \
            int32_t ahead = 0, level_or_ahead = 0;                                             \
            if (score != score) {                                                              \
                for (int32_t i = 0; i < target; i++) ahead += row[i] != row[i];                \
                level_or_ahead = ahead + 1;                                                    \
            } else if (n <= 16 && (rows - r) * n >= 16) {                                      \
                /* One fixed-width read, into the next rows, beats a loop over a short one. */ \
                int32_t both = 0;                                                              \
                _Pragma("omp simd reduction(+ : both)")                                        \
                for (int32_t i = 0; i < 16; i++)                                               \
                    both += (!(row[i] <= score) + 256 * !(row[i] < score)) & -(i < n);         \
                ahead = both & 255;                                                            \
                level_or_ahead = both >> 8;                                                    \
            } else {                                                                           \
                for (int32_t i = 0; i < n; i++) {                                              \
                    ahead += !(row[i] <= score);                                               \
                    level_or_ahead += !(row[i] < score);                                       \
                }                                                                              \
            }                                                                                  \
            if (level_or_ahead != ahead + 1 && ahead < k)                                      \
                for (int32_t i = 0; i < target; i++) ahead += row[i] == score;                 \
            hits += ahead < k;                                                                 \
        }                                                                                      \
        return hits;                                                                           \
    }
HITS(hits_f32, float)
HITS(hits_f64, double)

#define ARGMAX(name, type)                                                                     \
    LOOP(int32_t, name)(const type *row, int32_t n) {                                          \
        type top = row[0];                                                                     \
        int32_t first = 0, nans = 0;                                                           \
        if (n < 32) {                                                                          \
            for (int32_t i = 0; i < n; i++) {                                                  \
                nans += row[i] != row[i];                                                      \
                first = row[i] > top ? i : first;                                              \
                top = row[i] > top ? row[i] : top;                                             \
            }                                                                                  \
        } else {                                                                               \
            _Pragma("omp simd reduction(max : top) reduction(+ : nans)")                       \
            for (int32_t i = 0; i < n; i++) {                                                  \
                nans += row[i] != row[i];                                                      \
                top = row[i] > top ? row[i] : top;                                             \
            }                                                                                  \
            first = n - 1;                                                                     \
            for (int32_t i = 0; i < n; i++) {                                                  \
                int32_t candidate = row[i] == top ? i : n;                                     \
                first = candidate < first ? candidate : first;                                 \
            }                                                                                  \
        }                                                                                      \
        if (nans)                                                                              \
            for (first = 0; first < n - 1 && row[first] == row[first];) first++;               \
        return first;                                                                          \
    }
ARGMAX(argmax_f32, float)
ARGMAX(argmax_f64, double)

LOOP(int, any_negative)(const double *x, int64_t n) {
    int64_t count = 0;
    for (int64_t i = 0; i < n; i++) count += x[i] < 0;
    return count != 0;
}

#define SUM_OF(term)                                                                           \
    double total = 0;                                                                          \
    _Pragma("omp simd reduction(+ : total)")                                                   \
    for (int64_t i = 0; i < n; i++) total += (term);                                           \
    return total;

LOOP(double, sum)(const double *x, int64_t n) { SUM_OF(x[i]) }

LOOP(double, absolute_error)(const double *x, const double *y, int64_t n) {
    SUM_OF(fabs(x[i] - y[i]))
}

LOOP(double, squared_error)(const double *x, const double *y, int64_t n) {
    SUM_OF((x[i] - y[i]) * (x[i] - y[i]))
}

LOOP(double, absolute_error_f32)(const float *x, const float *y, int64_t n) {
    SUM_OF(fabs((double)x[i] - y[i]))
}

LOOP(double, squared_error_f32)(const float *x, const float *y, int64_t n) {
    SUM_OF(((double)x[i] - y[i]) * ((double)x[i] - y[i]))
}

LOOP(double, sum_exp)(const double *x, int64_t n, double top) {
    SUM_OF(exp_nonpositive(x[i] - top))
}

LOOP(void, products)(const double *x, const double *y, int64_t n, double x0, double y0,
                     double *out) {
    double xx = 0, yy = 0, xy = 0;
#pragma omp simd reduction(+ : xx, yy, xy)
    for (int64_t i = 0; i < n; i++) {
        double dx = x[i] - x0, dy = y[i] - y0;
        xx += dx * dx;
        yy += dy * dy;
        xy += dx * dy;
    }
    out[0] = xx;
    out[1] = yy;
    out[2] = xy;
}

LOOP(int64_t, count_non_flags)(const double *x, int64_t n, double other) {
    int64_t count = 0;
    for (int64_t i = 0; i < n; i++) count += (x[i] != 0) & (x[i] != 1) & (x[i] != other);
    return count;
}

LOOP(void, count_flags)(const double *labels, const double *scores, int64_t n, double threshold,
                        double ignore, double *restrict table, int64_t *out) {
    int64_t hits = 0, predicted = 0, labelled = 0, entries = 0, outside = 0;
    for (int64_t i = 0; i < n; i++) {
        const int64_t kept = (labels[i] != ignore) & (labels[i] == labels[i]);
        const int64_t said = kept & (scores[i] > threshold), is_set = kept & (labels[i] == 1);
        hits += said & is_set, predicted += said, labelled += is_set, entries += kept;
        outside += kept & ((scores[i] < 0) | (scores[i] > 1));
    }
    out[0] = hits, out[1] = predicted, out[2] = labelled, out[3] = entries, out[4] = outside;
    if (!table) return;
    for (int64_t i = 0; i < n; i++) {
        const double kept = (labels[i] != ignore) & (labels[i] == labels[i]) ? 1 : 0;
        const double said = scores[i] > threshold ? kept : 0, is_set = labels[i] == 1 ? kept : 0;
        table[3 * i] += said * is_set, table[3 * i + 1] += said, table[3 * i + 2] += is_set;
    }
}

#define ENTRY(loop) .loop = SIMD_JOIN(loop, ISA)
static const Loops SIMD_JOIN(loops, ISA) = {
    .name = SIMD_QUOTE(ISA),
    ENTRY(widen), ENTRY(hits_f32), ENTRY(hits_f64), ENTRY(argmax_f32), ENTRY(argmax_f64),
    ENTRY(any_negative), ENTRY(sum), ENTRY(absolute_error), ENTRY(squared_error),
    ENTRY(absolute_error_f32), ENTRY(squared_error_f32), ENTRY(products), ENTRY(sum_exp),
    ENTRY(count_non_flags), ENTRY(count_flags),
};

#undef ENTRY
#undef SUM_OF
#undef ARGMAX
#undef HITS
#undef FROM_BFLOAT
#undef WIDEN
#undef LOOP
#undef TARGET
#undef ISA
