// Copies between device addresses, for the modules peer and delta. peer.go mirrors the structures.
#pragma once
#include "base.h"

namespace {

constexpr u32 max_copies = 128;

struct Copy {
  u64 to, from, bytes;
};

struct Copies {
  Copy list[max_copies];
};

// Copies from any alignment with aligned 16-byte stores, which a link between GPUs needs for its speed.
// So many blocks share the copy, from the first on.
DEVICE void copy(const Copy &c, u32 first, u32 blocks) {
  const u64 head = lesser(-c.to % 16, c.bytes), lines = (c.bytes - head) / 16, tail = head + 16 * lines;
  const u32 t = thread_index(), skew = (c.from + head) % 4;
  u32 w[5];
  if (block_index() == first) {
    const u64 at = t < head ? t : tail + t - head;
    load<1, Use::read>(at < c.bytes, c.from + at, w);
    store<1>(at < c.bytes, c.to + at, w);
  }
  for (u64 line = (block_index() - first) * block_threads + t; line < lines; line += blocks * block_threads) {
    const u64 from = c.from + head + 16 * line;
    if (from % 16 == 0) {
      load<16, Use::read>(true, from, w);
    } else {
      UNROLL for (u32 i = 0; i < 5; i++) load<4, Use::read>(i < 4 || skew, from - skew + 4 * i, w + i);
      UNROLL for (u32 i = 0; i < 4; i++) w[i] = funnel(w[i], w[i + 1], 8 * skew);
    }
    store<16>(true, c.to + head + 16 * line, w);
  }
}

}  // namespace
