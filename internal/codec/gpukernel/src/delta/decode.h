// Decoding takes one kernel, since a tile's entry says where its body lies.
//
// A message decides no address in device memory but that of a body, which is
// checked against its room. Bodies are read from a copy in shared memory.
#pragma once
#include "../stage.h"
#include "totals.h"
#include "values.h"
#include "verdict.h"

namespace {

// Returns the place of the one that has so many ones below it. Without such a one, it is still below 64.
DEVICE u32 select_one(u32 low, u32 high, u32 below) {
  u32 place = 0;
  if (const u32 ones = count_ones(low); below >= ones) below -= ones, low = high, place = 32;
  UNROLL for (u32 width = 16; width; width /= 2) {
    if (const u32 ones = count_ones(low % (1 << width)); below >= ones) below -= ones, low >>= width, place += width;
  }
  return place;
}

// A BodyReader applies a tile's blocks to their base.
struct BodyReader {
  // The window holds any tile of 16-bit values, and is filled twice for float32.
  static constexpr u32 window_blocks = tile_blocks, window_words = window_blocks * most_block_words;

  // Codes are read without a look at their block's end, and refused afterwards if they pass it. Whatever
  // the bits are, that stays within the longest low and high bits and a few words more, and so in the window.
  static_assert(block_values * (most_width + escape + 1) / 32 + 16 < most_block_words);

  struct Shared {
    u32 window[window_words];
    u32 listed[block_values / 4];     // Each value has a byte, which is 0 between blocks.
    u32 earlier_ones[block_threads];  // These count from the start of each run.
    RunTotals lows, ones, escapes;
  };

  Shared &shared;
  u64 body;  // the address of the window's first word
  u32 left;  // words of the body that have not been read
  const u32 exponent_shift;
  u32 at = 0, blocks = 0;  // `at` is the next block's place in the window.
  const u32 *words;        // of the present block
  bool sound = true;       // Only this thread may know of damage.

  DEVICE BodyReader(Shared &shared, u64 body, u32 length, u32 exponent_shift)
      : shared(shared), body(body), left(length), exponent_shift(exponent_shift) {
    UNROLL for (u32 half = 0; half < 2; half++) shared.listed[2 * thread_index() + half] = 0;
  }

  // Turns a base into the values of the next block, which has count of them.
  DEVICE void apply(Plane &values, u32 count) {
    if (blocks++ % window_blocks == 0) fill_window();
    const u32 header = shared.window[at], listed = header & 255, scale = header >> 8 & 255, length = header >> 16;
    if (length >= left || length > divide_up(count, 2)) {
      sound = false, left = 0;
      return;
    }
    words = shared.window + at + 1, at += 1 + length, left -= 1 + length;
    if (length == 0) return;
    if (listed == 0) {
      apply_codes<false>(values, 0, scale, length);
    } else if (listed <= most_listed) {
      apply_codes<true>(values, listed, scale, length);
    } else {
      sound &= listed == raw_block;
      UNROLL for (u32 i = 0; i < 4; i++) {
        if (4 * thread_index() + i < length) values.words[i] = words[4 * thread_index() + i];
      }
    }
    if (count == block_values) return;
    keep_branch();
    UNROLL for (u32 i = 0; i < thread_values; i++) {
      if (thread_values * thread_index() + i >= count) values.words[i / 2] &= i % 2 ? 0xFFFF : 0xFFFF0000;
    }
  }

 private:
  DEVICE void fill_window() {
    barrier();
    body += 4 * at, at = 0;
    read_words(body, lesser(left, window_words), [&](u32 i, u32 word) { shared.window[i] = word; });
    barrier();
  }

  DEVICE u32 bits_at(u32 place) const { return funnel(words[place / 32], words[place / 32 + 1], place); }

