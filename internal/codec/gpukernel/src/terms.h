// Adder sums the terms of a tile.
//
// Terms must be added in order, so a sum of many short terms has few lanes, and
// those could not keep enough loads in flight. The block therefore copies whole
// batches of terms to shared memory, 16 bytes an access, and adds one batch
// while the next is on its way: more terms of this tile, or the next tile's first.
#pragma once
#include "results.h"

constexpr u32 sum_tile_values = 8 * block_threads;

// Two batches leave room for eight blocks on an H100's multiprocessor.
constexpr u32 batch_bytes = 12288;

DEVICE u8 *batches() {
  SHARED u8 memory[2 * batch_bytes];
  return memory;
}

// Reads Bytes bytes of the batches from base + at, a multiple of Unit; base is a
// multiple of 4. It may touch the word that follows them.
template <u32 Bytes, u32 Unit> DEVICE void read_batch(u32 base, u32 at, u32 *words) {
  typedef u32 Word __attribute__((may_alias));
  const u8 *memory = batches() + base;
  if constexpr (Bytes < 4) {
    UNROLL for (u32 i = 0; i < Bytes; i++) words[0] = i ? words[0] + ((memory + at)[i] << 8 * i) : memory[at];
  } else if constexpr (Unit >= 4) {
    __builtin_memcpy(words, __builtin_assume_aligned(memory + at, Unit), Bytes);
  } else {
    const Word *in = (const Word *)(memory + (at & ~3u));
    UNROLL for (u32 i = 0; i < Bytes / 4; i++) words[i] = funnel(in[i], in[i + 1], 8 * at);
  }
}

// The lines of 16 bytes to fetch. A term starts up to 15 bytes into its first, and read_batch reaches 4 further.
constexpr u32 lines_for(u32 bytes) { return (bytes + 15 + 4 + 15) / 16; }

// Where a slot's data and scale lie in a term, from the piece's first byte.
struct Spot {
  u32 data, scale;
};

// A block's tiles of slots of V values. Blocks that run together take neighbouring ones.
template <u32 V> struct Tiles {
  static constexpr u32 size = sum_tile_values / V;
  static constexpr int depth = size / block_threads;

  u32 first, step;  // the present tile's first slot, and the way to the next's
  u32 slots, end;   // of the piece, and where the block stops

  template <class L> DEVICE Tiles(const Arguments &a, const L &piece)
      : first((piece.band_start * a.rounds + piece.within) * size), step(piece.share * size), slots(piece.slots),
        end(u32(lesser(first + u64(a.rounds) * step, u64(slots)))) {}

  DEVICE bool more() const { return step < end - first; }
  DEVICE u32 count() const { return lesser(slots - first, size); }

  // The lane's slot k. Spare lanes take the last one again.
  DEVICE bool has(int k) const { return first + k * block_threads + thread_index() < slots; }
  DEVICE u32 slot(int k) const { return lesser(first + k * block_threads + thread_index(), slots - 1); }
};

