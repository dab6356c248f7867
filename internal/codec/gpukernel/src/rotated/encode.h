// The rotated encoders. They read values as the other formats' skeleton does.
#pragma once
#include "../encode.h"
#include "decode.h"

template <bool General> struct RotatedEncoder : Encoder<Rotated, General> {
  typedef Encoder<Rotated, General> Base;
  using Base::a, Base::format, Base::piece, Base::feedback, Base::places, Base::left, Base::x;
  static constexpr u32 depth = lane_values / 8;
  // Room for all of a block's tiles: grid.go has the same number.
  typedef Stage<General ? most_tile_bytes : 26 << 10> TileStage;

  DEVICE explicit RotatedEncoder(const Arguments &a) : Base(a) {}

  // Sums encodes the sum of terms in the launch's format, and not the tensor.
  template <bool Sums> DEVICE void run() {
    if (piece.within >= piece.share) return;
    u32 number = piece.band_start + piece.within;
    if constexpr (General) {
      encode<Sums>(GroupTile<8>(piece, format, number));
    } else if (piece.tile_slots > tile_groups) {
      encode<false>(ShortTile<8>(piece, format, number));
    } else {
      number *= a.rounds;
      const u32 end = lesser(number + a.rounds, (piece.slots - 1) / tile_groups + 1);
      const u32 whole_tiles = piece.cols % group_values ? piece.cols / tile_values : piece.slots / tile_groups;
      if (a.dtype == bfloat16 && piece.vector == 8 && number < whole_tiles) {
        encode_whole_bfloat16(number, lesser(end, whole_tiles));
        number = whole_tiles;
      }
      KEEP_LOOP for (; number < end; number++) encode<false>(GroupTile<8>(piece, format, number));
    }
  }

 private:
  template <bool Sums, class Tile> DEVICE void encode(const Tile &tile) {
    if constexpr (Sums) {
      TermReader<8, true>{a, tile}.run(a.values + a.summands().first_byte[piece.number], x[0]);
      locate(tile);
      conclude<lane_values>(a, a.summands().factor, x[0]);
      // What the terms hold beyond a row's end is not ours.
      UNROLL for (int n = 0; n < int(lane_values); n++) x[n / 8][n % 8] = n % 8 < left[n / 8] ? x[n / 8][n % 8] : 0.0f;
      this->add_residual();
    } else {
      read(tile);
      format.list_levels();
      barrier();
    }

    Quads quads;
    u32 scales[depth] = {};  // of the frames that start in each slot
    tile.in_frames([&]<u32 N>() __attribute__((always_inline)) {
      UNROLL for (u32 k = 0; k < depth; k += Frame<8, N>::values / 8) scales[k] = format.template encode<N>(x[k], quads + 2 * k);
    });
    const TileStage stage(a.bytes + piece.first_byte + tile.start);
    auto group_at = [&](u32 k) { return stage.lead + tile.group_of(k).offset - tile.start; };
    u8 *slots[depth];
    bool sent[depth];
    UNROLL for (u32 k = 0; k < depth; k++) {
      slots[k] = stage.bytes + group_at(k) + tile.within(k) / 8 * format.r.bits, sent[k] = tile.sends(k);
      if (sent[k] && tile.within(k) == 0) *(Pair *)(slots[k] + tile.group_of(k).sent / 8 * format.r.bits) = u16(scales[k]);
    }
    with_width([&]<u32 Bits>() __attribute__((always_inline)) {
      UNROLL for (u32 k = 0; k < depth; k++) if (sent[k]) put<Bits>(slots[k], quads + 2 * k);
    });
    barrier();
    stage.flush(tile.size());
    if constexpr (General) {
      if (!feedback) return;
      float decoded[depth][8];
      format.template decode<8, group_values>(stage.bytes, 8 * group_at(0), tile.own.sent, decoded[0]);
      UNROLL for (u32 k = 0; k < depth; k++) this->store_residual(k, decoded[k]);
    }
  }

  // Arithmetic is the limit here. So a block takes several tiles of whole groups, loads
  // one while it encodes another, and flushes them together.
  DEVICE void encode_whole_bfloat16(u32 number, u32 end) const {
    const u32 team = thread_index() / team_lanes, size = tile_groups * format.group_bytes();
    const TileStage stage(a.bytes + piece.first_byte + number * size);
    u8 *slot = stage.bytes + stage.lead + team * format.group_bytes() + team_lane() * format.r.bits;
    u32 words[lane_values / 2];
    auto address = [&](u32 tile) {
      const Place p = piece.place(tile * tile_groups + team);
      return piece.template address<2>(a.values, {p.row, p.col * (group_values / 8) + team_column<8>(0)});
    };
    u64 values = address(number);
    auto fetch = [&]() __attribute__((always_inline)) {
      UNROLL for (u32 k = 0; k < depth; k++) load<16, Use::read>(true, values + 2 * 8 * team_lanes * k, words + 4 * k);
    };
    fetch();
    format.list_levels();
    barrier();
    KEEP_LOOP for (u32 next = number + 1; next <= end; next++, slot += size) {
      Rotated::Unpacked group(words);
      if (next < end) {
        values += 2 * tile_values;
        if (piece.stride) keep_branch(), values = address(next);
        fetch();
      }
      Quads quads;
      const u32 scale = format.encode(group, quads);
      with_width([&]<u32 Bits>() __attribute__((always_inline)) {
        if (team_lane() == 0) *(Pair *)(slot + group_values / 8 * Bits) = u16(scale);
        UNROLL for (u32 k = 0; k < depth; k++) put<Bits>(slot + k * team_lanes * Bits, quads + 2 * k);
      });
    }
    barrier();
    stage.flush((end - number) * size);
  }

  template <class Tile> DEVICE void locate(const Tile &tile) {
    UNROLL for (u32 k = 0; k < depth; k++) places[k] = tile.place(k), left[k] = tile.left(k);
  }

  template <class Tile> DEVICE void read(const Tile &tile) {
    if (!General && tile.plain && a.dtype == float32 && piece.vector >= 4) return read_plain(tile.place(0).col);
    keep_branch();
    locate(tile);
    this->read_slots();
  }

  DEVICE void read_plain(u32 col) {
    const u64 address = a.values + 4 * (piece.first_value + col);
    u32 words[depth][8];
    UNROLL for (u32 k = 0; k < depth; k++) load_slot<4, 4, Use::read>(address + 4 * 8 * team_lanes * k, 8, words[k]);
    UNROLL for (u32 n = 0; n < lane_values; n++) x[n / 8][n % 8] = float_of(words[n / 8][n % 8]);
  }

  // Calls use with the bits of a code.
  template <class Use> DEVICE void with_width(Use use) const {
    const u32 bits = format.r.bits;
    if (bits == 4) use.template operator()<4>();
    else if (bits == 8) use.template operator()<8>();
    else if (bits == 2) use.template operator()<2>();
    else if (bits == 3) use.template operator()<3>();
    else if (bits == 5) use.template operator()<5>();
    else use.template operator()<6>();
  }

  typedef u16 Pair __attribute__((may_alias));

  // A slot has as many bytes as a code has bits. Every group has an even number.
  template <u32 Bits> static DEVICE void put(u8 *to, const u32 *quads) {
    const u32 words[2] = {Bits == 8 ? quads[0] : quads[0] + (quads[1] << 4 * Bits % 32), quads[1] >> (32 - 4 * Bits)};
    UNROLL for (u32 i = 0; i < Bits; i += 2 - Bits % 2) {
      const u32 codes = words[i / 4] >> 8 * (i % 4);
      if constexpr (Bits % 2) to[i] = u8(codes);
      else *(Pair *)(to + i) = u16(codes);
    }
  }
};
