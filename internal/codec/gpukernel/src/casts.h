// The formats that have no scale. They have modules of their own, and every
// module can add terms that come in them.
#pragma once
#include "arguments.h"

// bf16 and fp16.
struct Half {
  static constexpr u32 bits = 16, scale_bytes = 0;
  static constexpr bool long_groups = false;

  u32 dtype;

  DEVICE explicit Half(u32 dtype) : dtype(dtype) {}
  DEVICE explicit Half(const Arguments &a) : Half(a.option[0]) {}

  DEVICE void encode(const float *x, u32, u32, u32 *words) const {
    UNROLL for (int i = 0; i < 8; i += 2) words[i / 2] = dtype == bfloat16 ? word_of<bfloat16, true>(x[i], x[i + 1]) : word_of<float16, true>(x[i], x[i + 1]);
  }

  template <int V> DEVICE void decode(const u32 *words, u32, float *values) const {
    UNROLL for (int i = 0; i < V; i++) values[i] = dtype == bfloat16 ? value_at<bfloat16>(words, i) : value_at<float16>(words, i);
  }
};

// float32 as it is.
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
