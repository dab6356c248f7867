package kernel

import (
	"math"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

const mx4NaN = 0xFF // The scale byte of a group that holds NaN or infinity.

var (
	mx4Values = [16]float32{0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6}

	// mx4Nearest is the code of a scaled magnitude, by its whole quarters.
	// Every midpoint between codes is a multiple of 1/4, and ties go up.
	mx4Nearest = [32]byte{0, 1, 1, 2, 2, 3, 3, 4, 4, 4, 5, 5, 5, 5, 6, 6, 6, 6, 6, 6, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7}

	// mx4Scales is the value of each scale byte.
	mx4Scales = func() (t [256]float32) {
		for s := range t {
			t[s] = math.Float32frombits(uint32(s) << 23)
		}
		t[0], t[mx4NaN] = 0x1p-127, nan
		return t
	}()
)

// encodeMX4Group encodes the n values from an index on into a zeroed group.
func (c *Job) encodeMX4Group(group []byte, index, n int) {
	peak := c.peak(index, n)
	if peak >= infBits {
		group[len(group)-1] = mx4NaN
		return
	}
	s := min(max((peak+c.Spec.ScaleAdd())>>23, 2)-2, 252)
	group[len(group)-1] = byte(s)
	for i := range n {
		x := c.input(index + i)
		y := math.Float32frombits(magnitude(x)) * mx4Scales[254-s]
		code := mx4Nearest[int(y*4)]
		if c.Spec.Stochastic() {
			code = mx4Stochastic(y, format.Draw(c.Key, uint32(index+i)))
		}
		group[i/2] |= (code | byte(math.Float32bits(x)>>31<<3)) << (i % 2 * 4)
	}
}

// mx4Stochastic rounds a scaled magnitude up with the probability that keeps
// its mean. From 1 on, the bits of max(y+1, 2y) count codes in fixed point,
// with DrawBits bits of fraction.
func mx4Stochastic(y float32, draw uint32) byte {
	position := max(math.Float32bits(y+1), math.Float32bits(y+y)) - math.Float32bits(1)
	return byte(min((position+draw)>>format.DrawBits, 7))
}

// amendment makes a term's decoded values what they count as in a tensor's
// type. MX4 rounds the largest float16 values to 65536, which must not overflow.
func amendment(kind format.Kind, dtype format.DType) format.Snap {
	if kind != format.MX4 || dtype != format.Float16 {
		return format.Snap{}
	}
	return format.Snap{Low: math.Float32bits(65536), High: math.Float32bits(65536), To: math.Float32bits(65504)}
}

// mayNeedAmendment reports whether any of these groups has a scale that reaches 65536.
func mayNeedAmendment(groups []byte, groupBytes int) bool {
	for i := groupBytes - 1; i < len(groups); i += groupBytes {
		if groups[i] >= format.MX4Scale65536 {
			return true
		}
	}
	return false
}

func decodeMX4Value(group []byte, i int) float32 {
	return mx4Values[group[i/2]>>(i%2*4)&15] * mx4Scales[group[len(group)-1]]
}
