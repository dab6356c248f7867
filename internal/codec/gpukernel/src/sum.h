// The kernels that add terms, and then store the sums or encode them. A row's
// slots include its fill, so that a tile's bytes are bounded.
#pragma once
#include "casts.h"
#include "encode.h"
#include "terms.h"
#include "writer.h"

// Adds terms that are in the piece's own format, and calls take as Adder does.
template <bool Meets, class F, u32 V, int Depth, class Take>
DEVICE void add_encoded(const Arguments &a, F format, const Layout<F, V> &piece, u64 buffer, u64 offset, Tiles<V> &tiles, float (&sums)[Depth][V], Take take) {
  auto spot_of = [&](u32 slot) {
    if (piece.whole_rows()) return Spot{piece.data_offset(piece.place(slot)), piece.scale_offset(piece.place(slot))};
    // Groups are filled with zeros, so their bytes lie evenly.
    const u32 scales = (slot >> (a.group_shift - V / 4 - 1)) * F::scale_bytes;
    return Spot{slot * piece.data_bytes(V) + scales, ((slot | a.group_mask / V) + 1) * piece.data_bytes(V) + scales};
  };
  // Whole rows have their scales at any byte, and otherwise only the rows' starts count.
  const u32 row_bytes = piece.stride || F::scale_bytes > 0 ? piece.row_bytes : 0;
  const u32 groups = (Tiles<V>::size - 1) / (piece.whole_rows() ? piece.row_slots : a.group_mask / V + 1) + 1;
  Adder<F, V, decltype(spot_of)>{a, format, buffer, buffer + offset, row_bytes, groups, spot_of, tiles, sums}.template run<Meets>(take);
}

template <class F> struct SumDecoder : Writer<F, 4, 2, true> {
  typedef Writer<F, 4, 2, true> Base;
  using Base::a, Base::format, Base::piece, Base::places, Base::wanted, Base::sums;

  DEVICE explicit SumDecoder(const Arguments &a) : Base(a, block_index()) {}

  DEVICE void run() {
    if (piece.within >= piece.share) return;
    Tiles<4> tiles(a, piece);
    if (tiles.first >= tiles.slots) return;
    add_encoded<false>(a, format, piece, a.bytes, piece.first_byte, tiles, sums, [&]() __attribute__((always_inline)) {
      UNROLL for (int k = 0; k < 2; k++) {
        places[k] = piece.place(tiles.slot(k));
        wanted[k] = tiles.has(k) && places[k].col < piece.cols;
      }
      this->write();
    });
  }
};

// The host takes longer groups through memory, in two launches.
template <class F> struct ShortGroups : F {
  static constexpr bool long_groups = false;
  using F::F;
};

template <class F> struct SumEncoder : Encoder<F, true, 1> {
  typedef Encoder<F, true, 1> Base;
  using Base::a, Base::format, Base::piece, Base::places, Base::left, Base::x;

  Tiles<8> tiles;

  DEVICE explicit SumEncoder(const Arguments &a) : Base(a), tiles(a, piece) {}

  DEVICE u64 offset() const { return a.summands().first_byte[piece.number]; }

  // For terms in the launch's format, if that has scales.
  DEVICE void run() {
    if (F::scale_bytes == 0 || piece.within >= piece.share || tiles.first >= tiles.slots) return;
    add_encoded<true>(a, format, piece, a.values, offset(), tiles, x, [&]() __attribute__((always_inline)) { encode(); });
  }

  // For terms that are plain values.
  template <class Cast> DEVICE void run(Cast cast) {
    if (piece.within >= piece.share || tiles.first >= tiles.slots) return;
    constexpr u32 size = Cast::bits / 8;
    // These have no fill, so its slots take the row's last values again.
    auto spot_of = [&](u32 slot) {
      const Place p = piece.place(slot);
      return Spot{(p.row * piece.cols + lesser(p.col, (piece.cols - 1) & ~7u)) * size, 0};
    };
    Adder<Cast, 8, decltype(spot_of)> adder{a, cast, a.values, a.values + offset(), piece.stride ? piece.cols * size : 0, 0, spot_of, tiles, x};
    adder.template run<true>([&]() __attribute__((always_inline)) { encode(); });
  }

  DEVICE void encode() {
    conclude<8>(a, a.summands().factor, x[0]);
    places[0] = piece.place(tiles.slot(0));
    left[0] = tiles.has(0) ? int(piece.cols - places[0].col) : 0;
    if (left[0] < 8) {  // What the terms hold beyond a row's end is not ours.
      keep_branch();
      UNROLL for (int i = 0; i < 8; i++) x[0][i] = i < left[0] ? x[0][i] : 0.0f;
    }
    this->add_residual();
    u32 maxima[1] = {};
    if constexpr (F::scale_bytes > 0) {
      this->include_maxima(maxima);
      share_maxima(maxima, (a.group_mask + 1) / 8);
    }
    this->write(tiles.first, tiles.count(), maxima);
  }
};
