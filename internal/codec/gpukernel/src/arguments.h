// What a launch is told. arguments.go mirrors these structures.
//
// Work is counted in slots: the values that one lane holds at a time, which
// are consecutive in a row. A piece's slots run row after row, and a block
// takes one tile of consecutive slots of one piece. So the encoded bytes of a
// tile are consecutive too, whatever the width and stride.
//
// The grid's second dimension is bands, each with an even share of every
// piece's blocks. Pieces that lie side by side then pass through the same rows
// together, and memory moves the lines that they share only once.
//
// Stores need more than that, so the decoder weaves such pieces into one wide
// row. A lane keeps one slot's place in it, and goes down a band of rows.
#pragma once
#include "base.h"

// The host cuts larger pieces, so that offsets within one fit 32 bits.
struct Piece {
  u64 first_value;  // index in the tensor
  u64 first_byte;   // offset in the encoded buffer
  u32 blocks;       // that it needs, in all bands together
  u32 slots;        // slots and encoded bytes are at most 2^31
  u32 stride, cols; // at most 2^29
  u32 row_bytes, row_slots;
  u32 reciprocal;   // (2^32 - 1) / row_slots
  u16 tile_slots;   // 0: a tile is one row, too long to hold at once
  u8 vector;        // values that alignment lets one access to the tensor move
  u8 aligned_bytes; // in decoding, whether a slot's bytes can be loaded at once
};

// Where a block has little to do until its data comes, the block this many tiles
// earlier asks for it. Much further ahead, the stores in between would evict it.
constexpr u32 tiles_ahead = 320;

// As many as fit in the 4 KiB of parameters that every driver takes.
constexpr u32 max_pieces = 80;

// A launch that encodes sums has fewer pieces, and this in the others' room.
constexpr u32 max_summed_pieces = 64;

struct __attribute__((may_alias)) Summands {
  u64 first_byte[max_summed_pieces];  // each piece's offset in a term
  float factor;
  u32 dtype;  // of terms that are plain values
};

// A launch of a rotated format has this in the last piece's room, as format.Rotation describes it.
struct __attribute__((may_alias)) Rotation {
  u32 bits;
  float gain, position[4], level[4];
};

struct Arguments {
  u64 values, bytes, residual;  // addresses; values is the terms', where sums are encoded
  u64 term_bytes;
  u32 terms;
  u16 dtype;
  u16 packed;       // the values to encode lie as one float32 term does
  u32 group_mask;   // group - 1, or 2^31 - 1 where rows are not cut into groups
  u32 group_shift;  // the number of bits in group_mask
  float factor;     // of the residual in encoding, of the sum in decoding
  u8 add;
  u8 verbatim;      // float32 bits are copied, NaN payloads included
  u16 rounds;       // tiles that a block takes, one after another
  u32 band_shift;   // there are 2^band_shift bands
  u32 count;
  u32 option[4];    // the format's own
  u32 woven_rows;   // of every piece, or 0 if they are not woven
  u16 woven_slots;  // in the wide row
  u16 woven_step;   // rows from one of a lane's slots to the next
  u32 snap_low;     // bits of the magnitude from which a sum is changed, or 0
  u32 snap_to;      // bits of the magnitude that it gets, if it is finite
  u16 starts[max_pieces];  // each piece's first block in a band, or first slot in the wide row
  Piece pieces[max_pieces];

  DEVICE const Summands &summands() const { return *(const Summands *)(pieces + max_summed_pieces); }
  DEVICE const Rotation &rotation() const { return *(const Rotation *)(pieces + max_pieces - 1); }
};

static_assert(sizeof(Summands) <= (max_pieces - 1 - max_summed_pieces) * sizeof(Piece) && sizeof(Rotation) <= sizeof(Piece));

// A slot's row, and its first column.
struct Place {
  u32 row, col;
};

DEVICE u32 piece_at(const Arguments &a, u32 position) {
  u32 low = 0;
  KEEP_LOOP for (u32 count = a.count; count > 1; count -= count / 2) {
    if (a.starts[low + count / 2] <= position) low += count / 2;
  }
  return low;
}

// Layout is the piece at a position among `starts`, for slots of V values in format F.
template <class F, u32 V> struct Layout : Piece {
  u32 group_mask, group_shift;
  u32 number;  // among the launch's pieces
  u32 within;  // the position, from the piece's start
  // The piece's blocks before this band, and in it. The grid may hold one more, which is idle.
  u32 band_start, share;

  DEVICE Layout(const Arguments &a, u32 position) : Layout(a, position, piece_at(a, position)) {}

  DEVICE Layout(const Arguments &a, u32 position, u32 piece)
      : Piece(a.pieces[piece]), group_mask(a.group_mask), group_shift(a.group_shift), number(piece), within(position - a.starts[piece]) {
    const u64 before = u64(band_index()) * blocks;
    band_start = u32(before >> a.band_shift);
    share = u32((before + blocks) >> a.band_shift) - band_start;
  }

  DEVICE bool whole_rows() const { return F::scale_bytes == 0 || (F::long_groups && group_shift == 31); }
  static DEVICE u32 data_bytes(u32 values) { return F::bits < 8 ? values / 2 : values * (F::bits / 8); }

  DEVICE Place place(u32 slot) const {
    // The estimate is the quotient or one less.
    u32 row = narrow(multiply_high(slot, reciprocal)), rest = slot - row * row_slots;
    if (rest >= row_slots) row++, rest -= row_slots;
    return {narrow(row), narrow(rest * V)};
  }

  template <u32 Size> DEVICE u64 address(u64 tensor, Place p) const {
    return multiply_add(p.row, stride * Size, tensor + Size * first_value) + p.col * Size;
  }

  // The low bits of a value's index in the tensor.
  DEVICE u32 index(Place p) const { return u32(first_value) + p.row * stride + p.col; }

  // Offsets from the piece's first byte.
  DEVICE u32 data_offset(Place p) const { return group_offset(p) + data_bytes(p.col); }
  DEVICE u32 scale_offset(Place p) const { return group_offset(p) + data_bytes(whole_rows() ? cols : (p.col | group_mask) + 1); }

 private:
  DEVICE u32 group_offset(Place p) const { return p.row * row_bytes + (p.col >> group_shift) * F::scale_bytes; }
};
