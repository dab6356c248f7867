// The encoder's skeleton. A lane holds a few slots of eight values, all loaded
// before the first is used. Lanes agree on each group's largest magnitude, the
// format turns slots into bytes, and those leave through shared memory.
#pragma once
#include "arguments.h"
#include "stage.h"

// Loads slots of Size-byte values, N an access, as they lie in memory.
// left counts the values from a slot's first to the end of its row.
template <int Size, int N, Use use> DEVICE void load_slot(u64 address, int left, u32 *words) {
  if constexpr (Size * N >= 4) {
    UNROLL for (int i = 0; i < 8; i += N) load<Size * N, use>(left > i, address + Size * i, words + Size * i / 4);
  } else {
    UNROLL for (int i = 0; i < 8; i++) load<Size, use>(left > i, address + Size * i, words + i);
  }
}

// The largest m among each aligned run of lanes, a power of two up to 32.
template <int Depth> DEVICE void share_maxima(u32 (&m)[Depth], u32 lanes) {
  if (lanes == 32) {
    UNROLL for (int k = 0; k < Depth; k++) m[k] = max_of_32(m[k]);
    return;
  }
  KEEP_LOOP for (u32 mask = 1; mask < lanes; mask *= 2) {
    UNROLL for (int k = 0; k < Depth; k++) m[k] = greater(m[k], exchange(m[k], mask));
  }
}

