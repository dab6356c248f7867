// The rotated decoders. A tile's bytes come through shared memory, 16 an access from any alignment.
#pragma once
#include "../writer.h"
#include "groups.h"

template <u32 Bytes> DEVICE u8 *tile_rooms() {
  SHARED u8 bytes[Bytes];
  return bytes;
}

template <u32 V, bool Many, class Tile = GroupTile<V>> struct TermReader {
  const Arguments &a;
  const Tile &tile;

  // Decodes the lane's values of the piece at an address. With Many, it adds the launch's terms.
  DEVICE void run(u64 piece, float *sums) const {
    fetch(piece, 0);
    tile.format.list_levels(tile.repeats());
    if constexpr (!Many) {
      commit_copies();
      return decode(piece, 0, sums);
    }
    // Negative zero is the one number whose addition changes nothing.
    UNROLL for (u32 n = 0; n < lane_values; n++) sums[n] = -0.0f;
    KEEP_LOOP for (u32 left = a.terms, at = 0; left; left--, piece += a.term_bytes) {
      const u32 next = at == (rooms - 1) * room ? 0 : at + room;
      if (left > 1) fetch(piece + a.term_bytes, next);
      else commit_copies();
      float values[lane_values];
      decode(piece, at, values);
      UNROLL for (u32 n = 0; n < lane_values; n++) sums[n] += values[n];
      at = next;
    }
  }

 private:
  // One term is read while the next is on its way, and a slow wave may still have the one before.
  static constexpr u32 rooms = Many ? 3 : 1, room = most_tile_bytes + 32;

  static DEVICE u8 *memory() { return tile_rooms<rooms * room>(); }

  // Starts to copy the tile, and no byte from outside the piece.
  DEVICE void fetch(u64 piece, u32 to) const {
    const int size = tile.rest(), lead = u32(piece + tile.start) % 16;
    const int whole_tile = tile.most(), end = lesser(size, whole_tile), before = lesser(tile.start, 16u);
    const int ahead = tiles_ahead * whole_tile;
    KEEP_LOOP for (int at = 16 * thread_index() - lead; at < end; at += 16 * block_threads) {
      u8 *line = memory() + to + lead + at;
      const u64 from = piece + tile.start + at;
      const bool whole = at >= -before && at + 16 <= size;
      copy_line(whole, line, from);
      if (!Many && size - ahead > at) prefetch(from + ahead);
      if (__builtin_expect(whole, 1)) continue;
      KEEP_LOOP for (int i = greater(-at, 0); i < lesser(end - at, 16); i++) {
        u32 byte;
        load<1, Use::read>(true, from + i, &byte);
        line[i] = u8(byte);
      }
    }
    commit_copies();
  }

  DEVICE void decode(u64 piece, u32 at, float *values) const {
    const u32 origin = at + u32(piece + tile.start) % 16 - tile.start;
    await_earlier_copies();
    barrier();
    tile.in_frames([&]<u32 N>() __attribute__((always_inline)) {
      UNROLL for (u32 n = 0; n < lane_values; n += Frame<V, N>::values) {
        const Group group = tile.group_of(n / V);
        tile.format.template decode<V, N>(memory(), 8 * (origin + group.offset), group.sent, values + n);
      }
    });
  }
};

// Many allows several terms, and adding to the tensor.
template <u32 V, bool Many> struct RotatedDecoder : Writer<Rotated, V, 4, Many> {
  typedef Writer<Rotated, V, 4, Many> Base;
  using Base::a, Base::format, Base::piece, Base::places, Base::wanted, Base::sums;

  DEVICE explicit RotatedDecoder(const Arguments &a) : Base(a, block_index()) {}

  DEVICE void run() {
    if (piece.within >= piece.share) return;
    const u32 number = piece.band_start + piece.within;
    if constexpr (!Many) {
      if (piece.tile_slots > tile_groups) return run(ShortTile<V>(piece, format, number));
    }
    run(GroupTile<V>(piece, format, number));
  }

  template <class Tile> DEVICE void run(const Tile &tile) {
    float values[lane_values];
    TermReader<V, Many, Tile>{a, tile}.run(a.bytes + piece.first_byte, values);
    conclude<lane_values>(a, a.factor, values);
    if constexpr (!Many) {
      if (tile.plain && V == 4 && a.dtype == float32 && piece.vector >= 4) return write_plain<float32, 4>(tile, values);
      if (tile.plain && V == 8 && a.dtype == bfloat16) return write_plain<bfloat16, 2>(tile, values);
    }
    // More slots at a time would cost too many registers.
    UNROLL for (u32 first = 0; first < lane_values / V; first += 4) {
      UNROLL for (u32 k = 0; k < 4; k++) places[k] = tile.place(first + k), wanted[k] = tile.left(first + k) > 0;
      UNROLL for (u32 n = 0; n < 4 * V; n++) sums[n / V][n % V] = values[first * V + n];
      this->write_concluded();
    }
  }

  template <DType T, u32 Size, class Tile> DEVICE void write_plain(const Tile &tile, float *values) const {
    constexpr u32 slots = lane_values / V;
    bool present[slots];
    u64 addresses[slots];
    UNROLL for (u32 k = 0; k < slots; k++) present[k] = true, addresses[k] = a.values + Size * (piece.first_value + tile.place(0).col) + k * team_lanes * V * Size;
    if constexpr (V * Size == 16) this->template put<T, V, slots>(present, addresses, values);
  }
};