  // Marks each of this thread's listed values with a byte of 1.
  DEVICE void read_positions(u32 listed, u32 *marks) {
    const u32 t = thread_index();
    if (t < listed) {
      const u32 position = bits_at(position_bits * t) % block_values;
      // Threads take their codes in the order of their values, so the list must have that order too.
      sound &= t == 0 || bits_at(position_bits * (t - 1)) % block_values < position;
      or_shared(shared.listed + position / 4, 1 << 8 * (position % 4));
    }
    barrier();
    UNROLL for (u32 half = 0; half < 2; half++) marks[half] = shared.listed[2 * t + half], shared.listed[2 * t + half] = 0;
  }

  // Returns the place after so many of the unary codes that begin at start. They end within
  // 64 bits for each thread, so each counts the ones in such a stretch, and then searches the counts.
  DEVICE u32 skip_codes(u32 start, u32 codes) {
    const u32 own = start + 64 * thread_index();
    shared.earlier_ones[thread_index()] = shared.ones.post_scan(count_ones(bits_at(own)) + count_ones(bits_at(own + 32)));
    barrier();
    u32 below = codes - 1, stretch = 0;
    UNROLL for (u32 run = 0; run < runs - 1; run++) {
      if (const u32 ones = shared.ones.of[run]; stretch == 32 * run && below >= ones) below -= ones, stretch += 32;
    }
    UNROLL for (u32 step = 16; step; step /= 2) {
      if (shared.earlier_ones[stretch + step] <= below) stretch += step;
    }
    const u32 found = start + 64 * stretch;
    return codes ? found + select_one(bits_at(found), bits_at(found + 32), below - shared.earlier_ones[stretch]) + 1 : start;
  }

  template <bool Listed> DEVICE void apply_codes(Plane &values, u32 listed, u32 scale, u32 length) {
    u32 coded[2] = {each_byte, each_byte}, widths[2], escapes[2];  // Each value has a byte.
    if constexpr (Listed) read_positions(listed, coded);
    UNROLL for (u32 half = 0; half < 2; half++) widths[half] = widths_of(exponents_of(values, half, exponent_shift), scale) & coded[half] * 255;
    // The scan counts low bits, and listed values in its high half.
    u32 earlier = shared.lows.post_scan(sum_of_bytes(widths[0] + widths[1], Listed ? sum_of_bytes(coded[0] + coded[1], 0) << 16 : 0));
    barrier();
    earlier += shared.lows.earlier_runs();
    u32 low_at = position_bits * listed + (earlier & 0xFFFF);
    u32 high_at = skip_codes(position_bits * listed + (shared.lows.all() & 0xFFFF), Listed ? earlier >> 16 : thread_values * thread_index());

    Plane codes;
    UNROLL for (u32 half = 0; half < 2; half++) {
      u32 lows = bits_at(low_at), highs = bits_at(high_at), lengths = 0, code[4];
      UNROLL for (u32 i = 0; i < 4; i++) {
        const u32 present = coded[half] >> 8 * i & 1, width = byte_of(widths[half], i);
        const u32 unary = present * count_ones(highs ^ (highs - 1)), later_lows = lows >> width;
        code[i] = lows + ((unary - present - later_lows) << width);
        lows = later_lows, highs = funnel(highs, 0, unary), lengths += unary << 8 * i;
      }
      UNROLL for (u32 i = 0; i < 2; i++) codes.words[2 * half + i] = pick_bytes<0x5410>(code[2 * i], code[2 * i + 1]);
      low_at = sum_of_bytes(widths[half], low_at), high_at = sum_of_bytes(lengths, high_at);
      sound &= !(above(lengths, escape + 1) & byte_tops);
      escapes[half] = lengths >> 3 & each_byte;
    }
    sound &= high_at <= 32 * length;
    read_escapes(codes, escapes, widths, length);
    UNROLL for (u32 i = 0; i < 4; i++) {
      if (Listed) codes.words[i] = add_halves(codes.words[i], widen(coded, i));
      values.words[i] = unzigzag(codes.words[i], values.words[i]);
    }
  }

