// The four forms of FP8. Ordinary arithmetic serves them all on any GPU, and
// keeps up with float32 memory. 16-bit tensors gain from NVIDIA's own casts.
#include "scaled.h"

struct FP8 : Scaled {
  static constexpr u32 each_byte = 0x01010101, magnitudes = 0x7F * each_byte, signs = 0x80 * each_byte;

  u32 mantissa, bias;

  DEVICE explicit FP8(const Arguments &a) : Scaled(a), mantissa(a.option[2]), bias(a.option[3]) {}

  // The forms with an even bias have no negative zero: that code is their NaN.
  DEVICE bool fnuz() const { return bias % 2 == 0; }

  // The magnitude's code, in the low byte. The addend's last bit is worth one
  // step at this magnitude, so the sum rounds to nearest even, and the addend's
  // low bits bring the exponent. The scale leaves nothing to saturate.
  DEVICE u32 code(float y) const {
    const u32 least_exponent = 128 - bias;
    const u32 exponent = bits_of(__builtin_fmaxf(__builtin_fabsf(y), float_of(least_exponent << 23))) >> 23;
    const u32 addend = exponent * ((1 << 23) + (1 << mantissa)) + (((23 - mantissa) << 23) - (least_exponent << mantissa));
    return bits_of(__builtin_fabsf(y) + float_of(addend));
  }

#ifdef HAS_FP8_CASTS
  template <bool E4M3> static DEVICE void cast_down(const float *x, float inverse, u32 *words) {
    UNROLL for (int i = 0; i < 8; i += 4) words[i / 4] = to_fp8<E4M3>(x[i] * inverse, x[i + 1] * inverse, x[i + 2] * inverse, x[i + 3] * inverse);
  }

  template <bool E4M3, int V> static DEVICE void cast_up(const u32 *words, u32 scale, float *values) {
    UNROLL for (int i = 0; i < V; i++) {
      const u32 pair = fp8_to_float16<E4M3>(u16(words[i / 4] >> 8 * (i & 2)));
      values[i] = value_at<float16>(&pair, i % 2) * float_of(scale);
    }
  }
#endif

  DEVICE void encode(const float *x, u32 scale, u32, u32 *words) const {
    const float inverse = 1.0f / float_of(scale);
#ifdef HAS_FP8_CASTS
    if (!fnuz()) return mantissa == 3 ? cast_down<true>(x, inverse, words) : cast_down<false>(x, inverse, words);
#endif
    UNROLL for (int i = 0; i < 8; i += 4) {
      auto at = [&](int j) { return code(x[i + j] * inverse); };
      const u32 codes = gather_bytes<0>(at(0), at(1), at(2), at(3));
      const u32 takes_sign = codes + (fnuz() ? magnitudes : signs);
      words[i / 4] = codes | (gather_signs<1>(x + i) & takes_sign);
    }
  }

  // The top bit of each byte that is NaN or infinity.
  DEVICE u32 not_finite(u32 word) const {
    const u32 carried = (word & magnitudes) + (fnuz() ? 0x7F : mantissa == 3 ? 1 : 4) * each_byte;
    return (fnuz() ? word & ~carried : carried) & signs;
  }

  template <int V> DEVICE void decode(const u32 *words, u32 scale, float *values) const {
#ifdef HAS_FP8_CASTS
    if (!fnuz()) return mantissa == 3 ? cast_up<true, V>(words, scale, values) : cast_up<false, V>(words, scale, values);
#endif
    UNROLL for (int i = 0; i < V; i++) {
      const u32 tiny = u32(int(words[i / 4] << (24 - 8 * (i % 4))) >> (mantissa + 1)) & (sign_bit | 0x7F << (23 - mantissa));
      values[i] = float_of(tiny) * float_of((254 - bias) << 23);
    }
    UNROLL for (int first = 0; first < V; first += 4) {
      // No encoder of ours writes these codes.
      const u32 word = words[first / 4], special = not_finite(word);
      if (__builtin_expect(special != 0, 0)) {
        UNROLL for (int i = 0; i < 4; i++) {
          const u32 code = word >> 8 * i & 0xFF;
          if (special >> 8 * i & 0x80) values[first + i] = float_of(code % 128 == 0x7C ? code / 128 << 31 | infinity_bits : nan_bits);
        }
      }
    }
    UNROLL for (int i = 0; i < V; i++) values[i] *= float_of(scale);
  }
};

SCALED_KERNELS(fp8, FP8)
