// The arithmetic of the rotated formats, which follows the CPU's reference step by step.
//
// A team of four lanes holds a group, 32 values a lane, in slots of V values
// that go round the team. So all but two stages of the transform stay in a lane.
#pragma once
#include "../arguments.h"

constexpr u32 team_lanes = 4, lane_values = 32, group_values = team_lanes * lane_values;

// A lane's codes, four to a word, the first at the bottom.
typedef u32 Quads[lane_values / 4];

struct Rotated {
  // The most that a value takes, and what the skeletons' loads and stores ask of a format.
  static constexpr u32 bits = 8, scale_bytes = 2;
  static constexpr bool long_groups = true;

  const Rotation &r;

  DEVICE explicit Rotated(const Arguments &a) : r(a.rotation()) {}

  static DEVICE u32 lane() { return thread_index() % team_lanes; }
  DEVICE u32 group_bytes() const { return group_values / 8 * r.bits + scale_bytes; }

  // The block calls this, and passes a barrier, before it encodes or decodes.
  DEVICE void list_levels() const {
    const u32 magnitudes = 1 << (r.bits - 1), code = thread_index();
    const float level = cubic(r.level, float_of(bits_of(2.0f) | code << (24 - r.bits))) - 1024.0f;
    if (code < magnitudes) levels()[code] = level, levels()[magnitudes + code] = -level;
  }

  // Takes slots of eight values, and returns the scale.
  DEVICE u32 encode(const float *x, Quads &quads) const {
    u32 peak = 0;
    UNROLL for (u32 n = 0; n < lane_values; n++) peak = max_magnitude(peak, x[n]);
    UNROLL for (u32 mask = 1; mask < team_lanes; mask *= 2) peak = greater(peak, exchange(peak, mask));
    const u32 binade = lesser(greater(peak & infinity_bits, 1u << 23), 253u << 23);

    float y[lane_values];
    const Flips<8> inverse(float_of((254u << 23) - binade));
    UNROLL for (u32 n = 0; n < lane_values; n++) y[n] = x[n] * inverse.at(n);
    const float energy = dot(64.0f, [&](u32 n, float sum) { return __builtin_fmaf(y[n], y[n], sum); });
    transform(y);

    const float guess = float_of(0x5F375A86 - (bits_of(energy) >> 1));
    const float gain = guess * r.gain * (3.0f - energy * guess * guess);
    // A code keeps its position's exponent, which is always the same, until its quad is whole.
    const u32 magnitudes = narrow(1 << (r.bits - 1)), exponent = bits_of(2.0f) >> (24 - r.bits), table = narrow(-4 * exponent);
    const u32 exponents = exponent * (1 + 2 * magnitudes) * (1 + 4 * magnitudes * magnitudes);
    UNROLL for (u32 &quad : quads) quad = 0;
    const float match = dot(4096.0f, [&](u32 n, float sum) {
      const u32 code = bits_of(cubic(r.position, clamped_product(y[n], gain))) >> (24 - r.bits);
      quads[n / 4] = funnel(bits_of(y[n]), quads[n / 4], 31) * magnitudes + code;
      return __builtin_fmaf(__builtin_fabsf(y[n]), *(const float *)((const u8 *)levels() + (4 * code + table)), sum);
    });
    UNROLL for (u32 &quad : quads) quad -= exponents;

    u32 scale = to_bfloat16(energy / greater(match, 1.0f) * 0x1p-6f * float_of(binade), 0);
    if (peak > bits_of(largest_float16)) scale |= wide_scale;
    if (peak >= infinity_bits) scale = nan_scale;
    if (scale == 0 || scale == nan_scale) {
      keep_branch();
      UNROLL for (u32 &quad : quads) quad = 0;
    }
    return scale;
  }

