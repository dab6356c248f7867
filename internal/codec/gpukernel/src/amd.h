// The target's part of base.h for gfx942 and gfx950, whose waves have 64 lanes.
#pragma once

#define KERNEL(name, resident) \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(block_threads, block_threads))) void name(const Arguments a)
#define GLOBAL __attribute__((address_space(1)))

DEVICE u32 thread_index() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE u32 block_index() { return __builtin_amdgcn_workgroup_id_x(); }
DEVICE u32 band_index() { return __builtin_amdgcn_workgroup_id_y(); }

DEVICE void wave_barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

DEVICE void barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

// The instruction names its source lane in bytes.
DEVICE u32 exchange(u32 x, u32 mask) { return __builtin_amdgcn_ds_bpermute(4 * ((thread_index() & 63) ^ mask), x); }

// The instruction takes the high word first, and a byte for each selector.
DEVICE u32 spread_nibbles(u32 s) { return (s & 0xF) | (s & 0xF0) << 4 | (s & 0xF00) << 8 | (s & 0xF000) << 12; }
DEVICE u32 look_up(u32 a, u32 b, u32 s) { return __builtin_amdgcn_perm(b, a, spread_nibbles(s)); }

// Its selector for 0 is 12.
template <u32 S> DEVICE u32 pick_bytes(u32 a, u32 b) { return look_up(a, b, S | (S & 0x8888) >> 1); }

DEVICE float from_float16(u16 h) { return __builtin_bit_cast(_Float16, h); }

DEVICE u32 to_float16(float low, float high) {
  // Hidden from the optimizer, which would fuse a product into the cast and round only once.
  asm("" : "+v"(low), "+v"(high));
  return __builtin_bit_cast(u16, _Float16(low)) | u32(__builtin_bit_cast(u16, _Float16(high))) << 16;
}

DEVICE void fail_stream(u64) { __builtin_trap(); }

template <int Bytes> DEVICE u64 aligned(u64 address) { return address; }

#include "portable.h"
