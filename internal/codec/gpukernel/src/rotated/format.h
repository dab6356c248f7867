// The arithmetic of the rotated formats, which follows the CPU's reference step by step.
#pragma once
#include "../arguments.h"
#include "transform.h"

// A lane's codes, four to a word, the first at the bottom.
typedef u32 Quads[lane_values / 4];

struct Rotated {
  // The most that a value takes, and what the skeletons' loads and stores ask of a format.
  static constexpr u32 bits = 8, scale_bytes = 2;
  static constexpr bool long_groups = true;

  const Rotation &r;

  DEVICE explicit Rotated(const Arguments &a) : r(a.rotation()) {}

  DEVICE u32 group_bytes() const { return group_values / 8 * r.bits + scale_bytes; }

  // The block calls this, and passes a barrier, before it encodes or decodes.
  // A decoder's levels count as often as its frame's codes repeat.
  DEVICE void list_levels(float repeats = 1) const {
    const u32 magnitudes = 1 << (r.bits - 1), code = thread_index();
    const float level = (cubic(r.level, float_of(bits_of(2.0f) | code << (24 - r.bits))) - 1024.0f) * repeats;
    if (code < magnitudes) levels()[code] = level, levels()[magnitudes + code] = -level;
  }

  // Takes a frame's slots of eight values, and returns the scale.
  template <u32 N> DEVICE u32 encode(const float *x, u32 *quads) const {
    constexpr u32 count = Frame<8, N>::values;
    u32 peak = 0;
    UNROLL for (u32 n = 0; n < count; n++) peak = max_magnitude(peak, x[n]);
    peak = share_peak<N>(peak);
    float y[count];
    const Flips<8> inverse(inverse_of(binade_of(peak)), Frame<8, N>::lanes);
    UNROLL for (u32 n = 0; n < count; n++) y[n] = x[n] * inverse.at(n);
    // The stages left out would have added +0 to it. See quantize.
    if (N < group_values) y[0] += 0.0f;
    return quantize<N>(y, peak, 1, quads);
  }

  // A whole group on its way from packed bfloat16 values. These have so few bits that dividing
  // by any usual binade is exact, and changes no later rounding. So it is left out.
  struct Unpacked {
    u32 peak;
    float unit, y[lane_values];

    DEVICE explicit Unpacked(const u32 *words) : peak(share_peak<group_values>(max_of_halves<lane_values / 2>(words))), unit(float_of(binade_of(peak))) {
      // The flips that depend on the lane are free here, and the others in the next addition.
      const u32 own = narrow(bits_of(Flips<8>(0.0f, team_lanes).own));
      UNROLL for (u32 n = 0; n < lane_values; n++) {
        const u32 flip = Flips<8>::is_own(n) ? own : 0;
        y[n] = float_of(n % 2 ? (words[n / 2] & 0xFFFF0000) ^ flip : words[n / 2] * 0x10000 + flip);
      }
      if (__builtin_expect(unit < 0x1p-60f || unit > 0x1p16f, 0)) {
        keep_branch();
        UNROLL for (float &value : y) value *= inverse_of(bits_of(unit));
        unit = 1;
      }
    }
  };

  DEVICE u32 encode(Unpacked &group, u32 *quads) const {
    UNROLL for (u32 n = 0; n < lane_values; n++) group.y[n] = Flips<8>::in_all_lanes(n) ? -group.y[n] : group.y[n];
    return quantize<group_values>(group.y, group.peak, group.unit, quads);
  }

  // Takes a group of so many codes from a bit of shared memory on, to a frame's slots of V values.
  template <u32 V, u32 N> DEVICE void decode(const u8 *memory, u32 group, u32 sent, float *x) const {
    constexpr u32 lanes = Frame<V, N>::lanes, count = Frame<V, N>::values;
    // The codes of a group that is shorter than its frame repeat.
    if constexpr (N == group_values) {
      // The lane starts with a quarter of the codes.
      const u32 first = group + (team_lane() * lane_values & (sent - 1)) * r.bits, halves[2] = {first, first + (16 & (sent - 1)) * r.bits};
      float y[lane_values];
      UNROLL for (u32 n = 0; n < lane_values; n += 4) look_up_quad(memory, halves[n / 16] + n % 16 * r.bits, y + n);
      stage<1>(y), stage<2>(y), stage<V == 8 ? 4 : 16>(y), trade<V>(y, 1), trade<2 * V>(y, 2);
      UNROLL for (u32 n = 0; n < lane_values; n++) x[n] = y[V == 8 ? n : n % 4 + n / 8 * 4 + (n & 4) * 4];
    } else {
      UNROLL for (u32 n = 0; n < count; n += 4) look_up_quad(memory, group + (((n / V * lanes + team_lane() % lanes) * V + n % V) & (sent - 1)) * r.bits, x + n);
      first_stages<count>(x), last_stages<lanes, count>(x);
    }

    const u32 scale = bits_at(memory, group + sent * r.bits);
    const u32 size = (scale & (wide_scale - 1)) << 16;
    const Flips<V> factor(float_of(size), lanes);
    UNROLL for (u32 n = 0; n < count; n++) x[n] = __builtin_fmaf(x[n], factor.at(n), 0.0f);
    // No sum of levels is much over 512, so smaller scales reach no limit.
    if (__builtin_expect(size > bits_of(64.0f), 0)) {
      keep_branch();
      const float limit = scale & wide_scale ? float_of(0x7F7F0000) : largest_float16;
      UNROLL for (u32 n = 0; n < count; n++) x[n] = size >= infinity_bits ? float_of(nan_bits) : __builtin_fmaxf(__builtin_fminf(x[n], limit), -limit);
    }
  }

 private:
  static constexpr u32 wide_scale = 0x8000, nan_scale = 0x7FC0;
  static constexpr float largest_float16 = 65504;

