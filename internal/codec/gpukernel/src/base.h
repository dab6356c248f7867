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

constexpr u32 block_threads = 128;
constexpr u32 sign_bit = 0x80000000, infinity_bits = 0x7F800000, nan_bits = 0x7FC00000;

DEVICE u32 bits_of(float x) { return __builtin_bit_cast(u32, x); }
DEVICE float float_of(u32 bits) { return __builtin_bit_cast(float, bits); }
DEVICE u32 multiply_high(u32 a, u32 b) { return u32(u64(a) * b >> 32); }
// Keeps the compiler from turning a rare branch into work for every lane.
DEVICE void keep_branch() { asm volatile(""); }
template <class T> DEVICE T lesser(T a, T b) { return a < b ? a : b; }
template <class T> DEVICE T greater(T a, T b) { return a < b ? b : a; }

// A target defines:
//
//   KERNEL(name, resident)    a kernel's header; its parameter is `a`, and its registers
//                             should leave room for that many threads on a multiprocessor
//   thread_index, block_index, band_index
//   barrier, wave_barrier     order shared memory in a block, or in a wave
//   narrow(x)                 x, which the compiler must not widen to 64 bits
//   multiply_add(a, b, c)     the 64-bit c + a*b
//   exchange(x, mask)         x of lane ^ mask; mask < 32, and the whole wave calls it
//   max_of_32(x)              the largest x in each run of 32 lanes, likewise
//   sum_of_32(x)              their sum, likewise
//   running_sum_of_32(x)      the sum over the run's lanes up to this one, likewise
//   any_in_wave(x)            whether x holds for any lane of the wave, likewise
//   pick_bytes<S>(a, b)       byte i is byte (S >> 4*i) & 15 of b:a; 8 gives 0, if a's first is below 128
//   look_up(a, b, s)          the same for an s that varies, whose nibbles are below 8
//   fill_bytes(x)             255 in each byte whose top bit is set, and 0 in the others
//   sum_of_bytes(x, c)        c plus the four bytes of x
//   funnel(low, high, n)      the low word of high:low >> (n % 32)
//   max_magnitude(m, x)       bits of the larger magnitude; a NaN is the largest
//   max_of_halves<N>(words)   the same among packed 16-bit values of either type, in the high half
//   clamped_fma(x, a, b)      min(|x|*a + b, 1) for a power of two a; it may lose what lies
//                             below x's first three fraction bits, but never gains
//   clamped_product(x, a)     min(|x|*a, 1) for a positive a
//   from_float16, to_float16, to_bfloat16
//                             IEEE casts, two at a time on the way down; any NaN may result
//   load<Bytes, Use>(wanted, address, words), store<Bytes, Use>(wanted, address, words)
//                             aligned accesses to device memory; unwanted words are zero
//   prefetch(address)         a hint that a load will follow
//   copy_line(wanted, to, address)
//                             starts to copy 16 aligned bytes to shared memory
//   commit_copies             closes the lane's present set of such copies
//   await_earlier_copies      waits for all its sets but the last
//   or_shared(word, x)        ors x into a word of shared memory, atomically
//   raise_to(address, x)      makes a word of device memory at least x, atomically
//   fail_stream(address)      fails the stream, and shows the text at that address if the target can
//
// It may also define HAS_FP8_CASTS, as nvidia.h does.
enum class Use {
  read,    // nothing writes it while this kernel runs
  last,    // no access follows, so no cache need keep it
  update,  // this kernel also writes it
};

#if defined(__NVPTX__)
#include "nvidia.h"
#elif defined(__AMDGCN__)
#include "amd.h"
#else
#include "host.h"
#endif

// Loads the first `present` of Bytes bytes that lie at any alignment.
template <u32 Bytes> DEVICE void load_bytes(u64 address, u32 present, u32 *words) {
  UNROLL for (u32 i = 0; i < Bytes; i++) {
    u32 byte;
    load<1, Use::read>(i < present, address + i, &byte);
    words[i / 4] = i % 4 ? words[i / 4] + (byte << 8 * (i % 4)) : byte;
  }
}

enum DType : u32 { float32, bfloat16, float16 };

// Value i of packed values.
template <DType T> DEVICE float value_at(const u32 *words, int i) {
  if constexpr (T == float32) return float_of(words[i]);
  if constexpr (T == bfloat16) return float_of(i & 1 ? words[i / 2] & 0xFFFF0000 : words[i / 2] << 16);
  return from_float16(u16(words[i / 2] >> 16 * (i & 1)));
}

// A word of packed values; float32 has no room for the second. Hardware
// disagrees on the bits of a NaN, and Canonical makes them the reference's.
template <DType T, bool Canonical> DEVICE u32 word_of(float low, float high) {
  if constexpr (T == float32) return Canonical && low != low ? nan_bits : bits_of(low);
  constexpr u32 nan = T == bfloat16 ? 0x7FC0 : 0x7E00;
  u32 pair = T == bfloat16 ? to_bfloat16(low, high) : to_float16(low, high);
  if (Canonical && low != low) pair = pick_bytes<0x3254>(pair, nan);
  if (Canonical && high != high) pair = pick_bytes<0x5410>(pair, nan);
  return pair;
}

// Byte N of each argument, in order.
template <u32 N> DEVICE u32 gather_bytes(u32 a, u32 b, u32 c, u32 d) {
  return pick_bytes<0x5410>(pick_bytes<0x40 + 0x11 * N>(a, b), pick_bytes<0x40 + 0x11 * N>(c, d));
}

// The sign of x[i * Step] in the top bit of byte i.
template <int Step> DEVICE u32 gather_signs(const float *x) {
  return gather_bytes<3>(bits_of(x[0]), bits_of(x[Step]), bits_of(x[2 * Step]), bits_of(x[3 * Step])) & 0x80808080;
}
