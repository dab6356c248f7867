// Moves a thread's eight values of a block between device memory and its planes.
// A 16-bit type has one plane. Float32 has two, of which the high halves come first.
#pragma once
#include "packed.h"

namespace {

// Values holds a thread's values as they lie in memory. Where fewer than eight are `left`, zeros follow.
template <u32 Planes> struct Values {
  static constexpr u32 value_bytes = 2 * Planes, thread_bytes = thread_values * value_bytes, block_bytes = block_values * value_bytes;
  u32 words[4 * Planes];

  DEVICE Plane plane(u32 p) const {
    Plane out;
    UNROLL for (u32 i = 0; i < 4; i++) {
      if constexpr (Planes == 1) out.words[i] = words[i];
      else out.words[i] = look_up(words[2 * i], words[2 * i + 1], p ? 0x5410 : 0x7632);
    }
    return out;
  }

  static DEVICE Values of(const Plane *planes) {
    Values out;
    UNROLL for (u32 i = 0; i < 4 * Planes; i++) {
      if constexpr (Planes == 1) out.words[i] = planes[0].words[i];
      else out.words[i] = look_up(planes[1].words[i / 2], planes[0].words[i / 2], i % 2 ? 0x7632 : 0x5410);
    }
    return out;
  }

  // The address is aligned to 16 bytes.
  DEVICE void write(bool wanted, u64 address, int left) const {
    UNROLL for (u32 i = 0; i < Planes; i++) store<16>(wanted && left >= 8, address + 16 * i, words + 4 * i);
    if (left >= 8 || !wanted) return;
    // Tails are rare, so this loop and read_tail move the values along, which needs few registers.
    Values rest = *this;
    KEEP_LOOP for (; left > 0; left--, address += value_bytes) {
      store<value_bytes>(true, address, rest.words);
      UNROLL for (u32 i = 0; i + 1 < 4 * Planes; i++) rest.words[i] = Planes == 2 ? rest.words[i + 1] : funnel(rest.words[i], rest.words[i + 1], 16);
      rest.words[4 * Planes - 1] >>= 16;
    }
  }
};

// A Reader loads a thread's values one block ahead of their use. It touches no byte beside them.
template <u32 Planes, Use use> struct Reader {
  typedef Values<Planes> V;
  // These two are alike in all threads, which saves registers.
  u64 block;       // the address of the block that is on its way
  int block_left;  // values from there to the end of the tile, which may be negative
  const u32 skew;
  u32 coming[4 * Planes + 1] = {};

  // The tile has count values, and starts skew bytes after a multiple of 16.
  DEVICE Reader(u64 tile, u32 count, u32 skew) : block(tile), block_left(count), skew(skew) { fetch(); }

  DEVICE u64 own_address() const { return block + V::thread_bytes * thread_index(); }
  DEVICE int own_left() const { return block_left - thread_values * thread_index(); }

  DEVICE V next() {
    V v;
    UNROLL for (u32 i = 0; i < 4 * Planes; i++) v.words[i] = coming[i];
    if (splits_words()) {
      v.words[0] = pick_bytes<0x5410>(coming[0], coming[1]);
      UNROLL for (u32 i = 1; i < 4; i++) v.words[i] = funnel(coming[i], coming[i + 1], 16);
    }
    if (0 < own_left() && own_left() < 8) read_tail(v);
    block += V::block_bytes, block_left -= block_values;
    fetch();
    return v;
  }

 private:
  DEVICE bool splits_words() const { return Planes == 1 && skew % 4; }

  // Nothing here uses what it loads, for that would wait for it.
  DEVICE void fetch() {
    const u64 address = own_address();
    const bool whole = own_left() >= 8;
    if (skew == 0) {
      UNROLL for (u32 i = 0; i < Planes; i++) load<16, use>(whole, address + 16 * i, coming + 4 * i);
    } else if (splits_words()) {
      load<2, use>(whole, address, coming);
      UNROLL for (u32 i = 1; i < 4; i++) load<4, use>(whole, address + 4 * i - 2, coming + i);
      load<2, use>(whole, address + 14, coming + 4);
    } else {
      UNROLL for (u32 i = 0; i < 4 * Planes; i++) load<4, use>(whole, address + 4 * i, coming + i);
    }
  }

  DEVICE void read_tail(V &v) const {
    KEEP_LOOP for (int n = own_left() - 1; n >= 0; n--) {
      u32 value;
      load<V::value_bytes, use>(true, own_address() + V::value_bytes * n, &value);
      UNROLL for (u32 i = 4 * Planes - 1; i > 0; i--) v.words[i] = Planes == 2 ? v.words[i - 1] : funnel(v.words[i - 1], v.words[i], 16);
      v.words[0] = Planes == 2 ? value : v.words[0] << 16 | value;
    }
  }
};

// A Base reads a tile's base, or zeros if it has none, and replaces the values that have changed.
template <u32 Planes> struct Base : Reader<Planes, Use::update> {
  typedef Values<Planes> V;

  DEVICE Base(const Message &m, u32 tile)
      : Reader<Planes, Use::update>(m.base + tile * tile_blocks * V::block_bytes, tile * tile_values < m.based ? m.values_in(tile) : 0, 0) {}

  // Replaces what next has last returned.
  DEVICE void replace(bool changed, const V &v) const {
    v.write(changed, this->own_address() - V::block_bytes, this->own_left() + block_values);
  }
};

}  // namespace
