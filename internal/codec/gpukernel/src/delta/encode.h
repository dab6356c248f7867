// Encoding takes two kernels, because a tile's place in the message depends on the
// lengths of all before it. The first writes each body to scratch memory, and the second gathers them.
#pragma once
#include "totals.h"
#include "values.h"

namespace {

// Encoding mirrors deltaEncoding in delta_launch.go.
struct Encoding {
  Message message;
  u64 scratch;  // It holds each tile's length in words, and then room for each tile's longest body.
  u32 planes, exponent_shift;
  u32 gathered_tiles;  // So many are gathered by the same threads.

  DEVICE u64 length(u32 tile) const { return scratch + 4 * tile; }
  DEVICE u64 body(u32 tile) const { return scratch + 16 * divide_up(message.tiles(), 4) + 4 * tile * planes * tile_blocks * most_block_words; }
};

// Changes is how a thread's values differ from their base. Its arrays have a byte for each value.
struct Changes {
  Plane codes = {};
  u32 exponents[2], changed[2] = {};  // A changed value is marked with 1.
  u32 steps = 0, step_sum = 0;        // These are chooseScale's.

  DEVICE Changes(const Plane &values, const Plane &base, u32 shift) {
    UNROLL for (u32 half = 0; half < 2; half++) exponents[half] = exponents_of(base, half, shift);
    if (!values.differs_from(base)) return;
    UNROLL for (u32 i = 0; i < 4; i++) codes.words[i] = zigzag(values.words[i], base.words[i]);
    UNROLL for (u32 half = 0; half < 2; half++) {
      u32 capped = codes.low_bytes(half) | fill_bytes(above(codes.high_bytes(half), 0));
      changed[half] = above(capped, 0) >> 7 & each_byte;
      const u32 counted = fill_bytes(above(capped, 2) & above(exponents[half], 0));
      // With its highest one spread downward, a byte has as many ones as it has digits.
      UNROLL for (u32 n = 1; n < 8; n *= 2) capped |= capped >> n & (255 >> n) * each_byte;
      steps = sum_of_bytes(counted & each_byte, steps);
      step_sum = sum_of_bytes(exponents[half] & counted, step_sum + count_ones(capped & counted));
    }
  }

  DEVICE u32 count() const { return sum_of_bytes(changed[0] + changed[1], 0); }
};

// A BitString is at most 64 bits, with zeros above them.
struct BitString {
  u64 bits = 0;
  u32 length = 0;

  DEVICE void append(u32 more, u32 count) { bits |= u64(more) << length, length += count; }
};

// Codes is a thread's part of a coded block. With Listed, only changed values have a code.
template <bool Listed> struct Codes {
  Plane whole;
  BitString low, high;
  u32 widths[2], escapes[2];  // Each value has a byte, and an escape is marked with 1.

  DEVICE Codes(const Changes &c, u32 scale) {
    UNROLL for (u32 i = 0; i < 4; i++) whole.words[i] = c.codes.words[i] - (Listed ? widen(c.changed, i) : 0);
    UNROLL for (u32 half = 0; half < 2; half++) {
      const u32 coded = Listed ? c.changed[half] : each_byte;
      widths[half] = widths_of(c.exponents[half], scale) & coded * 255;
      // Low bits enter their word from the top, which needs no mask. High bits enter from the bottom, the last first.
      u32 lows = 0, highs = 0, all_zeros = 0;
      UNROLL for (u32 i = 0; i < 4; i++) lows = funnel(lows, whole.at(4 * half + i), byte_of(widths[half], i));
      UNROLL for (int i = 3; i >= 0; i--) {
        const u32 zeros = lesser(whole.at(4 * half + i) >> byte_of(widths[half], i), escape);
        if (coded >> 8 * i & 1) highs = (2 * highs + 1) << zeros;
        all_zeros = narrow(256 * all_zeros + zeros);
      }
      const u32 low_bits = sum_of_bytes(widths[half], 0);
      low.append(funnel(lows, 0, -low_bits), low_bits);
      // Measuring the bits themselves keeps the compiler from packing them later, which takes more registers.
      high.append(highs, highs ? 32 - __builtin_clz(highs) : 0);
      escapes[half] = (all_zeros + each_byte) >> 3 & each_byte;
    }
  }
};

// A BodyWriter packs each block in shared memory. The block moves to the body
// after the next one's first barrier, and so needs no barrier of its own.
struct BodyWriter {
  struct Shared {
    u32 words[block_values / 2];
    // An unchanged block has only one barrier, so blocks take turns with these.
    RunTotals counts[2], step_sums[2];
    RunTotals bits, marks;
  };

