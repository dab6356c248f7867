// What MX4's two roundings share: E2M1 values under a power-of-two scale.
//
// Times 2^-126, a magnitude's float32 bits 22 to 24 are its E2M1 code: both
// formats then turn subnormal at the same point.
#pragma once
#include "../kernels.h"

struct E2M1 {
  static constexpr u32 bits = 4, scale_bytes = 1, nan_scale = 0xFF;
  static constexpr bool long_groups = false;

  u32 scale_rounding, largest_quick_scale;

  DEVICE explicit E2M1(const Arguments &a) : scale_rounding(a.option[0]), largest_quick_scale(a.option[3]) {}

  DEVICE u32 scale(u32 m) const { return lesser(greater((m + scale_rounding) >> 23, 2u), 254u) - 2; }
  static DEVICE float inverse(u32 scale) { return float_of((254 - scale) << 23); }

  // Joins the magnitudes' codes of values 0, 2, 4, 6 and 1, 3, 5, 7, a byte each, with the signs.
  static DEVICE u32 pack(u32 even, u32 odd, const float *x) {
    return (even + 16 * odd) | gather_signs<2>(x) >> 4 | gather_signs<2>(x + 1);
  }

  // The codes' values times 2^-126, with code 8 as -0.
  template <int V> static DEVICE void tiny_values(u32 word, float *values) {
    // Each half of the word gets half of the codes. A product then shifts a
    // code twice, for its magnitude and for its sign.
    if (V == 4) word = pick_bytes<0x4140>(word, 0);
    UNROLL for (int i = 0; i < V / 2; i++) {
      const u32 shift = i % 2 * 4, pair = word >> i / 2 * 8 & 0x000F000F << shift;
      values[i] = float_of(pair * (0x10400000 >> shift) & 0x81C00000);
      values[i + V / 2] = float_of(pair * (0x1040 >> shift) & 0x81C00000);
    }
  }

  template <int V> DEVICE void decode(const u32 *words, u32 scale, float *values) const {
    const float factor = float_of(scale == nan_scale ? nan_bits : greater(scale << 23, 0x00400000u));
    tiny_values<V>(words[0], values);
    // The product is exact, and adding zero turns code 8 into +0.
    UNROLL for (int i = 0; i < V; i++) values[i] = __builtin_fmaf(values[i], 0x1p126f, 0.0f) * factor;
  }

  // The largest float16 values round to 65536, which must not overflow.
  static DEVICE float as_float16(float x) { return __builtin_fabsf(x) == 65536 ? x * (65504.0f / 65536) : x; }

  // Every value is a multiple of 2^-128, so sums round alike in this unit. In it,
  // one exact product takes a subnormal number to its term, up to a scale of 2^19.
  static constexpr float sum_unit = 0x1p21f;

  template <int V> static DEVICE void add_quickly(const u32 *words, u32 scale, float *sums) {
    const float factor = float_of((scale + 108) << 23);
    const u32 codes = words[0] & 0x77777777, even_signs = words[0] << 4 & 0x80808080, odd_signs = words[0] & 0x80808080;
    auto add_four = [&]<u32 Signs>(u32 four, float *to) __attribute__((always_inline)) {
      // 16 times a magnitude, in the byte after the sign's, is that times 2^-129.
      const u32 magnitudes = look_up(0x18100800, 0x60403020, four);
      const u32 tiny[4] = {
          pick_bytes<Signs + 0x0088>(magnitudes, even_signs), pick_bytes<Signs + 0x0188>(magnitudes, odd_signs),
          pick_bytes<Signs + 0x1288>(magnitudes, even_signs), pick_bytes<Signs + 0x1388>(magnitudes, odd_signs),
      };
      UNROLL for (int i = 0; i < 4; i++) to[i] = __builtin_fmaf(float_of(tiny[i]), factor, to[i]);
    };
    add_four.template operator()<0x4000>(codes, sums);
    if constexpr (V == 8) add_four.template operator()<0x6000>(codes >> 16, sums + 4);
  }
};
