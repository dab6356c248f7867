// MX4, to nearest with ties away from zero.
#include "e2m1.h"

struct MX4 : E2M1 {
  using E2M1::E2M1;

  // The codes of x[0], x[2], x[4] and x[6], a byte each.
  static DEVICE u32 codes(const float *x, float inverse) {
    u32 tiny[4];
    UNROLL for (int i = 0; i < 4; i++) {
      // A scaled magnitude of 6 is 1 here, where clamping is free. No threshold
      // has more than three fraction bits, even among subnormal values.
      const float shifted = clamped_fma(x[2 * i], inverse * 0.125f, 0.25f);
      tiny[i] = bits_of(__builtin_fmaf(shifted, 0x1p-123f, -0x1p-125f));
    }
    // Two at a time, add half a step and move the code to a byte's edge.
    auto rounded = [](u32 a, u32 b) { return pick_bytes<0x7632>(a, b) * 4 + 0x00800080; };
    return pick_bytes<0x7531>(rounded(tiny[0], tiny[1]), rounded(tiny[2], tiny[3]));
  }

  DEVICE void encode(const float *x, u32 scale, u32, u32 *words) const {
    words[0] = pack(codes(x, inverse(scale)), codes(x + 1, inverse(scale)), x);
  }
};

FORMAT_KERNELS(mx4, MX4)
