// Writer stores decoded values in the tensor. A lane holds a few slots of V
// values, and neighbouring lanes store neighbouring values.
#pragma once
#include "results.h"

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

// V is 4, or 8 for 16-bit values that are aligned for it. Add allows adding to
// the tensor, which costs registers.
template <class F, u32 V, int Depth, bool Add> struct Writer {
  const Arguments &a;
  const F format;
  const Layout<F, V> piece;

  Place places[Depth];
  bool wanted[Depth];
  float sums[Depth][V];

  DEVICE Writer(const Arguments &a, u32 position) : a(a), format(a), piece(a, position) {}

  DEVICE u32 values_in(int k) const { return V == 8 ? V : lesser(piece.cols - places[k].col, V); }

  DEVICE void write() {
    conclude<V * Depth>(a, a.factor, sums[0]);
    write_concluded();
  }

  DEVICE void write_concluded() {
    if constexpr (V == 4) {
      if (a.dtype == float32) return write_as<float32>();
    }
    if (a.dtype == bfloat16) write_as<bfloat16>();
    else write_as<float16>();
  }

  template <DType T> DEVICE void write_as() {
    constexpr u32 size = T == float32 ? 4 : 2;
    u64 addresses[Depth];
    UNROLL for (int k = 0; k < Depth; k++) addresses[k] = piece.template address<size>(a.values, places[k]);
    if (V == 8 || piece.vector >= 4) return put<T, V, Depth>(wanted, addresses, sums[0]);
    if constexpr (V == 4) deal_out<T, size>(addresses);
  }

  // Stores values one by one. So that neighbours still store neighbours, each run
  // of 32 lanes deals its slots out again, four lanes to a slot.
  template <DType T, u32 size> DEVICE void deal_out(const u64 *addresses) {
    Deal &deal = Deal::get();
    const u32 run = thread_index() & ~31u, lane = thread_index() % 32;
    UNROLL for (int k = 0; k < Depth; k++) {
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

  // Makes N accesses of W values each.
  template <DType T, int W, int N> DEVICE void put(const bool *present, const u64 *addresses, float *values) const {
    constexpr int bytes = W * (T == float32 ? 4 : 2), count = (bytes + 3) / 4;
    u32 words[N][count];
    if (Add && a.add) {
      UNROLL for (int n = 0; n < N; n++) load<bytes, Use::update>(present[n], addresses[n], words[n]);
      UNROLL for (int i = 0; i < N * W; i++) values[i] += value_at<T>(words[i / W], i % W);
    }
    bool nan = false;
    UNROLL for (int i = 0; i < N * W; i += 2) nan |= __builtin_isunordered(values[i], values[i + 1]);
    auto convert = [&]<bool Canonical>() __attribute__((always_inline)) {
      UNROLL for (int n = 0; n < N; n++) {
        UNROLL for (int i = 0; i < count; i++) {
          const float *v = values + n * W + i * (W / count);
          words[n][i] = word_of<T, Canonical>(v[0], v[W / count - 1]);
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
