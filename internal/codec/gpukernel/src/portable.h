// The parts of base.h that AMD and the host share, so that tests run them.
#pragma once

DEVICE u32 narrow(u32 x) { return x; }
DEVICE u64 multiply_add(u32 a, u32 b, u64 c) { return u64(a) * b + c; }
DEVICE u32 funnel(u32 low, u32 high, u32 n) { return u32((u64(high) << 32 | low) >> n % 32); }
DEVICE u32 fill_bytes(u32 x) { return (x >> 7 & 0x01010101) * 255; }
DEVICE u32 sum_of_bytes(u32 x, u32 c) { return c + (x & 255) + (x >> 8 & 255) + (x >> 16 & 255) + (x >> 24); }
DEVICE u32 max_magnitude(u32 m, float x) { return greater(m, bits_of(x) & ~sign_bit); }

template <int N> DEVICE u32 max_of_halves(const u32 *words) {
  u32 m = 0;
  UNROLL for (int i = 0; i < N; i++) m = greater(m, greater(words[i] << 16 & ~sign_bit, words[i] & 0x7FFF0000));
  return m;
}

DEVICE u32 max_of_32(u32 x) {
  UNROLL for (u32 mask = 1; mask < 32; mask *= 2) x = greater(x, exchange(x, mask));
  return x;
}

DEVICE u32 sum_of_32(u32 x) {
  UNROLL for (u32 mask = 1; mask < 32; mask *= 2) x += exchange(x, mask);
  return x;
}

DEVICE u32 running_sum_of_32(u32 x) {
  u32 all = x;
  UNROLL for (u32 mask = 1; mask < 32; mask *= 2) {
    const u32 others = exchange(all, mask);
    all += others, x += thread_index() & mask ? others : 0;
  }
  return x;
}

DEVICE bool any_in_wave(bool x) {
  const u32 half = max_of_32(x);
  return half | exchange(half, 32);
}

// With so few bits left, the sum is exact unless the product is far below b.
DEVICE float clamped_fma(float x, float a, float b) {
  return __builtin_fminf(__builtin_fmaf(float_of(bits_of(x) & 0x7FF00000), a, b), 1.0f);
}

DEVICE float clamped_product(float x, float a) { return __builtin_fminf(__builtin_fabsf(x) * a, 1.0f); }

DEVICE u32 to_bfloat16(float low, float high) {
  auto rounded = [](u32 bits) { return bits + 0x7FFF + (bits >> 16 & 1); };
  return pick_bytes<0x7632>(rounded(bits_of(low)), rounded(bits_of(high)));
}

DEVICE void prefetch(u64 address) { aligned<1>(address); }

// Words<Bytes>::type moves that many bytes in one aligned access.
template <int Bytes> struct Words { typedef u32 type __attribute__((vector_size(Bytes), may_alias)); };
template <> struct Words<2> { typedef u16 type __attribute__((may_alias)); };
template <> struct Words<1> { typedef u8 type; };

template <int Bytes, Use> DEVICE void load(bool wanted, u64 address, u32 *w) {
  typedef typename Words<Bytes>::type T;
  T x = {};
  if (wanted) x = *(const GLOBAL T *)aligned<Bytes>(address);
  if constexpr (Bytes < 4) w[0] = x;
  else __builtin_memcpy(w, &x, Bytes);
}

template <int Bytes, Use = Use::update> DEVICE void store(bool wanted, u64 address, const u32 *w) {
  typedef typename Words<Bytes>::type T;
  T x;
  if constexpr (Bytes < 4) x = T(w[0]);
  else __builtin_memcpy(&x, w, Bytes);
  if (wanted) *(GLOBAL T *)aligned<Bytes>(address) = x;
}

DEVICE void copy_line(bool wanted, u8 *to, u64 address) {
  typedef Words<16>::type Line;
  if (wanted) *(Line *)to = *(const GLOBAL Line *)aligned<16>(address);
}

DEVICE void commit_copies() {}
DEVICE void await_earlier_copies() {}

DEVICE void or_shared(u32 *word, u32 x) {
  if (x) __atomic_fetch_or(word, x, __ATOMIC_RELAXED);
}

DEVICE void raise_to(u64 address, u32 x) {
  GLOBAL u32 *word = (GLOBAL u32 *)aligned<4>(address);
  for (u32 seen = 0; seen < x && !__atomic_compare_exchange_n(word, &seen, x, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED);) {}
}
