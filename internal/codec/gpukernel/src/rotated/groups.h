// Where a piece's rotated groups lie. What a launch calls slots are groups here,
// and a block's tile has one for each team, or more if they are all short.
#pragma once
#include "format.h"

constexpr u32 tile_groups = block_threads / team_lanes;
constexpr u32 tile_values = tile_groups * group_values, shortest_group = 16;
constexpr u32 most_tile_bytes = tile_values * Rotated::bits / 8 + tile_values / shortest_group * Rotated::scale_bytes;

struct Group {
  Place place;
  u32 sent;    // codes, which is its length with the fill
  u32 offset;  // from the piece's first byte
};

// The column of the lane's slot k among its team's values.
template <u32 V> DEVICE u32 team_column(u32 k) { return (k * team_lanes + team_lane()) * V; }

// A tile of a piece, and the team's group in it. Spare teams take the last one again.
template <u32 V> struct GroupTile {
  const Layout<Rotated, V> &piece;
  const Rotated format;
  const u32 first;
  // Most tiles lie within a long first row, which spares them all checks.
  const bool plain = first + tile_groups <= piece.cols / group_values;
  const bool present = first + thread_index() / team_lanes < piece.slots;
  const Group own = plain ? whole_group(0, first + thread_index() / team_lanes, first + thread_index() / team_lanes)
                          : group(lesser(first + thread_index() / team_lanes, piece.slots - 1));
  const u32 start = plain ? first * format.group_bytes() : offset_of(first);

  DEVICE GroupTile(const Layout<Rotated, V> &piece, Rotated format, u32 number) : piece(piece), format(format), first(number * tile_groups) {}

  // Calls use with the length of the frames.
  template <class Use> DEVICE void in_frames(Use use) const { use.template operator()<group_values>(); }
  static DEVICE float repeats() { return 1; }

  // The bytes from the tile's start to the piece's end, and the most in a tile.
  DEVICE u32 rest() const { return offset_of(piece.slots) - start; }
  DEVICE u32 most() const { return tile_groups * format.group_bytes(); }
  DEVICE u32 size() const { return plain ? most() : offset_of(lesser(first + tile_groups, piece.slots)) - start; }

  // The group of the lane's slot k, and the slot's column in it.
  DEVICE Group group_of(u32) const { return own; }
  static DEVICE u32 within(u32 k) { return team_column<V>(k); }
  DEVICE Place place(u32 k) const { return {own.place.row, own.place.col + within(k)}; }
  DEVICE bool sends(u32 k) const { return present && within(k) < own.sent; }
  // The values from the first of slot k to the end of its row, or 0 for a slot of no use.
  DEVICE int left(u32 k) const { return sends(k) ? int(piece.cols - place(k).col) : 0; }

 private:
  DEVICE bool all_whole() const { return piece.row_bytes == piece.row_slots * format.group_bytes(); }
  DEVICE u32 offset_of(u32 index) const { return all_whole() ? index * format.group_bytes() : group(index).offset; }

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

// The same for a piece whose rows have no whole group. Each of a row's one or
// two groups has a frame as long as the first, and the frames lie back to back.
template <u32 V> struct ShortTile {
  static constexpr bool plain = false;

  const Layout<Rotated, V> &piece;
  const Rotated format;
  const u32 number;
  const u32 frame = piece.tile_slots == 2 * tile_groups ? 64 : piece.tile_slots == 4 * tile_groups ? 32 : 16;
  const u32 row_shift = __builtin_ctz(frame * piece.row_slots), filled = (piece.cols + 15) & ~15u;
  const u32 most_rows = tile_values >> row_shift, first_row = number * most_rows;
  const u32 rows = (piece.slots >> (piece.row_slots - 1)) - first_row;  // to the piece's end
  const u32 start = first_row * piece.row_bytes;

  DEVICE ShortTile(const Layout<Rotated, V> &piece, Rotated format, u32 number) : piece(piece), format(format), number(number) {}

  template <class Use> DEVICE void in_frames(Use use) const {
    if (frame == 64) use.template operator()<64>();
    else if (frame == 32) use.template operator()<32>();
    else use.template operator()<16>();
  }

  DEVICE float repeats() const { return float(piece.tile_slots / tile_groups); }

  DEVICE u32 rest() const { return rows * piece.row_bytes; }
  DEVICE u32 most() const { return most_rows * piece.row_bytes; }
  DEVICE u32 size() const { return lesser(rest(), most()); }

  DEVICE Group group_of(u32 k) const {
    const u32 offset = start + row(k) * piece.row_bytes;
    if (col(k) < frame) return {{place(k).row, 0}, frame, offset};
    return {{place(k).row, frame}, filled - frame, offset + frame / 8 * format.r.bits + Rotated::scale_bytes};
  }

  DEVICE u32 within(u32 k) const { return team_column<V>(k) & (frame - 1); }
  DEVICE Place place(u32 k) const { return {first_row + row(k), col(k)}; }
  DEVICE bool sends(u32 k) const { return row(k) < rows && col(k) < filled; }
  DEVICE int left(u32 k) const { return row(k) < rows ? int(piece.cols - col(k)) : 0; }

 private:
  DEVICE u32 row(u32 k) const { return (thread_index() / team_lanes * group_values + team_column<V>(k)) >> row_shift; }
  DEVICE u32 col(u32 k) const { return team_column<V>(k) & ((1 << row_shift) - 1); }
};
