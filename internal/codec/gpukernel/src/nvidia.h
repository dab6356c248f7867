// The target's part of base.h for PTX, sm_80 and later.
#pragma once

#define KERNEL(name, resident) \
  extern "C" __attribute__((global, launch_bounds(block_threads, resident / block_threads))) \
  void name(const __attribute__((grid_constant)) Arguments a)

DEVICE u32 thread_index() { return __nvvm_read_ptx_sreg_tid_x(); }
DEVICE u32 block_index() { return __nvvm_read_ptx_sreg_ctaid_x(); }
DEVICE u32 band_index() { return __nvvm_read_ptx_sreg_ctaid_y(); }
DEVICE void barrier() { __syncthreads(); }
DEVICE void wave_barrier() { __nvvm_bar_warp_sync(~0u); }
DEVICE u32 exchange(u32 x, u32 mask) { return __nvvm_shfl_sync_bfly_i32(~0u, x, mask, 31); }
DEVICE u32 max_of_32(u32 x) { return __nvvm_redux_sync_umax(x, ~0u); }
DEVICE u32 sum_of_32(u32 x) { return __nvvm_redux_sync_add(x, ~0u); }
DEVICE bool any_in_wave(bool x) { return __nvvm_vote_any_sync(~0u, x); }
template <u32 S> DEVICE u32 pick_bytes(u32 a, u32 b) { return __nvvm_prmt(a, b, S); }
DEVICE u32 look_up(u32 a, u32 b, u32 s) { return __nvvm_prmt(a, b, s); }
DEVICE u32 fill_bytes(u32 x) { return __nvvm_prmt(x, 0, 0xBA98); }
DEVICE u32 max_magnitude(u32 m, float x) { return bits_of(__nvvm_fmax_nan_f(float_of(m), __builtin_fabsf(x))); }
DEVICE float from_float16(u16 h) { return __builtin_bit_cast(_Float16, h); }

DEVICE u32 narrow(u32 x) {
  asm("" : "+r"(x));
  return x;
}

// A float16 magnitude is ordered as the bfloat16 with its bits, which is NaN only if it is NaN itself.
// Taking signs off first would cost more than following both extremes.
template <int N> DEVICE u32 max_of_halves(const u32 *words) {
  u32 high = words[0], low = words[0];
  UNROLL for (int i = 1; i < N; i++) asm("max.NaN.bf16x2 %0, %0, %2; min.NaN.bf16x2 %1, %1, %2;" : "+&r"(high), "+&r"(low) : "r"(words[i]));
  asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(high) : "r"(low ^ 0x80008000));
  return greater(high << 16 & ~sign_bit, high & 0x7FFF0000);
}

DEVICE u32 funnel(u32 low, u32 high, u32 n) {
  asm("shf.r.wrap.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(n));
  return low;
}

DEVICE u32 running_sum_of_32(u32 x) {
  UNROLL for (u32 step = 1; step < 32; step *= 2) {
    asm volatile("{.reg .pred p; .reg .b32 y; shfl.sync.up.b32 y|p, %0, %1, 0, -1; @p add.u32 %0, %0, y;}" : "+r"(x) : "r"(step));
  }
  return x;
}

DEVICE u32 sum_of_bytes(u32 x, u32 c) {
  asm("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(c) : "r"(x), "r"(0x01010101));
  return c;
}

DEVICE u64 multiply_add(u32 a, u32 b, u64 c) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(c) : "r"(a), "r"(b));
  return c;
}

DEVICE float clamped_fma(float x, float a, float b) {
  asm("fma.rz.sat.f32 %0, %1, %2, %3;" : "=f"(x) : "f"(__builtin_fabsf(x)), "f"(a), "f"(b));
  return x;
}

DEVICE float clamped_product(float x, float a) {
  asm("mul.rn.sat.f32 %0, %1, %2;" : "=f"(x) : "f"(__builtin_fabsf(x)), "f"(a));
  return x;
}

DEVICE u32 to_float16(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE u32 to_bfloat16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

#if __CUDA_ARCH__ >= 900
#define HAS_FP8_CASTS

// Casts four values to e4m3fn or e5m2, and two back.
template <bool E4M3> DEVICE u32 to_fp8(float a, float b, float c, float d) {
  u32 word;
#define TO_FP8(form) \
  asm("{.reg .b16 low, high; cvt.rn.satfinite." form ".f32 low, %2, %1; cvt.rn.satfinite." form ".f32 high, %4, %3; mov.b32 %0, {low, high};}" \
      : "=r"(word) : "f"(a), "f"(b), "f"(c), "f"(d))
  if constexpr (E4M3) TO_FP8("e4m3x2");
  else TO_FP8("e5m2x2");
  return word;
}

template <bool E4M3> DEVICE u32 fp8_to_float16(u16 codes) {
  u32 pair;
  if constexpr (E4M3) asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  else asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(pair) : "h"(codes));
  return pair;
}
#endif

