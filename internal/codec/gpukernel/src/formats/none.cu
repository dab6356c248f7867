// float32 as it is.
#include "../kernels.h"

struct None {
  static constexpr u32 bits = 32, scale_bytes = 0;
  static constexpr bool long_groups = false;

  bool verbatim;

  DEVICE explicit None(const Arguments &a) : verbatim(a.verbatim) {}

  DEVICE void encode(const float *x, u32, u32, u32 *words) const {
    UNROLL for (int i = 0; i < 8; i++) words[i] = verbatim ? bits_of(x[i]) : word_of<float32, true>(x[i], 0);
  }

  template <int V> DEVICE void decode(const u32 *words, u32, float *values) const {
    UNROLL for (int i = 0; i < V; i++) values[i] = float_of(words[i]);
  }
};

FORMAT_KERNELS(none, None)
