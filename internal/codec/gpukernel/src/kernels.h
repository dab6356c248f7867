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
// A format without scales needs neither nan_scale nor scale. A format may have:
//
//   as_float16(x)         what a decoded value counts as for a float16 tensor
//   add_quickly<V>(words, scale, sums)
//                         a shortcut for adding a term, to sums that count in sum_unit and
//                         start at +0; it serves scales up to largest_quick_scale
//
// A format with long_groups has one more kernel: see formats/scaled.h. The rotated
// formats do not fit this, and have their own kernels in rotated/.
#pragma once
#include "decode.h"
#include "sum.h"

#define FORMAT_KERNELS(name, F) \
  KERNEL(name##_encode, 1024) { Encoder<F, false>(a).run(); } \
  KERNEL(name##_encode_general, 512) { Encoder<F, true>(a).run(); } \
  KERNEL(name##_decode, 768) { Decoder<F, 4, false>(a).run(); } \
  KERNEL(name##_decode_add, 512) { Decoder<F, 4, true>(a).run(); } \
  KERNEL(name##_decode_wide, 768) { Decoder<F, 8, false>(a).run(); } \
  KERNEL(name##_sum_encode, 1024) { SumEncoder<ShortGroups<F>>(a).run(); } \
  KERNEL(name##_sum_encode_16, 1024) { SumEncoder<ShortGroups<F>>(a).run(Half(a.summands().dtype)); } \
  KERNEL(name##_sum_encode_32, 768) { SumEncoder<ShortGroups<F>>(a).run(None(a)); } \
  KERNEL(name##_sum_decode, 1024) { SumDecoder<F>(a).run(); }
