// MX4, rounded up or down by a draw that keeps each value's mean.
#include "e2m1.h"

struct StochasticMX4 : E2M1 {
  u32 key_low, key_high;

  DEVICE explicit StochasticMX4(const Arguments &a) : E2M1(a), key_low(a.option[1]), key_high(a.option[2]) {}

  // format.Draw.
  DEVICE u32 draw(u32 index) const {
    u32 h = index * 0x9E3779B1 + key_low;
    h = (h ^ h >> 16) * 0x21F0AAAD;
    return (h ^ h >> 15 ^ key_high) * 0x735A2D97 >> 10;
  }

  // The codes of x[0], x[2], x[4] and x[6], a byte each.
  DEVICE u32 codes(const float *x, float inverse, u32 index) const {
    u32 code[4];
    UNROLL for (int i = 0; i < 4; i++) {
      // Only a group at the largest scale holds magnitudes above 6.
      const float y = __builtin_fminf(__builtin_fabsf(x[2 * i]) * inverse, 6.0f);
      const u32 position = bits_of(y + __builtin_fmaxf(y, 1.0f)) - bits_of(1.0f);
      code[i] = (position + draw(index + 2 * i)) * 4;
    }
    return gather_bytes<3>(code[0], code[1], code[2], code[3]);
  }

  DEVICE void encode(const float *x, u32 scale, u32 index, u32 *words) const {
    words[0] = pack(codes(x, inverse(scale), index), codes(x + 1, inverse(scale), index + 1), x);
  }
};

FORMAT_KERNELS(mx4_stochastic, StochasticMX4)
