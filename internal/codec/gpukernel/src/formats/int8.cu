// Whole numbers from -127 to 127.
#include "scaled.h"

struct Int8 : Scaled {
  using Scaled::Scaled;

  // One step more, and 127 times the scale would be infinite.
  DEVICE u32 scale(u32 m) const { return lesser(Scaled::scale(m), 0x7C010203u); }

  DEVICE void encode(const float *x, u32 scale, u32, u32 *words) const {
    const float inverse = 1.0f / float_of(scale);
    // The sum has no bits for a fraction, so its low byte is the nearest even code.
    auto code = [&](int i) { return bits_of(x[i] * inverse + 0x1.8p23f); };
    UNROLL for (int i = 0; i < 8; i += 4) words[i / 4] = gather_bytes<0>(code(i), code(i + 1), code(i + 2), code(i + 3));
  }

  template <int V> DEVICE void decode(const u32 *words, u32 scale, float *values) const {
    UNROLL for (int i = 0; i < V; i++) values[i] = float((signed char)(words[i / 4] >> 8 * (i % 4))) * float_of(scale);
  }
};

SCALED_KERNELS(int8, Int8)
