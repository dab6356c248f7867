// Arithmetic on a thread's eight values, two halves or four bytes to a word.
// Instructions limit these kernels, not memory, so few steps take one value at a time.
#pragma once
#include "message.h"

namespace {

// A Plane is a thread's eight 16-bit values of one block.
struct Plane {
  u32 words[4];

  DEVICE u32 at(u32 i) const { return i % 2 ? words[i / 2] >> 16 : words[i / 2] & 0xFFFF; }
  // These gather a byte from each of the first four values, or of the last four.
  DEVICE u32 low_bytes(u32 half) const { return pick_bytes<0x6420>(words[2 * half], words[2 * half + 1]); }
  DEVICE u32 high_bytes(u32 half) const { return pick_bytes<0x7531>(words[2 * half], words[2 * half + 1]); }

  DEVICE bool differs_from(const Plane &p) const {
    return (words[0] ^ p.words[0]) | (words[1] ^ p.words[1]) | (words[2] ^ p.words[2]) | (words[3] ^ p.words[3]);
  }
};

constexpr u32 each_byte = 0x01010101, byte_tops = 0x80808080;

DEVICE u32 count_ones(u32 x) { return __builtin_popcount(x); }
DEVICE u32 byte_of(u32 x, u32 i) { return look_up(x, 0, 0x4440 + i); }
DEVICE u64 join(const u32 *words) { return u64(words[1]) << 32 | words[0]; }

// Sets the top bit of each byte that exceeds n, which is below 128. The other bits mean nothing.
DEVICE u32 above(u32 bytes, u32 n) { return ((bytes & ~byte_tops) + (127 - n) * each_byte) | bytes; }

// Widens to 16 bits each the two of a thread's eight bytes that belong to a word of a Plane.
DEVICE u32 widen(const u32 *bytes, u32 word) { return look_up(bytes[word / 2], 0, word % 2 ? 0x4342 : 0x4140); }

DEVICE u32 add_halves(u32 a, u32 b) { return pick_bytes<0x7610>(a + b, a + (b & 0xFFFF0000)); }

DEVICE u32 zigzag(u32 values, u32 base) {
  const u32 steps = pick_bytes<0x7610>(values - base, values - (base & 0xFFFF0000));
  return (steps << 1 & 0xFFFEFFFE) ^ fill_bytes(pick_bytes<0x3311>(steps, 0));
}

DEVICE u32 unzigzag(u32 codes, u32 base) { return add_halves(base, (codes >> 1 & 0x7FFF7FFF) ^ (codes & 0x00010001) * 0xFFFF); }

// Gives a byte for each of the first four values, or of the last four. Their exponents start at bit `shift`.
DEVICE u32 exponents_of(const Plane &base, u32 half, u32 shift) {
  return pick_bytes<0x6420>(base.words[2 * half] >> shift, base.words[2 * half + 1] >> shift) & (0x7FFF >> shift) * each_byte;
}

// Each byte is the scale less an exponent, kept between 0 and most_width, or 0 for an exponent of 0.
DEVICE u32 widths_of(u32 exponents, u32 scale) {
  // The top bits are subtracted apart, so that no byte borrows from the next.
  const u32 scales = scale * each_byte, partial = (scales | byte_tops) - (exponents & ~byte_tops), alike = ~(scales ^ exponents);
  const u32 differences = partial ^ (alike & byte_tops), not_negative = (scales & ~exponents) | (alike & partial);
  return (differences | fill_bytes(above(differences, most_width))) & most_width * each_byte & fill_bytes(not_negative & above(exponents, 0));
}

// Calls visit with the index of each of eight bytes that is 1. The others are 0.
template <class Visit> DEVICE void each_marked(const u32 *marks, Visit visit) {
  // The product moves the four marks of a word next to each other.
  u32 rest = (marks[0] + 16 * marks[1]) * 0x01020408 >> 24;
  KEEP_LOOP for (; rest; rest &= rest - 1) visit(u32(__builtin_ctz(rest)));
}

}  // namespace
