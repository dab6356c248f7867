// The decoder's skeleton. A lane loads the bytes of a few slots of four values,
// and neighbouring lanes store neighbouring values.
#pragma once
#include "arguments.h"

constexpr int decode_depth = 4;  // slots a lane
constexpr u32 decode_tile = decode_depth * block_threads;

// Loads the first `present` of Bytes bytes that lie at any alignment.
template <u32 Bytes> DEVICE void load_bytes(u64 address, u32 present, u32 *words) {
  UNROLL for (u32 i = 0; i < Bytes; i++) {
    u32 byte;
    load<1, Use::read>(i < present, address + i, &byte);
    words[i / 4] = i % 4 ? words[i / 4] + (byte << 8 * (i % 4)) : byte;
  }
}

// Where a block's lanes hand each other values. An address has room for its
// slot's count of values in the top byte.
struct Deal {
  float values[4 * block_threads];
  u64 targets[block_threads];

  static DEVICE Deal &get() {
    SHARED Deal deal;
    return deal;
  }
};

// General adds several terms and adding to the tensor, which cost registers.
template <class F, bool General> struct Decoder {
  const Arguments &a;
  const F format;
  const Place woven;  // the lane's first row in a band, and its slot in the wide row
  const Layout<F, 4> piece;

  Place places[decode_depth];
  bool wanted[decode_depth];
  Place ahead;  // in the next tile: neighbouring lanes cover it between them
  float sums[decode_depth][4];

  DEVICE Decoder(const Arguments &a) : a(a), format(a), woven(weave(a)), piece(a, woven.col) {}

  static DEVICE Place weave(const Arguments &a) {
    if (!a.woven_rows) return {0, block_index()};
    const u32 lane = block_index() * block_threads + thread_index();
    return {lane / a.woven_slots, lane % a.woven_slots};
  }

  DEVICE void run() {
    if (!a.woven_rows && piece.within >= piece.share) return;
    // Blocks that run together store neighbouring tiles, which memory takes fastest.
    u32 tile = a.woven_rows ? band_index() * a.rounds : piece.band_start * a.rounds + piece.within;
    const u32 step = a.woven_rows ? 1 : piece.share;
    KEEP_LOOP for (u32 left = a.rounds; left; left--, tile += step) {
      if (a.woven_rows) locate<true>(tile, tile + step);
      else locate<false>(tile, tile + step);
      decode(left > 1);
    }
  }

  // Finds the lane's slot k of a tile. Spare lanes read the last slot or row
  // again, which costs less than asking.
  template <bool Woven> DEVICE Place place(u32 tile, u32 k, bool &wanted) const {
    if constexpr (Woven) {
      const u32 row = (tile * decode_depth + k) * a.woven_step + woven.row;
      wanted = row < a.woven_rows && woven.row < a.woven_step;
      return {narrow(lesser(row, a.woven_rows - 1)), 4 * piece.within};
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
    // The one number whose addition changes nothing.
    UNROLL for (int i = 0; i < 4 * decode_depth; i++) sums[i / 4][i % 4] = -0.0f;
    u64 bytes = a.bytes + piece.first_byte;
    u32 terms = General ? a.terms : 1;
    KEEP_LOOP do {
      add_term(bytes, more);
      bytes += a.term_bytes;
    } while (--terms);
    if (a.factor != 1) {
      UNROLL for (int i = 0; i < 4 * decode_depth; i++) sums[i / 4][i % 4] *= a.factor;
    }
    if (General && a.snap_low) {
      UNROLL for (int i = 0; i < 4 * decode_depth; i++) {
        const u32 bits = bits_of(sums[i / 4][i % 4]), magnitude = bits & ~sign_bit;
        if (magnitude >= a.snap_low && magnitude < infinity_bits) sums[i / 4][i % 4] = float_of((bits & sign_bit) | a.snap_to);
      }
    }
    if (a.dtype == float32) write<float32>();
    else if (a.dtype == bfloat16) write<bfloat16>();
    else write<float16>();
  }

  DEVICE u32 values_in(int k) const { return lesser(piece.cols - places[k].col, 4u); }

  DEVICE void add_term(u64 bytes, bool more) {
    constexpr u32 data_size = F::bits / 2;
    u32 data[decode_depth][(data_size + 3) / 4], scales[decode_depth] = {};
    auto data_at = [&](int k) { return bytes + piece.data_offset(places[k]); };
    auto scale_at = [&](int k) { return bytes + piece.scale_offset(places[k]); };
    if (F::bits >= 8 && piece.aligned_bytes) {
      UNROLL for (int k = 0; k < decode_depth; k++) {
        load<data_size, Use::read>(true, data_at(k), data[k]);
        if constexpr (F::scale_bytes > 0) load<F::scale_bytes, Use::read>(true, scale_at(k), scales + k);
      }
    } else {
      UNROLL for (int k = 0; k < decode_depth; k++) {
        // Where there are scales, fill or a scale completes a row's last slot.
        load_bytes<data_size>(data_at(k), F::scale_bytes > 0 ? data_size : piece.data_bytes(values_in(k)), data[k]);
        load_bytes<F::scale_bytes>(scale_at(k), F::scale_bytes, scales + k);
      }
    }
    if (more) prefetch(bytes + piece.data_offset(ahead));
    UNROLL for (int k = 0; k < decode_depth; k++) {
      float values[4];
      format.template decode<4>(data[k], scales[k], values);
      UNROLL for (int i = 0; i < 4; i++) sums[k][i] = General ? sums[k][i] + values[i] : values[i];
    }
  }

  template <DType T> DEVICE void write() {
    constexpr u32 size = T == float32 ? 4 : 2;
    u64 addresses[decode_depth];
    UNROLL for (int k = 0; k < decode_depth; k++) addresses[k] = piece.template address<size>(a.values, places[k]);
    if (piece.vector == 4) return put<T, 4, decode_depth>(wanted, addresses, sums[0]);

    // Values go one by one. So that neighbours still store neighbours, each run
    // of 32 lanes deals its slots out again, four lanes to a slot.
    Deal &deal = Deal::get();
    const u32 run = thread_index() & ~31u, lane = thread_index() % 32;
    UNROLL for (int k = 0; k < decode_depth; k++) {
      __builtin_memcpy(__builtin_assume_aligned(deal.values + 4 * thread_index(), 16), sums[k], 16);
      deal.targets[thread_index()] = addresses[k] | u64(wanted[k] ? values_in(k) : 0) << 56;
      wave_barrier();
      bool present[4];
      u64 each[4];
      UNROLL for (int i = 0; i < 4; i++) {
        const u64 target = deal.targets[run + 8 * i + lane / 4];
        present[i] = u32(target >> 32) >= (lane % 4 + 1) << 24;
        each[i] = (target & ((1ull << 56) - 1)) + lane % 4 * size;
        sums[k][i] = deal.values[4 * run + 32 * i + lane];
      }
      wave_barrier();
      put<T, 1, 4>(present, each, sums[k]);
    }
  }

  // Makes N accesses of V values each.
  template <DType T, int V, int N> DEVICE void put(const bool *present, const u64 *addresses, float *values) const {
    constexpr int bytes = V * (T == float32 ? 4 : 2), count = (bytes + 3) / 4;
    u32 words[N][count];
    if (General && a.add) {
      UNROLL for (int n = 0; n < N; n++) load<bytes, Use::update>(present[n], addresses[n], words[n]);
      UNROLL for (int i = 0; i < N * V; i++) values[i] += value_at<T>(words[i / V], i % V);
    }
    bool nan = false;
    UNROLL for (int i = 0; i < N * V; i += 2) nan |= __builtin_isunordered(values[i], values[i + 1]);
    auto convert = [&]<bool Canonical>() __attribute__((always_inline)) {
      UNROLL for (int n = 0; n < N; n++) {
        UNROLL for (int i = 0; i < count; i++) {
          const float *v = values + n * V + i * (V / count);
          words[n][i] = word_of<T, Canonical>(v[0], v[V / count - 1]);
        }
      }
    };
    convert.template operator()<false>();
    if (__builtin_expect(nan, 0) && !(F::bits == 32 && a.verbatim)) {
      keep_branch();
      convert.template operator()<true>();
    }
    UNROLL for (int n = 0; n < N; n++) store<bytes>(present[n], addresses[n], words[n]);
  }
};
