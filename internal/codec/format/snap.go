package format

import "math"

// Snap gives the magnitude To to each value whose magnitude lies from Low to
// High, and keeps its sign. All three are float32 bits. The zero Snap changes nothing.
type Snap struct{ Low, High, To uint32 }

const infinity = 0x7F800000

// Apply returns x as the Snap leaves it.
func (s Snap) Apply(x float32) float32 {
	bits := math.Float32bits(x)
	if m := bits &^ (1 << 31); s.Low <= m && m <= s.High {
		return math.Float32frombits(bits ^ m | s.To)
	}
	return x
}

// Saturation clamps finite values to the largest that the type holds.
func (t DType) Saturation() Snap {
	largest := [...]uint32{Float32: infinity - 1, BFloat16: 0x7F7F0000, Float16: 0x477FE000}[t]
	return Snap{largest, infinity - 1, largest}
}

// Overflow makes the sums infinite that reach the Limit.
func (s Sum) Overflow() Snap {
	// The bits tell, because under flush-to-zero a subnormal equals 0.
	if limit := math.Float32bits(s.Limit); 0 < limit && limit < infinity {
		return Snap{limit, infinity, infinity}
	}
	return Snap{}
}