  // Replaces the high bits of the marked codes, which are `escape` so far.
  DEVICE void read_escapes(Plane &codes, const u32 *marks, const u32 *widths, u32 length) {
    const u32 earlier = shared.escapes.post_scan(sum_of_bytes(marks[0] + marks[1], 0));
    barrier();
    int half = 2 * length - earlier - shared.escapes.earlier_runs();
    each_marked(marks, [&](u32 i) {
      if (--half < 0) sound = false, half = 0;
      const u32 change = u32(u16((words[half / 2] >> 16 * (half % 2) ^ escape) << u8(join(widths) >> 8 * i))) << 16 * (i % 2);
      UNROLL for (u32 word = 0; word < 4; word++) codes.words[word] ^= i / 2 == word ? change : 0;
    });
  }
};

// An Entry is what a message says of one tile. It is sound if the message's head is, and the body lies within the message.
struct Entry {
  u32 start = 0, end = 0;  // in words of the bodies
  u32 checksum[2];
  bool sound;

  // A message without values has no tile 0, and then only its head is checked.
  DEVICE Entry(const Message &m, u32 tile) {
    const bool readable = m.bodies_offset() <= m.room, exists = readable && m.count > 0;
    u32 head[2];
    load<head_bytes, Use::read>(readable, m.bytes, head);
    start = load_word(exists && tile > 0, m.entry(tile) - entry_bytes), end = load_word(exists, m.entry(tile));
    UNROLL for (u32 i = 0; i < 2; i++) checksum[i] = load_word(exists, m.entry(tile) + 4 + 4 * i);
    const u64 reach = m.bodies_offset() + 4 * u64(end);
    sound = readable && head[0] <= m.room && head[1] == m.count && start <= end && (tile + 1 < m.tiles() ? reach <= head[0] : reach == head[0]);
  }
};

// Writes a block of count values. Unaligned ones pass through shared memory, so that the stores are still wide.
template <u32 Planes> DEVICE void write_block(const Values<Planes> &v, u64 address, u32 count) {
  typedef Values<Planes> V;
  if (address % 16 == 0) return v.write(true, address + V::thread_bytes * thread_index(), count - thread_values * thread_index());
  const Stage<V::block_bytes> stage(address);
  barrier();
  stage.template put<V::thread_bytes>(V::thread_bytes * thread_index(), v.words, V::thread_bytes, true);
  barrier();
  stage.flush(count * V::value_bytes);
}

template <u32 Planes> DEVICE void decode_tile(const Message &m, u32 tile, u32 exponent_shift, u64 verdict) {
  typedef Values<Planes> V;
  SHARED BodyReader::Shared shared;
  Base<Planes> base(m, tile);
  const Entry entry(m, tile);
  if (!entry.sound) {
    if (thread_index() == 0) refuse(verdict, m, damaged);
    return;
  }
  BodyReader reader(shared, m.bytes + m.bodies_offset() + 4 * entry.start, entry.end - entry.start, exponent_shift);
  Checksum checksum;
  u64 address = m.values + tile * tile_blocks * V::block_bytes;
  KEEP_LOOP for (int left = m.values_in(tile); left > 0; left -= block_values, address += V::block_bytes) {
    const u32 count = lesser(u32(left), block_values);
    const V before = base.next();
    Plane planes[Planes];
    bool changed = false;
    UNROLL for (u32 p = 0; p < Planes; p++) {
      planes[p] = before.plane(p);
      if (entry.start < entry.end) reader.apply(planes[p], count);
      changed |= planes[p].differs_from(before.plane(p));
      checksum.add(planes[p]);
    }
    base.replace(changed, V::of(planes));
    write_block(V::of(planes), address, count);
  }
  if (checksum.total() != join(entry.checksum) && thread_index() == 0) refuse(verdict, m, bad_checksum);
  if (!reader.sound || reader.left) refuse(verdict, m, damaged);
}

}  // namespace
