package kernel

import (
	"math"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

const (
	signBit = 0x80000000
	infBits = 0x7F800000
)

var nan = math.Float32frombits(format.NaN32)

// magnitude is the bits of |x|. They order as the values do, with NaN on top.
func magnitude(x float32) uint32 { return math.Float32bits(x) &^ signBit }

func canonical(x float32) float32 {
	if magnitude(x) > infBits {
		return nan
	}
	return x
}

// minifloat is a binary floating-point layout narrower than float32.
type minifloat struct{ mantissa, bias uint32 }

var half = minifloat{mantissa: 10, bias: 15}

// round is the code nearest to a magnitude, ties to even, as if the exponent
// field had no upper end.
func (f minifloat) round(m uint32) uint32 {
	minExponent := 128 - f.bias
	shift := 23 - f.mantissa
	if e := m >> 23; e >= minExponent {
		m -= (minExponent - 1) << 23
	} else {
		m = m&(1<<23-1) | 1<<23
		shift = min(shift+minExponent-e, 25)
	}
	return (m + 1<<(shift-1) - 1 + m>>shift&1) >> shift
}

// value is the inverse of round.
func (f minifloat) value(code uint32) float32 {
	if code < 1<<f.mantissa {
		return float32(code) * math.Float32frombits((128-f.bias-f.mantissa)<<23)
	}
	return math.Float32frombits(code<<(23-f.mantissa) + (127-f.bias)<<23)
}

func toBF16(x float32) uint16 {
	if magnitude(x) > infBits {
		return format.NaNBF16
	}
	b := math.Float32bits(x)
	return uint16((b + 0x7FFF + b>>16&1) >> 16)
}

func fromBF16(h uint16) float32 { return math.Float32frombits(uint32(h) << 16) }

const infFP16 = 0x7C00

func toFP16(x float32) uint16 {
	if magnitude(x) > infBits {
		return format.NaNFP16
	}
	return uint16(math.Float32bits(x)>>16&0x8000 | min(half.round(magnitude(x)), infFP16))
}

func fromFP16(h uint16) float32 {
	sign, code := uint32(h&0x8000)<<16, uint32(h&0x7FFF)
	switch {
	case code > infFP16:
		return nan
	case code == infFP16:
		return math.Float32frombits(sign | infBits)
	}
	return math.Float32frombits(sign | math.Float32bits(half.value(code)))
}