  Shared &shared;
  const u64 body;
  const u32 exponent_shift;
  u32 length = 0, blocks = 0;  // The length is in words, and leaves out the block in shared memory.
  u32 header = 0;              // of that block

  DEVICE BodyWriter(Shared &shared, u64 body, u32 exponent_shift) : shared(shared), body(body), exponent_shift(exponent_shift) {
    UNROLL for (u32 i = 0; i < 4; i++) shared.words[4 * thread_index() + i] = 0;
  }

  // The block has count values.
  DEVICE void add(const Plane &values, const Plane &base, u32 count) {
    const Changes changes(values, base, exponent_shift);
    RunTotals &counts = shared.counts[blocks % 2], &step_sums = shared.step_sums[blocks % 2];
    counts.post_sum(changes.count() + (changes.steps << 16));
    step_sums.post_sum(changes.step_sum);
    barrier();
    if (blocks++) flush();
    const u32 changed = counts.all() & 0xFFFF, steps = counts.all() >> 16;
    header = 0;
    if (changed == 0) return;
    const u32 scale = steps ? lesser((8 * step_sums.all() - 5 * steps) / (8 * steps), 255u) : 0, raw_words = divide_up(count, 2);
    if (changed <= most_listed ? pack<true>(changes, scale, changed, raw_words) : pack<false>(changes, scale, 0, raw_words)) return;
    header = raw_words << 16 | raw_block;
    UNROLL for (u32 i = 0; i < 4; i++) shared.words[4 * thread_index() + i] = values.words[i];
  }

  // Returns the body's length in words. A barrier comes first.
  DEVICE u32 finish() {
    flush();
    return length == blocks ? 0 : length;
  }

 private:
  DEVICE void flush() {
    const u32 words = header >> 16;
    store_word(thread_index() == 0, body + 4 * length, header);
    KEEP_LOOP for (u32 i = thread_index(); i < words; i += block_threads) {
      store_word(true, body + 4 * (length + 1 + i), shared.words[i]);
      shared.words[i] = 0;
    }
    length += 1 + words;
  }

  DEVICE void put_word(u32 at, u32 bits) {
    const u64 placed = u64(bits) << at % 32;
    or_shared(shared.words + at / 32, u32(placed)), or_shared(shared.words + at / 32 + 1, u32(placed >> 32));
  }

  DEVICE void put(u32 at, u64 bits) {
    put_word(at, u32(bits));
    if (bits >> 32) put_word(at + 32, u32(bits >> 32));
  }