  static DEVICE float *levels() {
    SHARED float by_code[1 << bits];
    return by_code;
  }

  // A factor, with the sign that each of the lane's values takes.
  template <u32 V> struct Flips {
    float plain, own;

    DEVICE Flips(float factor, u32 lanes) : plain(factor), own(team_lane() % lanes == (V == 8 ? 1 : 3) ? -factor : factor) {}

    static DEVICE bool is_own(u32 n) { return (n & 4) == (V & 8) / 2; }
    static DEVICE bool in_all_lanes(u32 n) { return (n % 4 == 3) != (n / 8 == 3); }

    DEVICE float at(u32 n) const {
      const float factor = is_own(n) ? own : plain;
      return in_all_lanes(n) ? -factor : factor;
    }
  };

  static DEVICE float cubic(const float *c, float x) { return __builtin_fmaf(__builtin_fmaf(__builtin_fmaf(c[3], x, c[2]), x, c[1]), x, c[0]); }

  static DEVICE u32 binade_of(u32 peak) { return lesser(greater(peak & infinity_bits, 1u << 23), 253u << 23); }
  static DEVICE float inverse_of(u32 power_of_two) { return float_of((254u << 23) - power_of_two); }

  template <u32 N> static DEVICE u32 share_peak(u32 peak) {
    UNROLL for (u32 mask = 1; mask < Frame<8, N>::lanes; mask *= 2) peak = greater(peak, exchange(peak, mask));
    return peak;
  }

  // Takes the reference's flipped values times a power of two, and returns the scale.
  template <u32 N> DEVICE u32 quantize(float *y, u32 peak, float unit, u32 *quads) const {
    constexpr u32 lanes = Frame<8, N>::lanes, count = Frame<8, N>::values;
    const float energy = dot<lanes>(64 * unit * unit, [&](u32 n, float sum) { return n < count ? __builtin_fmaf(y[n], y[n], sum) : sum; });
    // No result is -0 unless the group's first value is. Only then could trading give a zero the other sign.
    const bool trades = lanes == team_lanes && (N < group_values || __builtin_expect(!any_in_wave(bits_of(y[0]) == sign_bit), 1));
    first_stages<count>(y);
    if (trades) trade_last_stages<count>(y);
    else last_stages<lanes, count>(y);

    const float guess = float_of(0x5F375A86 - (bits_of(energy) >> 1));
    const float gain = guess * r.gain * (3.0f - energy * guess * guess) * inverse_of(bits_of(unit));
    // A code keeps its position's exponent, which is always the same, until its quad is whole.
    const u32 magnitudes = narrow(1 << (r.bits - 1)), exponent = bits_of(2.0f) >> (24 - r.bits), table = narrow(-4 * exponent);
    const u32 exponents = exponent * (1 + 2 * magnitudes) * (1 + 4 * magnitudes * magnitudes);
    UNROLL for (u32 i = 0; i < count / 4; i++) quads[i] = 0;
    // A whole group would repeat the frame's values, in further slots and lanes.
    float level[count];
    const float match = team_lanes / lanes * dot<lanes>(4096 * unit, [&](u32 n, float sum) {
      if (n < count) {
        const u32 code = bits_of(cubic(r.position, clamped_product(y[n], gain))) >> (24 - r.bits);
        quads[n / 4] = funnel(bits_of(y[n]), quads[n / 4], 31) * magnitudes + code;
        level[n] = *(const float *)((const u8 *)levels() + (4 * code + table));
      }
      return __builtin_fmaf(__builtin_fabsf(y[n % count]), level[n % count], sum);
    });
    UNROLL for (u32 i = 0; i < count / 4; i++) quads[i] -= exponents;
    if (trades) trade_back<count>(quads);

    u32 scale = to_bfloat16(energy / greater(match, 1.0f) * 0x1p-6f * float_of(binade_of(peak)), 0);
    // No larger peak has a scale of 0.
    if (__builtin_expect(peak < bits_of(0x1p-60f) || peak > bits_of(largest_float16), 0)) {
      keep_branch();
      if (peak > bits_of(largest_float16)) scale |= wide_scale;
      if (peak >= infinity_bits) scale = nan_scale;
      UNROLL for (u32 i = 0; i < count / 4; i++) quads[i] = scale == 0 || scale == nan_scale ? 0 : quads[i];
    }
    return scale;
  }

  DEVICE void look_up_quad(const u8 *memory, u32 bit, float *x) const {
    const u32 quad = bits_at(memory, bit);
    UNROLL for (u32 i = 0; i < 4; i++) {
      // Four times the code is its level's place in bytes.
      const u32 shifted = i ? quad >> (i * r.bits - 2) : quad << 2;
      x[i] = *(const float *)((const u8 *)levels() + (shifted & ((4 << r.bits) - 4)));
    }
  }

  // The lanes' sum, in units of the origin's last place. It visits each quad's values from the last to the first.
  template <u32 Lanes, class Add> static DEVICE float dot(float origin, Add add) {
    u32 units = -8 * bits_of(origin);
    UNROLL for (int first = 7; first >= 0; first--) {
      float sum = origin;
      UNROLL for (u32 n = first; n < lane_values; n += 8) sum = add(n, sum);
      units += bits_of(sum);
    }
    UNROLL for (u32 mask = 1; mask < Lanes; mask *= 2) units += exchange(units, mask);
    return float(units);
  }

  // The 32 bits of shared memory from any bit on.
  static DEVICE u32 bits_at(const u8 *memory, u32 bit) {
    typedef u32 Word __attribute__((may_alias));
    const Word *words = (const Word *)(memory + (bit / 8 & ~3u));
    return funnel(words[0], words[1], bit);
  }
};
