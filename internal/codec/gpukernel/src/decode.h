// The decoder's skeleton, for one term. A lane loads the bytes of a few slots
// before it decodes the first.
#pragma once
#include "writer.h"

constexpr int decode_depth = 4;  // slots a lane
constexpr u32 decode_tile = decode_depth * block_threads;

template <class F, u32 V, bool Add> struct Decoder : Writer<F, V, decode_depth, Add> {
  typedef Writer<F, V, decode_depth, Add> Base;
  using Base::a, Base::format, Base::piece, Base::places, Base::wanted, Base::sums;

  const Place woven;  // the lane's first row in a band, and its slot in the wide row
  Place ahead;        // in a later tile: neighbouring lanes cover it between them

  DEVICE Decoder(const Arguments &a) : Decoder(a, weave(a)) {}
  DEVICE Decoder(const Arguments &a, Place woven) : Base(a, woven.col), woven(woven) {}

  static DEVICE bool weaves(const Arguments &a) { return V == 4 && a.woven_rows; }

  static DEVICE Place weave(const Arguments &a) {
    if (!weaves(a)) return {0, block_index()};
    const u32 lane = block_index() * block_threads + thread_index();
    return {lane / a.woven_slots, lane % a.woven_slots};
  }

  DEVICE void run() {
    if (!weaves(a) && piece.within >= piece.share) return;
    // Blocks that run together store neighbouring tiles, which memory takes fastest.
    u32 tile = weaves(a) ? band_index() * a.rounds : piece.band_start * a.rounds + piece.within;
    const u32 step = V == 8 ? tiles_ahead : weaves(a) ? 1 : piece.share;
    KEEP_LOOP for (u32 left = V == 4 ? a.rounds : 1; left; left--, tile += step) {
      if (weaves(a)) locate<true>(tile, tile + step);
      else locate<false>(tile, tile + step);
      decode(V == 8 ? tile + step < piece.blocks : left > 1);
      this->write();
    }
  }

  // Finds the lane's slot k of a tile. Spare lanes read the last slot or row
  // again, which costs less than asking.
  template <bool Woven> DEVICE Place place(u32 tile, u32 k, bool &wanted) const {
    if constexpr (Woven) {
      const u32 row = (tile * decode_depth + k) * a.woven_step + woven.row;
      wanted = row < a.woven_rows && woven.row < a.woven_step;
      return {narrow(lesser(row, a.woven_rows - 1)), V * piece.within};
    }
    const u32 slot = tile * decode_tile + k * block_threads + thread_index();
    wanted = slot < piece.slots;
    return piece.place(lesser(slot, piece.slots - 1));
  }

  template <bool Woven> DEVICE void locate(u32 tile, u32 next) {
    UNROLL for (int k = 0; k < decode_depth; k++) places[k] = place<Woven>(tile, k, wanted[k]);
    bool unused;
    ahead = place<Woven>(next, thread_index() % decode_depth, unused);
  }

  DEVICE void decode(bool more) {
    constexpr u32 data_size = V * F::bits / 8, quad_size = F::bits / 2;
    const u64 bytes = a.bytes + piece.first_byte;
    u32 data[decode_depth][(data_size + 3) / 4], scales[decode_depth] = {};
    auto data_at = [&](int k) { return bytes + piece.data_offset(places[k]); };
    auto scale_at = [&](int k) { return bytes + piece.scale_offset(places[k]); };
    if (F::bits >= 8 && piece.aligned_bytes) {
      UNROLL for (int k = 0; k < decode_depth; k++) {
        UNROLL for (u32 i = 0; i < data_size; i += quad_size) load<quad_size, Use::read>(true, data_at(k) + i, data[k] + i / 4);
        if constexpr (F::scale_bytes > 0) load<F::scale_bytes, Use::read>(true, scale_at(k), scales + k);
      }
    } else {
      UNROLL for (int k = 0; k < decode_depth; k++) {
        // Where there are scales, fill or a scale completes a row's last slot.
        load_bytes<data_size>(data_at(k), F::scale_bytes > 0 ? data_size : piece.data_bytes(this->values_in(k)), data[k]);
        load_bytes<F::scale_bytes>(scale_at(k), F::scale_bytes, scales + k);
      }
    }
    if (more) prefetch(bytes + piece.data_offset(ahead));
    UNROLL for (int k = 0; k < decode_depth; k++) format.template decode<V>(data[k], scales[k], sums[k]);
    amend<F, V * decode_depth>(a, sums[0]);
  }
};
