// The layout of a message of the codec delta, which the Go package delta defines.
//
// "Block" here means the format's block of 1,024 values. The threads that run
// together take one tile, block after block, and each holds eight values of a block.
#pragma once
#include "../base.h"

namespace {

constexpr u32 thread_values = 8, block_values = thread_values * block_threads;
constexpr u32 tile_blocks = 8, tile_values = tile_blocks * block_values;
constexpr u32 head_bytes = 8, entry_bytes = 12;
constexpr u32 position_bits = 10, most_listed = 96, raw_block = 255, most_width = 7, escape = 7;
// No block is longer than a raw one with its header.
constexpr u32 most_block_words = 1 + block_values / 2;

DEVICE u32 divide_up(u32 n, u32 d) { return (n + d - 1) / d; }

// Message mirrors deltaMessage in delta_launch.go.
struct Message {
  u64 values, base, bytes;
  u32 count, based;
  u32 room, rank;  // Only a decode reads these.

  DEVICE u32 tiles() const { return divide_up(count, tile_values); }
  DEVICE u32 values_in(u32 tile) const { return lesser(count - tile * tile_values, tile_values); }
  DEVICE u64 entry(u32 tile) const { return bytes + head_bytes + entry_bytes * tile; }
  DEVICE u32 bodies_offset() const { return head_bytes + entry_bytes * tiles(); }
};

DEVICE u32 load_word(bool wanted, u64 address) {
  u32 word;
  load<4, Use::read>(wanted, address, &word);
  return word;
}

DEVICE void store_word(bool wanted, u64 address, u32 word) { store<4>(wanted, address, &word); }

// Passes each of count words in device memory to put, with its index. A thread
// has several loads in flight, because most bodies then take one trip to memory.
template <class Put> DEVICE void read_words(u64 address, u32 count, Put put) {
  constexpr u32 depth = 8;
  KEEP_LOOP for (u32 first = thread_index(); first < count; first += depth * block_threads) {
    u32 words[depth];
    UNROLL for (u32 i = 0; i < depth; i++) {
      words[i] = load_word(first + i * block_threads < count, address + 4 * first + 4 * i * block_threads);
    }
    UNROLL for (u32 i = 0; i < depth; i++) {
      if (first + i * block_threads < count) put(first + i * block_threads, words[i]);
    }
  }
}

}  // namespace
