// Sums over all the threads that share a tile. They are taken in runs of 32 lanes,
// which suits waves of either size, and every thread must take part.
#pragma once
#include "packed.h"

namespace {

constexpr u32 runs = block_threads / 32;

DEVICE u32 run_index() { return thread_index() / 32; }

// RunTotals lies in shared memory. A barrier comes between posting and reading,
// and another one before the next posting.
struct alignas(16) RunTotals {
  u32 of[runs];

  DEVICE void post(u32 total) {
    if (thread_index() % 32 == 31) of[run_index()] = total;
  }

  DEVICE void post_sum(u32 x) { post(sum_of_32(x)); }

  // Returns the sum of x over the earlier lanes of this thread's run.
  DEVICE u32 post_scan(u32 x) {
    const u32 running = running_sum_of_32(x);
    post(running);
    return running - x;
  }

  DEVICE u32 all() const { return of[0] + of[1] + of[2] + of[3]; }

  DEVICE u32 earlier_runs() const {
    u32 sum = 0;
    UNROLL for (u32 run = 0; run < runs - 1; run++) sum += of[run] * (run < run_index());
    return sum;
  }
};

// A Checksum is one thread's share of a tile's. The checksum is linear, so the shares are added only at the end.
struct Checksum {
  u32 keys[4];
  u64 share = 0;

  DEVICE Checksum() {
    UNROLL for (u32 i = 0; i < 4; i++) {
      const u32 x = (4 * thread_index() + i + 1) * 0x9E3779B9;
      keys[i] = narrow((x ^ x >> 16) * 0x85EBCA6B | 1);
    }
  }

  DEVICE void add(const Plane &p) {
    share *= 0x9E3779B97F4A7C15;
    UNROLL for (u32 i = 0; i < 4; i++) share = multiply_add(p.words[i], keys[i], share);
  }

  // This includes a barrier. It adds in parts whose sums fit 32 bits.
  DEVICE u64 total() const {
    constexpr u32 part_bits = 22;
    SHARED RunTotals parts[3];
    UNROLL for (u32 i = 0; i < 3; i++) parts[i].post_sum(u32(share >> part_bits * i) % (1 << part_bits));
    barrier();
    return parts[0].all() + (u64(parts[1].all()) << part_bits) + (u64(parts[2].all()) << 2 * part_bits);
  }
};

}  // namespace
