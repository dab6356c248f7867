// Where a piece's rotated groups lie. What a launch calls slots are groups here,
// and a block's tile has one for each team.
#pragma once
#include "format.h"

constexpr u32 tile_groups = block_threads / team_lanes;
constexpr u32 most_tile_bytes = tile_groups * (group_values * Rotated::bits / 8 + Rotated::scale_bytes);

struct Group {
  Place place;
  u32 sent;    // codes, which is its length with the fill
  u32 offset;  // from the piece's first byte
};

// The block's tile, and the team's group in it. Spare teams take the last one again.
template <u32 V> struct GroupTile {
  const Layout<Rotated, V> &piece;
  const Rotated format;
  const u32 first = (piece.band_start + piece.within) * tile_groups;
  // Most tiles lie within a long first row, which spares them all checks.
  const bool plain = first + tile_groups <= piece.cols / group_values;
  const bool present = first + thread_index() / team_lanes < piece.slots;
  const Group own = plain ? whole_group(0, first + thread_index() / team_lanes, first + thread_index() / team_lanes)
                          : group(lesser(first + thread_index() / team_lanes, piece.slots - 1));
  const u32 start = plain ? first * format.group_bytes() : offset_of(first);

  DEVICE GroupTile(const Layout<Rotated, V> &piece, Rotated format) : piece(piece), format(format) {}

  DEVICE u32 offset_of(u32 index) const { return all_whole() ? index * format.group_bytes() : group(index).offset; }

  DEVICE u32 size() const { return plain ? tile_groups * format.group_bytes() : offset_of(lesser(first + tile_groups, piece.slots)) - start; }

  // The column in the group of the lane's slot k.
  static DEVICE u32 within(u32 k) { return (k * team_lanes + Rotated::lane()) * V; }
  DEVICE Place place(u32 k) const { return {own.place.row, own.place.col + within(k)}; }
  DEVICE bool sends(u32 k) const { return present && within(k) < own.sent; }
  // The values from the first of slot k to the end of its row, or 0 for a slot of no use.
  DEVICE int left(u32 k) const { return sends(k) ? int(piece.cols - place(k).col) : 0; }

 private:
  DEVICE bool all_whole() const { return piece.row_bytes == piece.row_slots * format.group_bytes(); }

  DEVICE Group whole_group(u32 row, u32 number, u32 index) const { return {{row, number * group_values}, group_values, index * format.group_bytes()}; }

  DEVICE Group group(u32 index) const {
    keep_branch();
    const Place p = piece.place(index);
    const u32 number = p.col / V;
    if (all_whole()) return whole_group(p.row, number, index);
    keep_branch();
    // As format.RotatedGroups has it.
    const u32 filled = (piece.cols + 15) & ~15u, whole = filled / group_values, rest = filled % group_values;
    const u32 longer = rest >= 64 ? 64 : rest >= 32 ? 32 : 16;
    const u32 col = number > whole ? whole * group_values + longer : number * group_values;
    const u32 sent = number < whole ? group_values : number == whole ? longer : rest - longer;
    return {{p.row, col}, sent, p.row * piece.row_bytes + col / 8 * format.r.bits + number * Rotated::scale_bytes};
  }
};
