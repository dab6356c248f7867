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
template <u32 S> DEVICE u32 pick_bytes(u32 a, u32 b) {
  return __builtin_amdgcn_perm(b, a, (S & 7) | (S & 0x70) << 4 | (S & 0x700) << 8 | (S & 0x7000) << 12);
}

DEVICE float from_float16(u16 h) { return __builtin_bit_cast(_Float16, h); }

DEVICE u32 to_float16(float low, float high) {
  // Hidden from the optimizer, which would fuse a product into the cast and round only once.
  asm("" : "+v"(low), "+v"(high));
  return __builtin_bit_cast(u16, _Float16(low)) | u32(__builtin_bit_cast(u16, _Float16(high))) << 16;
}

template <int Bytes> DEVICE u64 aligned(u64 address) { return address; }

#include "portable.h"
