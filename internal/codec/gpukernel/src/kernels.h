// A format is a structure with:
//
//   bits, scale_bytes     the sizes of a value and of a group's scale
//   long_groups           whether a group may exceed 256 values, or be a whole row
//   a constructor         from the launch's Arguments
//   nan_scale             the scale of a group that is not finite
//   scale(m)              the scale for the bits of a group's largest magnitude
//   encode(x, scale, index, words)
//                         eight values, the first at that index in the tensor
//   decode<V>(words, scale, values)
//                         the V values in words, 4 or 8
//
// A format without scales needs neither nan_scale nor scale.
#pragma once
#include "decode.h"
#include "encode.h"

#define FORMAT_KERNELS(name, F) \
  KERNEL(name##_encode, 1024) { Encoder<F, false>(a).run(); } \
  KERNEL(name##_encode_general, 512) { Encoder<F, true>(a).run(); } \
  KERNEL(name##_decode, 768) { Decoder<F, false>(a).run(); } \
  KERNEL(name##_decode_general, 512) { Decoder<F, true>(a).run(); }
