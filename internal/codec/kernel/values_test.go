//go:build unix

package kernel

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// floatsNear is x and the two values whose bits are next to its own.
func floatsNear(x float32) []float32 {
	bits := math.Float32bits(x)
	return []float32{math.Float32frombits(bits - 1), x, math.Float32frombits(bits + 1)}
}

func finite(x float32) bool { return magnitude(x) < infBits }

func TestNaNAndInfinityNeverBecomeFinite(t *testing.T) {
	eachKernel(t, func(t *testing.T, k kernel) {
		eachCodec(t, func(t *testing.T, s format.Spec, r *rand.Rand) {
			const n = 288 // Which ends in one short rotated group.
			for _, bits := range []uint32{infBits, signBit | infBits, infBits + 1, format.NaN32, 0xFFFFFFFF} {
				values, at := slices.Repeat([]float32{1}, n), r.IntN(n)
				values[at] = math.Float32frombits(bits)
				for i, x := range k.decodeRow(s, k.encodeRow(s, values, 0), n) {
					if spoilt := s.Group() == 0 || i/s.Group() == at/s.Group(); finite(x) == spoilt {
						t.Fatalf("%#x at %d made value %d %g", bits, at, i, x)
					}
				}
			}
		})
	})
}

func TestExtremeGroupsStayFinite(t *testing.T) {
	eachKernel(t, func(t *testing.T, k kernel) {
		eachCodec(t, func(t *testing.T, s format.Spec, _ *rand.Rand) {
			if s.Kind() < format.MX4 || s.Kind().Rotated() {
				return // The casts overflow, as IEEE 754 has it, and rotation keeps no single value.
			}
			for _, peak := range []float32{0, 0x1p-149, 0x1p-127, 0x1p-126, 0x1p-118, 1, 0x1.8p127, 0x1.fffffcp127, math.MaxFloat32} {
				// With negative zero, and negative values that round to it.
				values := slices.Repeat([]float32{peak, -peak, math.Float32frombits(signBit), -peak * 0x1p-60}, 64)
				for i, x := range k.decodeRow(s, k.encodeRow(s, values, 0), len(values)) {
					if !finite(x) || i%4 >= 2 && x != 0 {
						t.Fatalf("%g in a group with peak %g became %g", values[i], peak, x)
					}
					if want := float64(values[i]); peak >= 1 && i%4 < 2 && math.Abs(float64(x)/want-1) > 0.34 {
						t.Fatalf("the peak %g became %g", want, x)
					}
				}
			}
		})
	})
}

// Every key, and every low half that can decide a scale, in a group of its own.
func TestMX4ScaleRoundings(t *testing.T) {
	for name, limit := range map[string]uint32{"floor": 0x7FFFFF, "ceil": 0, "even": 0x600000, "nearest": 0x3504F3, "stochastic": 0x400000} {
		var values []float32
		var want []byte
		for exponent := range uint32(255) {
			for _, mantissa := range []uint32{0, 1, limit - 1, limit, limit + 1, limit | 0xFFFF, limit &^ 0xFFFF, limit + 0x10000, 0x7FFFFF} {
				mantissa &= 0x7FFFFF
				group, scale := make([]float32, 8), int(exponent)-2
				group[len(want)%8] = -math.Float32frombits(exponent<<23 | mantissa)
				if mantissa > limit {
					scale++
				}
				values, want = append(values, group...), append(want, byte(min(max(scale, 0), 252)))
			}
		}
		eachKernel(t, func(t *testing.T, k kernel) {
			data := k.encodeRow(mustParse("mx4:8:"+name), values, 0)
			for i, scale := range want {
				if data[5*i+4] != scale {
					t.Fatalf("%s: %v has scale %d, want %d", name, values[8*i:][:8], data[5*i+4], scale)
				}
			}
		})
	}
}

func TestStochasticRoundingIsUnbiased(t *testing.T) {
	// One value in each gap between codes. The peaks are just past and just
	// short of 6 times a scale, where nearest rounding would saturate or not.
	row := []float32{
		5.9, 0.001, -0.3, 0.7, 1.1, -1.9, 2.5, 3.99, -4.4, 0, 6, -0.01, 0.25, 1, 2.01, 5,
		7.9, 6.1, -7, 0.05, 1.3, -2.2, 3.3, 4.7, 0.5, -0.9, 5.5, 6.5, 7.5, 0, 2, -3,
	}
	const steps, copies = 100, 200
	values, s := slices.Repeat(row, copies), mustParse("mx4:16:stochastic=5")
	eachKernel(t, func(t *testing.T, k kernel) {
		sums := make([]float64, len(row))
		for step := range uint64(steps) {
			for i, x := range k.decodeRow(s, k.encodeRow(s, values, s.Key(step)), len(values)) {
				sums[i%len(row)] += float64(x)
			}
		}
		for i, x := range row {
			// A draw's variance is at most |x| times the gap, and the gap at most max(1, |x|/2).
			size := math.Abs(float64(x))
			limit := 4 * math.Sqrt(min(size*max(1, size/2), 1)/(steps*copies))
			if mean := sums[i] / (steps * copies); math.Abs(mean-float64(x)) > limit {
				t.Errorf("the mean of %g is %g, more than %g off", x, mean, limit)
			}
		}
	})
}
