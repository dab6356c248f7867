// Rows that have one scale and exceed a tile are read twice, by one block.
//
// The general encoder takes them too. This one has no options, and tries to keep
// the second reading in the cache: the first is over soon, because many loads
// are in flight, and the second starts where it ended.
//
// Slots start where memory is aligned for wide accesses. The few values before
// the first and after the last are the row's edge, and a lane takes one of them.
#pragma once
#include "encode.h"

template <class F> struct LongRowEncoder : Encoder<F, false> {
  typedef Encoder<F, false> Base;
  using Base::a, Base::piece, Base::x, Base::tile, Base::lane_slot;
  static constexpr int depth = tile / block_threads;
  static_assert(F::bits == 8);

  DEVICE explicit LongRowEncoder(const Arguments &a) : Base(a) {}

  DEVICE void run() {
    if (piece.within >= piece.share) return;
    if (a.dtype == float32) run_row<4>();
    else run_row<2>();
  }

 private:
  template <u32 Size> DEVICE void run_row() {
    const Place row = {piece.band_start + piece.within, 0};
    const u64 start = piece.template address<Size>(a.values, row), bytes = a.bytes + piece.first_byte + piece.data_offset(row);
    const u32 head = -u32(start) % 16 / Size, slots = (piece.cols - head) / 8;
    const u32 edge_col = thread_index() + (thread_index() < head ? 0 : 8 * slots);
    const u64 values = start + Size * head;

    u32 edge;
    load<Size, Use::read>(edge_col < piece.cols, start + Size * u64(edge_col), &edge);
    const u32 peak = largest<Size>(values, slots);
    u32 maxima[depth] = {max_magnitude(peak, value_of<Size>(edge))};
    u32 first = (slots - 1) / tile * tile, words[depth][8];
    auto fetch = [&](u32 from) __attribute__((always_inline)) {
      const u64 address = values + 8ull * Size * (from + thread_index());
      UNROLL for (int k = 0; k < depth; k++) load_slot<Size, 16 / Size, Use::last>(address + 8 * Size * k * block_threads, from + lane_slot(k) < slots ? 8 : 0, words[k]);
    };
    fetch(first);
    this->share_group_maxima(maxima, tile);
    if (thread_index() < 32) write_edge(bytes, edge_col, value_of<Size>(edge), maxima[0]);

    KEEP_LOOP for (;; first -= tile) {
      if constexpr (Size == 2) this->widen(words);
      else __builtin_memcpy(x, words, sizeof x);
      if (first) fetch(first - tile);
      write(bytes + head + 8 * first, lesser(slots - first, tile), maxima[0]);
      if (!first) return;
      barrier();  // before the stage is filled again
    }
  }

  template <u32 Size> DEVICE float value_of(u32 bits) const {
    return Size == 4 ? float_of(bits) : a.dtype == bfloat16 ? value_at<bfloat16>(&bits, 0) : value_at<float16>(&bits, 0);
  }

  // The bits of the largest magnitude in the lane's part of the slots.
  template <u32 Size> DEVICE u32 largest(u64 values, u32 slots) const {
    constexpr u32 loads = 16;
    u32 m = 0;
    values += 16 * thread_index();
    KEEP_LOOP for (int left = slots * (Size / 2) - thread_index(); left > 0; left -= loads * block_threads, values += 16 * loads * block_threads) {
      u32 words[4 * loads];
      UNROLL for (u32 i = 0; i < loads; i++) load<16, Use::read>(left > int(i * block_threads), values + 16 * i * block_threads, words + 4 * i);
      if constexpr (Size == 2) m = greater(m, max_of_halves<4 * loads>(words) >> 16);
      else UNROLL for (u32 word : words) m = max_magnitude(m, float_of(word));
    }
    return max_magnitude(0, value_of<Size>(m));
  }

  // The lanes that follow the edge's write the scale.
  DEVICE void write_edge(u64 bytes, u32 col, float value, u32 maximum) {
    UNROLL for (float &each : x[0]) each = value;
    u32 words[2];
    const u32 scale = this->encode_slot(0, maximum, 0, words), beyond = col - piece.cols;
    if (beyond < F::scale_bytes) words[0] = scale >> 8 * beyond;
    store<1, Use::last>(col < piece.cols + F::scale_bytes, bytes + col, words);
  }

  DEVICE void write(u64 address, u32 slots, u32 maximum) const {
    const typename Base::TileStage stage(address);
    UNROLL for (int k = 0; k < depth; k++) {
      u32 words[2];
      this->encode_slot(k, maximum, 0, words);
      stage.template put<8>(8 * lane_slot(k), words, 8, true);
    }
    barrier();
    stage.template flush<Use::last>(8 * slots);
  }
};