// The terms are in format F, and spot_of gives a slot's Spot.
template <class F, u32 V, class Map> struct Adder {
  static constexpr int depth = Tiles<V>::depth;
  static constexpr u32 runs = block_threads / 32;
  static constexpr u32 slot_bytes = V * F::bits / 8, slot_words = (slot_bytes + 3) / 4;
  static constexpr u32 unit = F::scale_bytes > 0 ? 4 : slot_bytes < 16 ? slot_bytes : 16;
  static constexpr bool shortcut = requires { F::sum_unit; };
  // Whether all whole tiles have the same bytes in the same places.
  static constexpr bool even = F::scale_bytes > 0 && !F::long_groups;
  // Terms that a lane reads before it adds the first. Four bring a slot back to the same place in a word.
  static constexpr int together = shortcut ? 4 : 1;
  // A group has at least 8 values, or a slot if it is a row.
  static constexpr u32 most_groups = F::long_groups ? Tiles<V>::size : block_threads;

  // What a term takes in a batch. A long group's scale may need lines of its own.
  static constexpr u32 room_for(u32 groups) { return lines_for(Tiles<V>::size * slot_bytes + groups * F::scale_bytes + (F::long_groups ? 52 : 0)); }

  const Arguments &a;
  const F format;
  const u64 buffer, piece;  // the addresses of the first term, and of the piece in it
  const u32 row_bytes;      // or 0, if that is of no matter to the slots' alignment
  const u32 groups;         // the most that end in a tile, for a format with long groups
  const Map spot_of;
  Tiles<V> &tiles;
  float (&sums)[depth][V];
  const u32 room = room_for(F::long_groups ? groups : most_groups);
  const u32 batch = (batch_bytes - 16) / (16 * room + 15) / together * together;  // terms
  u32 largest_scale = 0;

  // Calls take with each tile's sums. Meets says that take has a barrier.
  template <bool Meets, class Take> DEVICE void run(Take take) {
    // Negative zero is the one number whose addition changes nothing. The
    // shortcut adds it for terms that are +0.
    constexpr float zero = shortcut ? 0.0f : -0.0f;
    clear(zero);
    // The first turn only fetches.
    Batch coming = {window_of(tiles.first), 0, 0}, present = {};
    bool started = false, fetching = true;
    KEEP_LOOP for (;;) {
      if (fetching) fetch(coming);
      commit_copies();
      if (started) {
        await_earlier_copies();
        barrier();
        add_batch(present);
        const bool last = a.terms - present.first <= batch;
        if (!(last && Meets)) barrier();  // before that half is filled again
        if (last) {
          if constexpr (shortcut) leave_shortcut();
          take();
          if (!fetching) return;
          clear(zero);
          tiles.first += tiles.step;
        }
      }
      started = true, present = coming;
      coming.half ^= batch_bytes, coming.first += batch;
      if (coming.first >= a.terms) {
        fetching = tiles.more();
        coming.window = window_of(tiles.first + tiles.step), coming.first = 0;
      }
    }
  }

 private:
  // A tile's part of each term takes `lines` in a batch. From line `split` on
  // they come from `gap` bytes further on, where a long group has its scale.
  struct Window {
    u32 start, last_scale;
    u32 lines, split, gap;

    DEVICE u32 offset(u32 line) const { return 16 * line + (F::long_groups && line >= split ? gap : 0); }
  };

  struct Batch {
    Window window;
    u32 first;  // term
    u32 half;   // where it lies in batches()
  };

  DEVICE Window window_of(u32 tile) const {
    const u32 start = spot_of(tile).data;
    if constexpr (even) return {start, 0, lines_for(spot_of(Tiles<V>::size).data), 0, 0};
    const Spot last = spot_of(lesser(tile + Tiles<V>::size, tiles.slots) - 1);
    const u32 split = lines_for(last.data - start + slot_bytes), scale = last.scale - start;
    if constexpr (F::scale_bytes == 0) return {start, 0, split, 0, 0};
    const u32 gap = scale > 16 * split ? (scale - 16 * split) & ~15u : 0;
    return {start, last.scale, greater(split, lines_for(scale - gap + F::scale_bytes)), split, gap};
  }

  DEVICE u64 address(const Batch &b) const { return piece + b.window.start + b.first * a.term_bytes; }
  DEVICE u32 place(const Batch &b) const { return b.half + u32(address(b)) % 16; }
  DEVICE u32 count(const Batch &b) const { return lesser(a.terms - b.first, batch); }

  // From term to term in a batch. Each then lies within its lines as it does in memory.
  DEVICE u32 pitch() const { return 16 * room + u32(a.term_bytes) % 16; }

  // Starts to copy a batch. Each run of 32 lanes takes a term at a time.
  DEVICE void fetch(const Batch &b) const {
    const Window &w = b.window;
    const u32 run = thread_index() / 32, lane = thread_index() % 32, reach = 16 * w.lines + w.gap;
    u64 term = address(b) + run * a.term_bytes;
    u32 at = place(b) + run * pitch();
    if (__builtin_expect(w.start < 16 || w.start + reach > spot_of(tiles.slots - 1).data, 0)) {
      keep_branch();
      if (address(b) < buffer + 16 || address(b) + (count(b) - 1) * a.term_bytes + reach > buffer + a.terms * a.term_bytes) {
        KEEP_LOOP for (u32 i = run; i < count(b); i += runs, term += runs * a.term_bytes, at += runs * pitch()) {
          fetch_at_edge(w, batches() + (at & ~15u), term & ~15ull);
        }
        return;
      }
    }
    term += 16 * lane, at += 16 * lane;
    KEEP_LOOP for (u32 i = run; i < count(b);) {
      UNROLL for (int n = 0; n < together; n++, i += runs, term += runs * a.term_bytes, at += runs * pitch()) {
        UNROLL for (u32 line = 0; line < room_for(most_groups); line += 32) {
          const bool wanted = (even && 16 * (line + 32) <= Tiles<V>::size * slot_bytes) || lane + line < w.lines;
          const u32 gap = w.offset(lane + line) - 16 * (lane + line);
          copy_line(wanted && i < count(b), batches() + (at & ~15u) + 16 * line, (term & ~15ull) + 16 * line + gap);
        }
      }
    }
  }

  // Copies no byte from outside the buffer, whose first and last lines may be partial.
  DEVICE void fetch_at_edge(const Window &w, u8 *to, u64 from) const {
    const u32 lane = thread_index() % 32;
    const u64 end = buffer + a.terms * a.term_bytes;
    auto whole = [&](u64 line) { return line >= buffer && line + 16 <= end; };
    KEEP_LOOP for (u32 line = lane; line < w.lines; line += 32) copy_line(whole(from + w.offset(line)), to + 16 * line, from + w.offset(line));
    // Half of the lanes take the first line's bytes, and half the last's, if that is another.
    const u64 line = (lane < 16 ? buffer : end - 1) & ~15ull, byte_at = line + lane % 16;
    const u32 place = u32(line - from - (line - from >= 16 * w.split ? w.gap : 0)) / 16;
    if (place < w.lines && from + w.offset(place) == line && !whole(line) && (lane < 16 || line > buffer) && byte_at >= buffer && byte_at < end) {
      u32 byte;
      load<1, Use::read>(true, byte_at, &byte);
      to[16 * place + lane % 16] = u8(byte);
    }
  }

  DEVICE void clear(float zero) {
    UNROLL for (u32 i = 0; i < 8; i++) sums[i / V][i % V] = zero;
  }

  DEVICE void add_batch(const Batch &b) {
    const Window &w = b.window;
    Spot spots[depth];
    UNROLL for (int k = 0; k < depth; k++) {
      const Spot own = spot_of(tiles.slot(k));
      spots[k] = {own.data - w.start, own.scale - w.start - (F::long_groups && own.scale == w.last_scale ? w.gap : 0)};
    }
    u32 at = place(b), left = count(b), base = 0;
    if constexpr (shortcut) {
      KEEP_LOOP for (; left >= together; left -= together, base += together * pitch()) add_next<together, 1>(base, at, spots);
    } else if ((at | u32(a.term_bytes) | row_bytes) % unit == 0) {
      KEEP_LOOP for (; left; left--, at += pitch()) add_next<1, unit>(0, at, spots);
    }
    KEEP_LOOP for (at += base; left; left--, at += pitch()) add_next<1, 1>(0, at, spots);
  }

  // Adds N terms from base + at on, whose slots lie at multiples of Unit.
  template <int N, u32 Unit> DEVICE void add_next(u32 base, u32 at, const Spot (&spots)[depth]) {
    u32 data[N * depth][slot_words], scales[N * depth] = {};
    UNROLL for (int i = 0; i < N * depth; i++) {
      const u32 term = at + i / depth * pitch();
      read_batch<slot_bytes, Unit>(base, term + spots[i % depth].data, data[i]);
      if constexpr (F::scale_bytes > 0) read_batch<F::scale_bytes, Unit>(base, term + spots[i % depth].scale, scales + i);
    }
    UNROLL for (int i = 0; i < N * depth; i++) {
      if constexpr (shortcut) {
        largest_scale = greater(largest_scale, scales[i]);
        F::template add_quickly<V>(data[i], scales[i], sums[i % depth]);
      } else {
        add(data[i], scales[i], sums[i % depth]);
      }
    }
  }

  DEVICE void add(const u32 *words, u32 scale, float *sum) const {
    float values[V];
    format.template decode<V>(words, scale, values);
    amend<F, V>(a, values);
    UNROLL for (u32 i = 0; i < V; i++) sum[i] = F::bits == 32 && a.verbatim ? values[i] : sum[i] + values[i];
  }

  // Only now does a lane ask whether the shortcut held, because a branch would
  // hold up each read. If not, it starts again from device memory.
  DEVICE void leave_shortcut() {
    UNROLL for (u32 i = 0; i < 8; i++) sums[i / V][i % V] *= F::sum_unit;
    if (__builtin_expect(largest_scale <= format.largest_quick_scale, 1)) return;
    largest_scale = 0;
    clear(-0.0f);
    u64 term = piece;
    KEEP_LOOP for (u32 left = a.terms; left; left--, term += a.term_bytes) {
      UNROLL for (int k = 0; k < depth; k++) {
        const Spot spot = spot_of(tiles.slot(k));
        u32 data[slot_words], scale;
        load_bytes<slot_bytes>(term + spot.data, slot_bytes, data);
        load_bytes<F::scale_bytes>(term + spot.scale, F::scale_bytes, &scale);
        add(data, scale, sums[k]);
      }
    }
  }
};
