// The decoder's skeleton. Lanes need nothing from each other: each loads the
// bytes of a few slots, and neighbours store neighbouring values.
#pragma once
#include "arguments.h"

#ifndef DEC_DEPTH
#define DEC_DEPTH 4
#endif
constexpr int decode_depth = DEC_DEPTH;  // slots a lane
constexpr u32 decode_tile = decode_depth * block_threads;

// Loads Bytes encoded bytes: at once if they are Aligned, else one by one.
template <int Bytes, bool Aligned> struct Encoded {
  u32 parts[Aligned ? (Bytes + 3) / 4 : Bytes];

  DEVICE void fetch(u64 first, u32 offset) {
    const u64 address = multiply_add(offset, 1, first);
    if constexpr (Aligned) {
      load<Bytes, Use::shared>(true, address, parts);
    } else {
      UNROLL for (int i = 0; i < Bytes; i++) load<1, Use::shared>(true, address + i, parts + i);
    }
  }

  DEVICE const u32 *words() {
    if constexpr (!Aligned) {
      UNROLL for (int i = 1; i < Bytes; i++) parts[0] += parts[i] << 8 * i;
    }
    return parts;
  }
};

// A slot is V values: 4 where both sides are aligned for it, else 1. General
// adds several terms and adding to the tensor, which cost registers.
template <class F, int V, bool General> struct Decoder {
  static constexpr bool aligned = V == 4 && F::bits >= 8;

  const Arguments &a;
  const F format;
  const Layout<F, V> piece;

  Place places[decode_depth];
  bool wanted[decode_depth];
  float sums[decode_depth][V];

  DEVICE Decoder(const Arguments &a, const Piece &piece) : a(a), format(a), piece(a, piece) {}

  DEVICE void run() {
    UNROLL for (int k = 0; k < decode_depth; k++) {
      const u32 slot = (block_index() - piece.first_tile) * decode_tile + k * block_threads + thread_index();
      // Spare lanes read the last slot again, which costs less than asking.
      places[k] = piece.place(lesser(slot, piece.slots - 1));
      wanted[k] = slot < piece.slots;
      // The one number whose addition changes nothing.
      UNROLL for (int i = 0; i < V; i++) sums[k][i] = -0.0f;
    }
    u64 bytes = a.bytes + piece.first_byte;
    u32 terms = General ? a.terms : 1;
    KEEP_LOOP do {
      add_term(bytes);
      bytes += a.term_bytes;
    } while (--terms);
    if (a.dtype == float32) write<float32>();
    else if (a.dtype == bfloat16) write<bfloat16>();
    else write<float16>();
  }

  DEVICE void add_term(u64 bytes) {
    Encoded<(V * F::bits + 7) / 8, aligned> data[decode_depth];
    Encoded<F::scale_bytes ? F::scale_bytes : 1, aligned> scales[decode_depth] = {};
    UNROLL for (int k = 0; k < decode_depth; k++) {
      data[k].fetch(bytes, piece.data_offset(places[k]));
      if constexpr (F::scale_bytes > 0) scales[k].fetch(bytes, piece.scale_offset(places[k]));
    }
    UNROLL for (int k = 0; k < decode_depth; k++) {
      if constexpr (V * F::bits < 8) data[k].parts[0] >>= 4 * (places[k].col & 1);
      float values[V];
      format.template decode<V>(data[k].words(), *scales[k].words(), values);
      UNROLL for (int i = 0; i < V; i++) sums[k][i] = General ? sums[k][i] + values[i] : values[i];
    }
  }

  template <DType T> DEVICE void write() const {
    constexpr int size = T == float32 ? 4 : 2;
    const bool add = General && a.add;
    auto address = [&](int k) { return piece.template address<size>(a.values, places[k]); };
    u32 old[decode_depth][V];
    if constexpr (General) {
      UNROLL for (int k = 0; k < decode_depth; k++) load<size * V, Use::update>(add && wanted[k], address(k), old[k]);
    }
    UNROLL for (int k = 0; k < decode_depth; k++) {
      float v[V + 1] = {};
      UNROLL for (int i = 0; i < V; i++) {
        v[i] = sums[k][i] * a.factor;
        if (add) v[i] += T == float32 ? float_of(old[k][i]) : T == bfloat16 ? bfloat16_at(old[k], i) : float16_at(old[k], i);
      }
      u32 words[V];
      UNROLL for (int i = 0; 4 * i < size * V; i++) {
        if constexpr (T == float32) words[i] = F::bits == 32 && a.verbatim ? bits_of(sums[k][i]) : canonical_float32(v[i]);
        if constexpr (T == bfloat16) words[i] = canonical_bfloat16(v[2 * i], v[2 * i + 1]);
        if constexpr (T == float16) words[i] = canonical_float16(v[2 * i], v[2 * i + 1]);
      }
      store<size * V>(wanted[k], address(k), words);
    }
  }
};

template <class F, bool General> DEVICE void decode_tile_of(const Arguments &a) {
  const Piece &piece = block_piece(a);
  if (piece.vector == 4) Decoder<F, 4, General>(a, piece).run();
  else Decoder<F, 1, General>(a, piece).run();
}
