// What happens to decoded values before they are stored or encoded again.
#pragma once
#include "arguments.h"

// Makes N decoded values of a term what they count as in the tensor's type.
template <class F, int N> DEVICE void amend(const Arguments &a, float *values) {
  if constexpr (requires { F::as_float16(0.0f); }) {
    if (a.dtype != float16) return;
    keep_branch();
    UNROLL for (int i = 0; i < N; i++) values[i] = F::as_float16(values[i]);
  }
}

// Applies a factor to N sums, and then the launch's format.Snap.
template <int N> DEVICE void conclude(const Arguments &a, float factor, float *sums) {
  if (factor != 1) {
    UNROLL for (int i = 0; i < N; i++) sums[i] *= factor;
  }
  if (a.snap_low) {
    keep_branch();
    UNROLL for (int i = 0; i < N; i++) {
      const float magnitude = __builtin_fabsf(sums[i]);
      if (magnitude >= float_of(a.snap_low) && magnitude < float_of(infinity_bits)) sums[i] = float_of((bits_of(sums[i]) & sign_bit) | a.snap_to);
    }
  }
}