// General adds error feedback, packed values and any row longer than a tile, which
// cost registers. A lane has Depth slots.
template <class F, bool General, int Depth = 4> struct Encoder {
  static constexpr u32 tile = Depth * block_threads;
  typedef Stage<tile * (F::bits + F::scale_bytes)> TileStage;

  const Arguments &a;
  const F format;
  const Layout<F, 8> piece;
  const bool feedback;

  // This lane's part of the slots in hand.
  Place places[Depth];
  int left[Depth];
  float x[Depth][8];

  DEVICE Encoder(const Arguments &a) : a(a), format(a), piece(a, block_index()), feedback(General && a.residual) {}

  static DEVICE u32 lane_slot(int k) { return k * block_threads + thread_index(); }

  DEVICE void run() {
    if (piece.within >= piece.share) return;
    const bool long_row = General && F::long_groups && piece.tile_slots == 0;
    const u32 span = long_row ? piece.row_slots : F::long_groups ? piece.tile_slots : tile;
    u32 first = (piece.band_start + piece.within) * span;
    if (!General && F::scale_bytes > 0 && piece.vector == 8 && !piece.whole_rows() && first + tile <= piece.cols / 8) return run_plain(first);
    const u32 end = lesser(first + span, piece.slots);
    u32 maxima[Depth] = {};
    if (long_row) {
      KEEP_LOOP for (u32 slot = first; slot < end; slot += tile) {
        read(slot, end - slot);
        include_maxima(maxima);
      }
      share_group_maxima(maxima, tile);
    }
    for (;;) {
      const u32 count = lesser(end - first, tile);
      read(first, count);
      if (F::scale_bytes > 0 && !long_row) {
        include_maxima(maxima);
        share_group_maxima(maxima, piece.whole_rows() ? piece.row_slots : (a.group_mask + 1) / 8);
      }
      write(first, count, maxima);
      first += count;
      if (!long_row || first == end) return;
      barrier();  // before the stage is filled again
    }
  }

  // 16-bit values leave little time for finding their places. A tile that lies
  // within a long first row has no need to.
  DEVICE void run_plain(u32 first) {
    const u64 address = a.values + 2 * piece.first_value + 16ull * first;
    u32 words[Depth][8], maxima[Depth] = {};
    UNROLL for (int k = 0; k < Depth; k++) {
      places[k] = {0, 8 * (first + lane_slot(k))};
      load<16, Use::read>(true, address + 16 * thread_index() + 16 * k * block_threads, words[k]);
    }
    if (first + (tiles_ahead + 1) * tile <= piece.cols / 8) prefetch(address + 16 * (tiles_ahead * tile + Depth * thread_index()));
    widen(words);
    include_maxima(maxima);
    share_group_maxima(maxima, (a.group_mask + 1) / 8);
    write<true>(first, tile, maxima);
  }

  DEVICE void read(u32 first, u32 count) {
    UNROLL for (int k = 0; k < Depth; k++) {
      places[k] = piece.place(first + lane_slot(k));
      left[k] = lane_slot(k) < count ? int(piece.cols - places[k].col) : 0;
    }
    read_slots();
  }

  DEVICE void read_slots() {
    if (a.dtype == float32) read_float32<Use::read>(source(), a.values, x);
    else read_16_bit();
    add_residual();
  }

  // The piece as its float32 values lie.
  DEVICE Layout<F, 8> source() const {
    Layout<F, 8> source = piece;
    if (General && F::long_groups && a.packed) source.first_value = a.summands().first_byte[piece.number] / 4, source.stride = piece.cols;
    return source;
  }

  DEVICE void add_residual() {
    if (feedback) {
      float residual[Depth][8];
      read_float32<Use::update>(piece, a.residual, residual);
      UNROLL for (int k = 0; k < Depth; k++) {
        UNROLL for (int i = 0; i < 8; i++) x[k][i] += a.factor * residual[k][i];
      }
    }
  }

  template <int Size, int N, Use use> DEVICE void load_slots(const Layout<F, 8> &from, u64 tensor, u32 (&words)[Depth][8]) const {
    UNROLL for (int k = 0; k < Depth; k++) load_slot<Size, N, use>(from.template address<Size>(tensor, places[k]), left[k], words[k]);
  }

  template <Use use> DEVICE void read_float32(const Layout<F, 8> &from, u64 tensor, float (&out)[Depth][8]) const {
    u32 words[Depth][8];
    if (piece.vector >= 4) load_slots<4, 4, use>(from, tensor, words);
    else load_slots<4, 1, use>(from, tensor, words);
    UNROLL for (int k = 0; k < Depth; k++) {
      UNROLL for (int i = 0; i < 8; i++) out[k][i] = float_of(words[k][i]);
    }
  }

  DEVICE void read_16_bit() {
    u32 words[Depth][8];
    if (piece.vector == 8) {
      load_slots<2, 8, Use::read>(piece, a.values, words);
    } else if (piece.vector == 4) {
      load_slots<2, 4, Use::read>(piece, a.values, words);
    } else {
      load_slots<2, 1, Use::read>(piece, a.values, words);
      UNROLL for (int k = 0; k < Depth; k++) {
        UNROLL for (int i = 0; i < 4; i++) words[k][i] = pick_bytes<0x5410>(words[k][2 * i], words[k][2 * i + 1]);
      }
    }
    widen(words);
  }

  DEVICE void widen(const u32 (&words)[Depth][8]) {
    if (a.dtype == bfloat16) {
      UNROLL for (int i = 0; i < 8 * Depth; i++) x[i / 8][i % 8] = value_at<bfloat16>(words[i / 8], i % 8);
    } else {
      UNROLL for (int i = 0; i < 8 * Depth; i++) x[i / 8][i % 8] = value_at<float16>(words[i / 8], i % 8);
    }
  }

  DEVICE void include_maxima(u32 (&maxima)[Depth]) const {
    UNROLL for (int k = 0; k < Depth; k++) {
      UNROLL for (int i = 0; i < 8; i++) maxima[k] = max_magnitude(maxima[k], x[k][i]);
    }
  }

  // A group's slots are a power of two, or a multiple of 32.
  DEVICE void share_group_maxima(u32 (&maxima)[Depth], u32 group_slots) const {
    share_maxima(maxima, lesser(group_slots, 32u));
    if constexpr (F::long_groups) {
      if (group_slots <= 32) return;
      // A tile has no more runs of 32 slots than a run has lanes, so a second
      // round, in which lane i stands for run i, finishes the job.
      SHARED u32 runs[tile / 32];
      const u32 lane = thread_index() % 32;
      UNROLL for (int k = 0; k < Depth; k++) {
        if (lane == 0) runs[lane_slot(k) / 32] = maxima[k];
      }
      barrier();
      const u32 run = runs[lane % (tile / 32)];
      UNROLL for (int k = 0; k < Depth; k++) {
        const bool whole_tile = group_slots == tile;
        const u32 group_start = whole_tile ? 0 : lane_slot(k) - (places[k].col & a.group_mask) / 8;
        maxima[k] = 32 * lane - group_start < group_slots ? run : 0;
      }
      share_maxima(maxima, 32);
    }
  }

  template <bool Plain = false> DEVICE void write(u32 first, u32 count, const u32 (&maxima)[Depth]) const {
    // Groups are filled with zeros, so their bytes lie evenly. Whole rows are not.
    const bool ragged = !Plain && piece.whole_rows();
    auto even = [&](u32 slot) { return slot * F::bits + (slot >> (a.group_shift - 3)) * F::scale_bytes; };
    const u32 start = ragged ? piece.data_offset(piece.place(first)) : even(first);
    const u32 size = ragged ? piece.data_offset(piece.place(first + count)) - start : even(count);
    const TileStage stage(a.bytes + piece.first_byte + start);
    // MX4's groups have an odd number of bytes.
    const bool whole_words = ragged ? piece.row_bytes % 4 == 0 : F::bits >= 8;

    UNROLL for (int k = 0; k < Depth; k++) {
      u32 words[F::bits / 4];
      const u32 scale = encode_slot(k, maxima[k], piece.index(places[k]), words);
      if (feedback) write_residual(k, words, scale);

      if (ragged && left[k] <= 0) continue;
      // The column comes from left, which saves registers.
      const u32 at = ragged ? piece.data_offset({places[k].row, piece.cols - left[k]}) - start : even(lane_slot(k));
      const u32 bytes = ragged ? piece.data_bytes(lesser(left[k], 8)) : F::bits;
      const bool ends_group = ragged ? left[k] <= 8 : (8 * (lane_slot(F::long_groups ? k : 0) + 1) & a.group_mask) == 0;
      stage.template put<F::bits>(at, words, bytes, whole_words);
      if (ends_group) stage.template put<F::scale_bytes>(at + bytes, &scale, F::scale_bytes, whole_words);
    }
    barrier();
    stage.flush(size);
  }

  // Returns the scale.
  DEVICE u32 encode_slot(int k, u32 maximum, u32 index, u32 *words) const {
    u32 scale = 0;
    if constexpr (F::scale_bytes > 0) scale = format.scale(maximum);
    format.encode(x[k], scale, index, words);
    if constexpr (F::scale_bytes > 0) {
      if (maximum >= infinity_bits) {
        scale = F::nan_scale;
        UNROLL for (u32 i = 0; i < F::bits / 4; i++) words[i] = 0;
      }
    }
    return scale;
  }

  DEVICE void write_residual(int k, const u32 *words, u32 scale) const {
    float decoded[8];
    format.template decode<8>(words, scale, decoded);
    store_residual(k, decoded);
  }

  DEVICE void store_residual(int k, const float *decoded) const {
    u32 lost[8];
    UNROLL for (int i = 0; i < 8; i++) {
      const float difference = x[k][i] - decoded[i];
      lost[i] = __builtin_fabsf(difference) < float_of(infinity_bits) ? bits_of(difference) : 0;
    }
    const u64 address = piece.template address<4>(a.residual, places[k]);
    if (piece.vector >= 4) {
      UNROLL for (int i = 0; i < 8; i += 4) store<16>(left[k] > i, address + 4 * i, lost + i);
    } else {
      UNROLL for (int i = 0; i < 8; i++) store<4>(left[k] > i, address + 4 * i, lost + i);
    }
  }
};
