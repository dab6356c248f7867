package kernel

import (
	"encoding/binary"
	"math"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// element is what tells one scaled format from another: how a byte stands for
// a value. The scale has brought every value within the format's range, give
// or take a rounding error that is too small to reach the next code.
type element struct {
	encode func(y float32) byte
	values [256]float32
}

var elements = [...]*element{
	format.E4M3FN:   fp8(minifloat{3, 7}, 0x7E, 0),
	format.E5M2:     fp8(minifloat{2, 15}, 0x7B, 0x7C),
	format.E4M3FNUZ: fp8NoNegativeZero(minifloat{3, 8}),
	format.E5M2FNUZ: fp8NoNegativeZero(minifloat{2, 16}),
	format.Int8:     signedByte(),
}

// fp8 is a format whose codes above the largest are NaN, but for infinity's, if it has one.
func fp8(f minifloat, largest, infinity uint32) *element {
	e := &element{encode: func(y float32) byte {
		return byte(math.Float32bits(y)>>31<<7 | f.round(magnitude(y)))
	}}
	for code := range uint32(128) {
		v := nan
		if code <= largest {
			v = f.value(code)
		} else if code == infinity {
			v = math.Float32frombits(infBits)
		}
		e.values[code], e.values[code|0x80] = v, -v
	}
	return e
}

// fp8NoNegativeZero is a format whose only NaN takes the place of -0.
func fp8NoNegativeZero(f minifloat) *element {
	e := fp8(f, 0x7F, 0)
	signed := e.encode
	e.values[0x80] = nan
	e.encode = func(y float32) byte {
		if code := signed(y); code != 0x80 {
			return code
		}
		return 0
	}
	return e
}

func signedByte() *element {
	e := &element{encode: func(y float32) byte { return byte(int8(math.RoundToEven(float64(y)))) }}
	for code := range e.values {
		e.values[code] = float32(int8(code))
	}
	return e
}

// scaleOf is the scale of a group whose largest magnitude has these bits.
func scaleOf(kind format.Kind, peak uint32) float32 {
	if peak >= infBits {
		return nan
	}
	return min(max(math.Float32frombits(peak)/kind.Largest(), format.MinScale), kind.MaxScale())
}

// encodeScaledGroup encodes the n values from an index on into a zeroed group.
func (c *Job) encodeScaledGroup(group []byte, index, n int) {
	peak := c.peak(index, n)
	scale := scaleOf(c.Spec.Kind(), peak)
	binary.LittleEndian.PutUint32(group[len(group)-4:], math.Float32bits(scale))
	if peak >= infBits {
		return
	}
	encode, inverse := elements[c.Spec.Kind()].encode, 1/scale
	for i := range n {
		group[i] = encode(c.input(index+i) * inverse)
	}
}

func decodeScaledValue(kind format.Kind, group []byte, i int) float32 {
	return elements[kind].values[group[i]] * load(group[len(group)-4:], format.Float32, 0)
}
