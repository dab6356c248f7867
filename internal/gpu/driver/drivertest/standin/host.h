// The target's part of the kernels' base.h, for the host. lanes.cc runs each
// thread of a block as a fiber.
#pragma once
#include <cmath>

#define KERNEL(name, resident) \
  static void name##_thread(const Arguments &a); \
  extern "C" void name(const void *a) { name##_thread(*(const Arguments *)a); } \
  static void name##_thread(const Arguments &a)
#define GLOBAL

u32 thread_index();
u32 block_index();
u32 band_index();
void barrier();
void wave_barrier();
u32 exchange(u32 x, u32 mask);

// Returns address, or fails the launch as a GPU would and returns a harmless one.
u64 check_access(u64 address, u32 size);
template <int Bytes> u64 aligned(u64 address) { return check_access(address, Bytes); }

// Prints the text at that address, as NVIDIA's driver does, and fails the launch.
void fail_stream(u64 address);

// From 8 on, a selector repeats a byte's top bit, as on NVIDIA.
inline u32 look_up(u32 a, u32 b, u32 s) {
  auto byte = [&](int i) {
    const u8 picked = u8((u64(b) << 32 | a) >> 8 * (s >> 4 * i & 7));
    return u32(s >> 4 * i & 8 ? picked / 128 * 255 : picked) << 8 * i;
  };
  return byte(0) | byte(1) | byte(2) | byte(3);
}

template <u32 S> u32 pick_bytes(u32 a, u32 b) { return look_up(a, b, S); }

inline float from_float16(u16 h) {
  const u32 code = h & 0x7FFF;
  const float x = code > 0x7C00 ? NAN : code == 0x7C00 ? INFINITY : float_of(code << 13) * 0x1p112f;
  return h & 0x8000 ? -x : x;
}

inline u32 to_float16(float low, float high) {
  auto cast = [](float x) -> u32 {
    const u32 sign = bits_of(x) >> 16 & 0x8000;
    if (!(std::fabs(x) < 65520)) return sign | 0x7C00;
    const int exponent = greater(std::ilogb(x), -14);
    return sign | (((exponent + 14) << 10) + u32(std::nearbyint(std::ldexp(std::fabs(x), 10 - exponent))));
  };
  return cast(low) | cast(high) << 16;
}

#include "portable.h"
