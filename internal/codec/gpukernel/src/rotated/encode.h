// The rotated encoders. They read values as the other formats' skeleton does.
#pragma once
#include "../encode.h"
#include "decode.h"

template <bool General> struct RotatedEncoder : Encoder<Rotated, General> {
  typedef Encoder<Rotated, General> Base;
  using Base::a, Base::format, Base::piece, Base::feedback, Base::places, Base::left, Base::x;
  static constexpr u32 depth = lane_values / 8;

  DEVICE explicit RotatedEncoder(const Arguments &a) : Base(a) {}

  // Sums encodes the sum of terms in the launch's format, and not the tensor.
  template <bool Sums> DEVICE void run() {
    if (piece.within >= piece.share) return;
    const GroupTile<8> tile(piece, format);
    if constexpr (Sums) TermReader<8, true>{a, tile}.run(a.values + a.summands().first_byte[piece.number], x[0]);
    if constexpr (Sums) {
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
    const u32 scale = format.encode(x[0], quads);
    const Stage<most_tile_bytes> stage(a.bytes + piece.first_byte + tile.start);
    const u32 group = stage.lead + tile.own.offset - tile.start;
    put(stage.bytes + group, tile, quads, scale);
    barrier();
    stage.flush(tile.size());
    if (feedback) {
      float decoded[depth][8];
      format.template decode<8>(stage.bytes, 8 * group, tile.own.sent, decoded[0]);
      UNROLL for (u32 k = 0; k < depth; k++) this->store_residual(k, decoded[k]);
    }
  }

 private:
  DEVICE void locate(const GroupTile<8> &tile) {
    UNROLL for (u32 k = 0; k < depth; k++) places[k] = tile.place(k), left[k] = tile.left(k);
  }

  DEVICE void read(const GroupTile<8> &tile) {
    if (!General && tile.plain && a.dtype == float32 && piece.vector >= 4) return read_plain<float32, 4>(tile);
    if (!General && tile.plain && a.dtype == bfloat16 && piece.vector == 8) return read_plain<bfloat16, 2>(tile);
    keep_branch();
    locate(tile);
    this->read_slots();
  }

  template <DType T, u32 Size> DEVICE void read_plain(const GroupTile<8> &tile) {
    const u64 address = a.values + Size * (piece.first_value + tile.place(0).col);
    u32 words[depth][8];
    UNROLL for (u32 k = 0; k < depth; k++) load_slot<Size, 16 / Size, Use::read>(address + k * team_lanes * 8 * Size, 8, words[k]);
    UNROLL for (u32 n = 0; n < lane_values; n++) x[n / 8][n % 8] = value_at<T>(words[n / 8], n % 8);
  }

  // Every group has an even number of bytes.
  DEVICE void put(u8 *group, const GroupTile<8> &tile, const Quads &quads, u32 scale) const {
    const u32 bits = format.r.bits;
    u32 words[depth][2];
    UNROLL for (u32 k = 0; k < depth; k++) {
      const u64 codes = u64(quads[2 * k + 1]) << 4 * bits;
      words[k][0] = narrow(u32(codes) | quads[2 * k]), words[k][1] = narrow(u32(codes >> 32));
    }
    if (bits % 2) put_slots<1, 5>(group, tile, words);
    else put_slots<2, 8>(group, tile, words);
    if (tile.present && Rotated::lane() == 0) *(Pair *)(group + tile.own.sent / 8 * format.r.bits) = u16(scale);
  }

  typedef u16 Pair __attribute__((may_alias));

  // A slot has as many bytes as a code has bits, and at most Most.
  template <u32 Unit, u32 Most> DEVICE void put_slots(u8 *group, const GroupTile<8> &tile, const u32 (&words)[depth][2]) const {
    const u32 bits = format.r.bits;
    UNROLL for (u32 i = 0; i < Most; i += Unit) {
      if (i >= 2 && i >= bits) return;
      keep_branch();
      UNROLL for (u32 k = 0; k < depth; k++) {
        const u32 codes = words[k][i / 4] >> 8 * (i % 4);
        u8 *to = group + tile.within(k) / 8 * bits;
        if (!tile.sends(k)) continue;
        if constexpr (Unit == 1) to[i] = u8(codes);
        else *(Pair *)(to + i) = u16(codes);
      }
    }
  }
};
