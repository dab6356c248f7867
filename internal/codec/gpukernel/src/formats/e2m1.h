// What MX4's two roundings share: E2M1 values under a power-of-two scale.
//
// Times 2^-126, a magnitude's float32 bits 22 to 24 are its E2M1 code: both
// formats then turn subnormal at the same point.
#pragma once
#include "../kernels.h"

struct E2M1 {
  static constexpr u32 bits = 4, scale_bytes = 1, nan_scale = 0xFF;
  static constexpr bool long_groups = false;

  u32 scale_rounding;

  DEVICE explicit E2M1(const Arguments &a) : scale_rounding(a.option[0]) {}

  DEVICE u32 scale(u32 m) const { return lesser(greater((m + scale_rounding) >> 23, 2u), 254u) - 2; }
  static DEVICE float inverse(u32 scale) { return float_of((254 - scale) << 23); }

  // Joins the magnitudes' codes of values 0, 2, 4, 6 and 1, 3, 5, 7, a byte each, with the signs.
  static DEVICE u32 pack(u32 even, u32 odd, const float *x) {
    return (even + 16 * odd) | gather_signs<2>(x) >> 4 | gather_signs<2>(x + 1);
  }

  template <int V> DEVICE void decode(const u32 *words, u32 scale, float *values) const {
    const float factor = float_of(scale == nan_scale ? nan_bits : greater(scale << 23, 0x00400000u));
    UNROLL for (int i = 0; i < V; i++) {
      const u32 tiny = u32(int(words[0] << (28 - 4 * i)) >> 6) & 0x81C00000;
      // The product is exact, and adding zero turns code 8 into +0.
      values[i] = __builtin_fmaf(float_of(tiny), 0x1p126f, 0.0f) * factor;
    }
  }
};
