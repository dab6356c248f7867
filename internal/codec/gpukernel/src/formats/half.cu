// bf16 and fp16: casts, with no scale.
#include "../kernels.h"

struct Half {
  static constexpr u32 bits = 16, scale_bytes = 0;
  static constexpr bool long_groups = false;

  bool brain;

  DEVICE explicit Half(const Arguments &a) : brain(a.option[0] == bfloat16) {}

  DEVICE void encode(const float *x, u32, u32, u32 *words) const {
    UNROLL for (int i = 0; i < 8; i += 2) words[i / 2] = brain ? word_of<bfloat16, true>(x[i], x[i + 1]) : word_of<float16, true>(x[i], x[i + 1]);
  }

  template <int V> DEVICE void decode(const u32 *words, u32, float *values) const {
    UNROLL for (int i = 0; i < V; i++) values[i] = brain ? value_at<bfloat16>(words, i) : value_at<float16>(words, i);
  }
};

FORMAT_KERNELS(half, Half)