DEVICE void prefetch(u64 address) { asm volatile("prefetch.global.L2 [%0];" : : "l"(address)); }

DEVICE void copy_line(bool wanted, u8 *to, u64 address) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p cp.async.cg.shared.global.L2::256B [%1], [%2], 16;}"
               : : "r"(u32(wanted)), "r"(u32(u64((__attribute__((address_space(3))) u8 *)to))), "l"(address) : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" : : : "memory"); }
DEVICE void await_earlier_copies() { asm volatile("cp.async.wait_group 1;" : : : "memory"); }

// Lanes that reach one word take turns, so those with nothing to add stay out.
DEVICE void or_shared(u32 *word, u32 x) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p red.shared.or.b32 [%0], %1;}"
               : : "r"(u32(u64((__attribute__((address_space(3))) u32 *)word))), "r"(x) : "memory");
}

DEVICE void raise_to(u64 address, u32 x) { asm volatile("red.global.max.u32 [%0], %1;" : : "l"(address), "r"(x)); }

// The driver supplies this function, and prints its text when the host next waits for the device.
extern "C" __attribute__((device)) void __assertfail(const char *text, const char *file, u32 line, const char *function, u64 char_size);

DEVICE void fail_stream(u64 address) {
  asm volatile("membar.sys;" : : : "memory");
  __assertfail((const char *)address, "mxcomm", 0, "kernel", 1);
}

// Loads are predicated by hand: behind branches they would not be in flight together.
#define LOAD_IF(load, ...) \
  asm volatile("{.reg .pred p; setp.ne.u32 p, %[wanted], 0; @p ld.global" load ", [%[address]];}" \
               : __VA_ARGS__ : [wanted] "r"(u32(wanted)), [address] "l"(address))
#define LOAD(cache) \
  if constexpr (Bytes == 1) LOAD_IF(cache ".u8 %0", "+r"(w[0])); \
  if constexpr (Bytes == 2) LOAD_IF(cache ".u16 %0", "+r"(w[0])); \
  if constexpr (Bytes == 4) LOAD_IF(cache ".u32 %0", "+r"(w[0])); \
  if constexpr (Bytes == 8) LOAD_IF(cache ".v2.u32 {%0, %1}", "+r"(w[0]), "+r"(w[1])); \
  if constexpr (Bytes == 16) LOAD_IF(cache ".v4.u32 {%0, %1, %2, %3}", "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3]));

template <int Bytes, Use use> DEVICE void load(bool wanted, u64 address, u32 *w) {
  UNROLL for (int i = 0; 4 * i < Bytes; i++) w[i] = 0;
  if constexpr (use == Use::read) { LOAD(".nc") }
  if constexpr (use == Use::last) { LOAD(".cs.nc") }
  if constexpr (use == Use::update) { LOAD("") }
}

#define STORE_IF(store, ...) \
  asm volatile("{.reg .pred p; setp.ne.u32 p, %[wanted], 0; @p st.global" store ";}" \
               : : "l"(address), __VA_ARGS__, [wanted] "r"(u32(wanted)))
#define STORE(cache) \
  if constexpr (Bytes == 1) STORE_IF(cache ".u8 [%0], %1", "r"(w[0])); \
  if constexpr (Bytes == 2) STORE_IF(cache ".u16 [%0], %1", "r"(w[0])); \
  if constexpr (Bytes == 4) STORE_IF(cache ".u32 [%0], %1", "r"(w[0])); \
  if constexpr (Bytes == 8) STORE_IF(cache ".v2.u32 [%0], {%1, %2}", "r"(w[0]), "r"(w[1])); \
  if constexpr (Bytes == 16) STORE_IF(cache ".v4.u32 [%0], {%1, %2, %3, %4}", "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));

template <int Bytes, Use use = Use::update> DEVICE void store(bool wanted, u64 address, const u32 *w) {
  if constexpr (use == Use::last) { STORE(".cs") }
  else { STORE("") }
}
