// Types, and the few operations that each target spells in its own way.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#if defined(__NVPTX__) || defined(__AMDGCN__)
#define DEVICE __attribute__((device, always_inline)) inline
#define SHARED __attribute__((shared, aligned(16)))
#define UNROLL _Pragma("unroll")
#define KEEP_LOOP _Pragma("nounroll")
#else
#define DEVICE inline
#define SHARED alignas(16) static
#define UNROLL
#define KEEP_LOOP
#endif

#ifndef THREADS
#define THREADS 256
#endif
constexpr u32 block_threads = THREADS;
constexpr u32 sign_bit = 0x80000000, infinity_bits = 0x7F800000, nan_bits = 0x7FC00000;

DEVICE u32 bits_of(float x) { return __builtin_bit_cast(u32, x); }
DEVICE float float_of(u32 bits) { return __builtin_bit_cast(float, bits); }
DEVICE u32 multiply_high(u32 a, u32 b) { return u32(u64(a) * b >> 32); }
template <class T> DEVICE T lesser(T a, T b) { return a < b ? a : b; }
template <class T> DEVICE T greater(T a, T b) { return a < b ? b : a; }

// A target defines:
//
//   KERNEL(name)              a kernel's header; its parameter is `a`
//   thread_index, block_index, barrier
//   narrow(x)                 x, which the compiler must not widen to 64 bits
//   multiply_add(a, b, c)     the 64-bit c + a*b
//   exchange(x, mask)         x of lane ^ mask; mask < 32, and the whole wave calls it
//   pick_bytes<S>(a, b)       byte i is byte (S >> 4*i) & 7 of b:a
//   max_magnitude(m, x)       bits of the larger magnitude; a NaN is the largest
//   from_float16, to_float16, to_bfloat16
//                             IEEE casts, two at a time on the way down; any NaN may result
//   load<Bytes, Use>(wanted, address, words), store<Bytes>(wanted, address, words)
//                             aligned accesses to device memory; unwanted words are zero
enum class Use {
  once,    // read-only, and not needed again
  shared,  // read-only, and neighbouring lanes read the same line
  update,  // this kernel also writes it
};

#if defined(__NVPTX__)
#include "nvidia.h"
#elif defined(__AMDGCN__)
#include "amd.h"
#else
#include "host.h"
#endif

// Hardware disagrees on the bits of a NaN, and we want equal bytes everywhere.
DEVICE u32 canonical_float32(float x) { return x != x ? nan_bits : bits_of(x); }

DEVICE u32 canonical_pair(u32 pair, float low, float high, u32 nan) {
  if (low != low) pair = pick_bytes<0x3254>(pair, nan);
  if (high != high) pair = pick_bytes<0x5410>(pair, nan);
  return pair;
}
DEVICE u32 canonical_bfloat16(float low, float high) { return canonical_pair(to_bfloat16(low, high), low, high, 0x7FC0); }
DEVICE u32 canonical_float16(float low, float high) { return canonical_pair(to_float16(low, high), low, high, 0x7E00); }

// Value i of packed 16-bit values.
DEVICE float bfloat16_at(const u32 *words, int i) { return float_of(i & 1 ? words[i / 2] & 0xFFFF0000 : words[i / 2] << 16); }
DEVICE float float16_at(const u32 *words, int i) { return from_float16(u16(words[i / 2] >> 16 * (i & 1))); }

// Byte N of each argument, in order.
template <u32 N> DEVICE u32 gather_bytes(u32 a, u32 b, u32 c, u32 d) {
  return pick_bytes<0x5410>(pick_bytes<0x40 + 0x11 * N>(a, b), pick_bytes<0x40 + 0x11 * N>(c, d));
}

// The sign of x[i * Step] in the top bit of byte i.
template <int Step> DEVICE u32 gather_signs(const float *x) {
  return gather_bytes<3>(bits_of(x[0]), bits_of(x[Step]), bits_of(x[2 * Step]), bits_of(x[3 * Step])) & 0x80808080;
}
