/* MXNet's type flags. */
#ifndef ESTIMATOR_TYPES_H
#define ESTIMATOR_TYPES_H

#include <stdint.h>

enum { T_F32 = 0, T_F64 = 1, T_F16 = 2, T_U8 = 3, T_I32 = 4, T_I8 = 5, T_I64 = 6, T_BOOL = 7,
       T_BF16 = 12 };

static inline int64_t bytes_of_type(int dtype) {
    switch (dtype) {
    case T_F64: case T_I64: return 8;
    case T_F32: case T_I32: return 4;
    case T_F16: case T_BF16: return 2;
    default: return 1;
    }
}

#endif
