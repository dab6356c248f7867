// What FP8 and int8 share: a byte a value, under a float32 scale.
#pragma once
#include "../kernels.h"
#include "../long_rows.h"

struct Scaled {
  static constexpr u32 bits = 8, scale_bytes = 4, nan_scale = nan_bits;
  static constexpr bool long_groups = true;

  float largest, reciprocal;

  DEVICE explicit Scaled(const Arguments &a) : largest(float_of(a.option[0])), reciprocal(float_of(a.option[1])) {}

  // m / largest, correctly rounded, and at least 2^-126. One correction is
  // enough, because dividing by a small whole number never comes near a tie.
  DEVICE u32 scale(u32 m) const {
    const float peak = float_of(greater(m, bits_of(largest * 0x1p-126f)));
    const float estimate = peak * reciprocal;
    return bits_of(__builtin_fmaf(__builtin_fmaf(-estimate, largest, peak), reciprocal, estimate));
  }
};

#define SCALED_KERNELS(name, F) \
  FORMAT_KERNELS(name, F) \
  KERNEL(name##_encode_long, 512) { LongRowEncoder<F>(a).run(); }