  // Takes a group of so many codes from a bit of shared memory on, to slots of V values.
  template <u32 V> DEVICE void decode(const u8 *memory, u32 group, u32 sent, float *x) const {
    // The lane starts with a quarter of the codes. Those of a short group repeat.
    const u32 first = group + (lane() * lane_values & (sent - 1)) * r.bits, halves[2] = {first, first + (16 & (sent - 1)) * r.bits};
    float y[lane_values];
    UNROLL for (u32 n = 0; n < lane_values; n += 4) {
      const u32 quad = bits_at(memory, halves[n / 16] + n % 16 * r.bits);
      UNROLL for (u32 i = 0; i < 4; i++) {
        // Four times the code is its level's place in bytes.
        const u32 shifted = i ? quad >> (i * r.bits - 2) : quad << 2;
        y[n + i] = *(const float *)((const u8 *)levels() + (shifted & ((4 << r.bits) - 4)));
      }
    }
    stage<1>(y), stage<2>(y), stage<V == 8 ? 4 : 16>(y), trade<V>(y, 1), trade<2 * V>(y, 2);
    UNROLL for (u32 n = 0; n < lane_values; n++) x[n] = y[V == 8 ? n : n % 4 + n / 8 * 4 + (n & 4) * 4];

    const u32 scale = bits_at(memory, group + sent * r.bits);
    const u32 size = (scale & (wide_scale - 1)) << 16;
    const Flips<V> factor(float_of(size));
    UNROLL for (u32 n = 0; n < lane_values; n++) x[n] = __builtin_fmaf(x[n], factor.at(n), 0.0f);
    // No sum of levels is much over 512, so smaller scales reach no limit.
    if (__builtin_expect(size > bits_of(64.0f), 0)) {
      keep_branch();
      const float limit = scale & wide_scale ? float_of(0x7F7F0000) : largest_float16;
      UNROLL for (u32 n = 0; n < lane_values; n++) x[n] = size >= infinity_bits ? float_of(nan_bits) : __builtin_fmaxf(__builtin_fminf(x[n], limit), -limit);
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

    DEVICE explicit Flips(float factor) : plain(factor), own(lane() == (V == 8 ? 1 : 3) ? -factor : factor) {}

    DEVICE float at(u32 n) const {
      const float factor = (n & 4) == (V & 8) / 2 ? own : plain;
      return (n % 4 == 3) != (n / 8 == 3) ? -factor : factor;
    }
  };

  static DEVICE float cubic(const float *c, float x) { return __builtin_fmaf(__builtin_fmaf(__builtin_fmaf(c[3], x, c[2]), x, c[1]), x, c[0]); }

  // The team's sum, in units of the origin's last place. It visits each quad's values from the last to the first.
  template <class Add> static DEVICE float dot(float origin, Add add) {
    u32 units = -8 * bits_of(origin);
    UNROLL for (int first = 7; first >= 0; first--) {
      float sum = origin;
      UNROLL for (u32 n = first; n < lane_values; n += 8) sum = add(n, sum);
      units += bits_of(sum);
    }
    UNROLL for (u32 mask = 1; mask < team_lanes; mask *= 2) units += exchange(units, mask);
    return float(units);
  }

  template <u32 Bit> static DEVICE void stage(float *x) {
    UNROLL for (u32 n = 0; n < lane_values; n++) {
      if (n & Bit) continue;
      const float a = x[n], b = x[n + Bit];
      x[n] = a + b, x[n + Bit] = a - b;
    }
  }

  // The stages in the reference's order, on slots of eight values.
  static DEVICE void transform(float *x) {
    stage<8>(x), stage<16>(x), stage<1>(x), stage<2>(x), stage<4>(x);
    UNROLL for (u32 mask = 1; mask < team_lanes; mask *= 2) {
      const float sign = lane() & mask ? -1.0f : 1.0f;
      UNROLL for (u32 n = 0; n < lane_values; n++) x[n] = __builtin_fmaf(x[n], sign, float_of(exchange(bits_of(x[n]), mask)));
    }
  }

  // The stages of a bit within the lane and of a bit of the lane's number, which
  // trade places. That way only half the values are exchanged.
  template <u32 Bit> static DEVICE void trade(float *x, u32 mask) {
    const float sign = lane() & mask ? -1.0f : 1.0f;
    UNROLL for (u32 n = 0; n < lane_values; n++) {
      if (n & Bit) continue;
      const float kept = __builtin_fmaf(x[n], sign, x[n + Bit]);
      const float other = float_of(exchange(bits_of(__builtin_fmaf(x[n + Bit], -sign, x[n])), mask));
      x[n] = __builtin_fmaf(kept, sign, other), x[n + Bit] = __builtin_fmaf(other, -sign, kept);
    }
  }

  // The 32 bits of shared memory from any bit on.
  static DEVICE u32 bits_at(const u8 *memory, u32 bit) {
    typedef u32 Word __attribute__((may_alias));
    const Word *words = (const Word *)(memory + (bit / 8 & ~3u));
    return funnel(words[0], words[1], bit);
  }
};