  // Reports whether the codes are shorter than a raw block. If not, it has packed nothing.
  template <bool Listed> DEVICE bool pack(const Changes &changes, u32 scale, u32 listed, u32 raw_words) {
    const Codes<Listed> codes(changes, scale);
    // Two counts share each scan, in the halves of a word.
    u32 bits = shared.bits.post_scan(codes.low.length + (codes.high.length << 16));
    u32 marks = shared.marks.post_scan(sum_of_bytes(codes.escapes[0] + codes.escapes[1], Listed ? changes.count() << 16 : 0));
    barrier();
    bits += shared.bits.earlier_runs(), marks += shared.marks.earlier_runs();
    const u32 all_bits = shared.bits.all(), low_start = position_bits * listed, high_start = low_start + (all_bits & 0xFFFF);
    const u32 words = divide_up(high_start + (all_bits >> 16) + 16 * (shared.marks.all() & 0xFFFF), 32);
    if (words >= raw_words) return false;
    header = words << 16 | scale << 8 | listed;
    put(low_start + (bits & 0xFFFF), codes.low.bits);
    put(high_start + (bits >> 16), codes.high.bits);
    u32 position_at = position_bits * (marks >> 16), escape_at = 2 * words - (marks & 0xFFFF);
    if constexpr (Listed) {
      each_marked(changes.changed, [&](u32 i) {
        put_word(position_at, thread_values * thread_index() + i);
        position_at += position_bits;
      });
    }
    each_marked(codes.escapes, [&](u32 i) {
      const u32 *all = codes.whole.words, code = u16((i < 4 ? join(all) : join(all + 2)) >> 16 * (i % 4));
      escape_at--;
      or_shared(shared.words + escape_at / 2, code >> u8(join(codes.widths) >> 8 * i) << 16 * (escape_at % 2));
    });
    return true;
  }
};

template <u32 Planes> DEVICE void encode_tile(const Encoding &a, u32 tile) {
  typedef Values<Planes> V;
  SHARED BodyWriter::Shared shared;
  const Message &m = a.message;
  Reader<Planes, Use::read> tensor(m.values + tile * tile_blocks * V::block_bytes, m.values_in(tile), m.values % 16);
  Base<Planes> base(m, tile);
  BodyWriter writer(shared, a.body(tile), a.exponent_shift);
  Checksum checksum;
  KEEP_LOOP for (int left = m.values_in(tile); left > 0; left -= block_values) {
    const V now = tensor.next(), before = base.next();
    bool changed = false;
    UNROLL for (u32 p = 0; p < Planes; p++) changed |= now.plane(p).differs_from(before.plane(p));
    base.replace(changed, now);
    KEEP_LOOP for (u32 p = 0; p < Planes; p++) {
      checksum.add(now.plane(p));
      writer.add(now.plane(p), before.plane(p), lesser(u32(left), block_values));
    }
  }
  const u64 sum = checksum.total();
  store_word(thread_index() < 2, m.entry(tile) + 4 + 4 * thread_index(), u32(thread_index() ? sum >> 32 : sum));
  store_word(thread_index() == 0, a.length(tile), writer.finish());
}

// Adds the lengths of the tiles before one. Doing so again for each share of the
// tiles costs less than a third kernel would, and no thread waits for another share.
DEVICE u32 words_before(const Encoding &a, u32 tile) {
  constexpr u32 depth = 4, stride = 4 * block_threads;
  SHARED RunTotals totals;
  u32 sum = load_word(thread_index() < tile % 4, a.length(tile / 4 * 4 + thread_index()));
  KEEP_LOOP for (u32 first = 4 * thread_index(); first + 4 <= tile; first += depth * stride) {
    u32 lengths[4 * depth];
    UNROLL for (u32 i = 0; i < depth; i++) load<16, Use::read>(first + i * stride + 4 <= tile, a.length(first + i * stride), lengths + 4 * i);
    UNROLL for (u32 i = 0; i < 4 * depth; i++) sum += lengths[i];
  }
  totals.post_sum(sum);
  barrier();
  return totals.all();
}

DEVICE void gather_tiles(const Encoding &a, u32 share) {
  const Message &m = a.message;
  const u32 first = share * a.gathered_tiles, last = lesser(first + a.gathered_tiles, m.tiles());
  u32 length = load_word(first < last, a.length(first)), end = words_before(a, first);
  KEEP_LOOP for (u32 tile = first; tile < last; tile++) {
    const u32 next = load_word(tile + 1 < last, a.length(tile + 1));
    const u64 to = m.bytes + m.bodies_offset() + 4 * end;
    read_words(a.body(tile), length, [&](u32 i, u32 word) { store_word(true, to + 4 * i, word); });
    end += length, length = next;
    store_word(thread_index() == 0, m.entry(tile), end);
  }
  const u32 head[2] = {m.bodies_offset() + 4 * end, m.count};
  store<head_bytes>(thread_index() == 0 && last == m.tiles(), m.bytes, head);
}

}  // namespace
