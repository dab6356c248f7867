// The Walsh-Hadamard transform of a group.
//
// A team of four lanes holds a group, 32 values a lane, in slots of V values
// that go round the team. So all but two stages of the transform stay in a lane.
//
// Where all groups are short, a team holds several in the same way, each in a
// frame of N values. The stages that would only add zeros are then left out.
#pragma once
#include "../base.h"

constexpr u32 team_lanes = 4, lane_values = 32, group_values = team_lanes * lane_values;

// How many lanes share a frame of N values, and how many values each has.
template <u32 V, u32 N> struct Frame {
  static constexpr u32 lanes = N / V < team_lanes ? N / V : team_lanes, values = N / lanes;
};

DEVICE u32 team_lane() { return thread_index() % team_lanes; }

template <u32 Bit, u32 Count = lane_values> DEVICE void stage(float *x) {
  UNROLL for (u32 n = 0; n + Bit < Count; n++) {
    if (n & Bit) continue;
    const float a = x[n], b = x[n + Bit];
    x[n] = a + b, x[n + Bit] = a - b;
  }
}

// With slots of eight values, these two take the stages in the reference's order.
template <u32 Count> DEVICE void first_stages(float *x) { stage<8, Count>(x), stage<16, Count>(x), stage<1, Count>(x), stage<2, Count>(x); }

template <u32 Lanes, u32 Count> DEVICE void last_stages(float *x) {
  stage<4, Count>(x);
  UNROLL for (u32 mask = 1; mask < Lanes; mask *= 2) {
    const float sign = team_lane() & mask ? -1.0f : 1.0f;
    UNROLL for (u32 n = 0; n < Count; n++) x[n] = __builtin_fmaf(x[n], sign, float_of(exchange(bits_of(x[n]), mask)));
  }
}

// A butterfly whose first result is the one that the lane keeps: the sum if sign
// is 1, and else the negated difference. The next one undoes that negation.
DEVICE void butterfly(float &kept, float &other, float sign) {
  const float first = __builtin_fmaf(kept, sign, other);
  other = __builtin_fmaf(other, -sign, kept), kept = first;
}

DEVICE void hand_over(float &x, u32 mask) { x = float_of(exchange(bits_of(x), mask)); }

// The stages of a bit within the lane and of a bit of the lane's number, which
// trade places. That way only half the values are exchanged.
template <u32 Bit> DEVICE void trade(float *x, u32 mask) {
  const float sign = team_lane() & mask ? -1.0f : 1.0f;
  UNROLL for (u32 n = 0; n < lane_values; n++) {
    if (n & Bit) continue;
    butterfly(x[n], x[n + Bit], sign), hand_over(x[n + Bit], mask), butterfly(x[n], x[n + Bit], sign);
  }
}

// last_stages of four lanes, by two trades in a row. A lane ends with the quad of
// its own number from each 16 values, and an odd lane has each two of those reversed.
template <u32 Count> DEVICE void trade_last_stages(float *x) {
  const float odd = team_lane() & 1 ? -1.0f : 1.0f, upper = team_lane() & 2 ? -1.0f : 1.0f;
  UNROLL for (u32 n = 0; n < Count; n++) {
    if (n & 4) continue;
    butterfly(x[n], x[n + 4], odd), hand_over(x[n + 4], 1);
    butterfly(x[n], x[n + 4], odd * upper), hand_over(x[n + 4], 2);
    butterfly(x[n], x[n + 4], upper);
  }
}

// Brings a word for each of those quads back to the lane whose slot it is in.
template <u32 Count> DEVICE void trade_back(u32 *quads) {
  const u32 mask = team_lane() == 1 || team_lane() == 2 ? 3 : 0;
  UNROLL for (u32 i = 0; i < Count / 4; i += 2) {
    const u32 a = exchange(quads[i], mask), b = exchange(quads[i + 1], mask ^ 1);
    quads[i] = team_lane() & 2 ? b : a, quads[i + 1] = team_lane() & 2 ? a : b;
  }
}
