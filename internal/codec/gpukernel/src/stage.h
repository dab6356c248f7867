// Stage gathers a tile's encoded bytes in shared memory, so that they reach
// device memory 16 at a time wherever they start.
#pragma once
#include "base.h"

template <u32 Capacity> struct Stage {
  // Words stay aligned in here, and flush shifts them by the odd bytes. So
  // bytes + i is bound for base + i + odd.
  u8 *bytes;
  u64 base;
  u32 lead, odd;

  typedef u32 Word __attribute__((may_alias));
  typedef u32 Line __attribute__((vector_size(16), may_alias));

  DEVICE explicit Stage(u64 address) : base(address & ~15ull), lead(address & 12), odd(address & 3) {
    SHARED u8 memory[16 + Capacity + 32];
    bytes = memory + 16;
  }

  // Puts the first count of up to Max bytes. With whole_words, at and count are multiples of 4.
  template <u32 Max> DEVICE void put(u32 at, const u32 *words, u32 count, bool whole_words) const {
    u8 *to = bytes + lead + at;
    if (whole_words) {
      UNROLL for (u32 i = 0; i < Max; i += 4) if (i < count) *(Word *)(to + i) = words[i / 4];
    } else {
      UNROLL for (u32 i = 0; i < Max; i++) if (i < count) to[i] = u8(words[i / 4] >> 8 * (i % 4));
    }
  }

  // Writes the first size bytes, and not one beside them. A barrier comes first.
  template <Use use = Use::update> DEVICE void flush(u32 size) const {
    const u32 start = lead + odd, end = start + size;
    const u32 lines_start = lesser((start + 15) & ~15u, end), lines_end = greater(end & ~15u, lines_start);
    KEEP_LOOP for (u32 at = lines_start + 16 * thread_index(); at < lines_end; at += 16 * block_threads) {
      const Line line = *(const Line *)(bytes + at);
      const u32 in[5] = {*(const Word *)(bytes + at - 4), line[0], line[1], line[2], line[3]};
      u32 out[4];
      UNROLL for (int i = 0; i < 4; i++) out[i] = u32((u64(in[i + 1]) << 32 | in[i]) << 8 * odd >> 32);
      store<16, use>(true, base + at, out);
    }
    if (thread_index() < 32) {
      const bool head = thread_index() < 16;
      const u32 at = (head ? start : lines_end) + thread_index() % 16;
      if (at < (head ? lines_start : end)) {
        const u32 byte = bytes[at - odd];
        store<1, use>(true, base + at, &byte);
      }
    }
  }
};
