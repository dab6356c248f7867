// Package format describes the codecs: their names, sizes and constants, and
// the pieces they work on. The CPU and GPU kernels share it.
package format

import "math"

// Kind is a number format.
type Kind uint8

// The number formats.
const (
	None Kind = iota
	BF16
	FP16
	MX4
	E4M3FN
	E5M2
	E4M3FNUZ
	E5M2FNUZ
	Int8
	Rot2
	Rot3
	Rot4
	Rot5
	Rot6
	Rot8
	Kinds // How many there are.
)

var kindNames = [Kinds]string{
	"none", "bf16", "fp16", "mx4", "e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "int8", "rot2", "rot3", "rot4", "rot5", "rot6", "rot8",
}

func (k Kind) String() string { return kindNames[k] }

// Scaled reports whether a group is one byte a value, then a float32 scale.
func (k Kind) Scaled() bool { return E4M3FN <= k && k <= Int8 }

// Largest is the greatest magnitude that an encoder of a scaled format writes.
func (k Kind) Largest() float32 {
	return [...]float32{E4M3FN: 448, E5M2: 57344, E4M3FNUZ: 240, E5M2FNUZ: 57344, Int8: 127}[k]
}

// MaxScale is the greatest scale of a scaled format: one more step, and
// Largest times the scale would be infinite.
func (k Kind) MaxScale() float32 {
	if k == Int8 {
		return math.Float32frombits(0x7C010203) // The quotient below would round up.
	}
	return math.MaxFloat32 / k.Largest()
}

// MinScale is the least scale of a scaled format, so that its inverse is finite.
const MinScale = 0x1p-126

// MX4Scale65536 is the least scale byte under which an MX4 code is 65536.
const MX4Scale65536 = 141

// The only NaNs that a decoder or a cast writes.
const (
	NaN32   = 0x7FC00000
	NaNBF16 = 0x7FC0
	NaNFP16 = 0x7E00
)

// rounding is how MX4 chooses a group's scale.
type rounding uint8

const (
	even rounding = iota
	floor
	ceil
	nearest
	stochastic
)

var roundingNames = [...]string{"even", "floor", "ceil", "nearest", "stochastic"}

// Spec is a parsed codec name. It is comparable, and its zero value is "none".
type Spec struct {
	kind     Kind
	rounding rounding
	seeded   bool
	group    uint16
	seed     uint64
}

// Exact is the codec that keeps values of a type as they are.
func Exact(t DType) Spec {
	return Spec{kind: [...]Kind{Float32: None, BFloat16: BF16, Float16: FP16}[t]}
}

// Kind is the number format.
func (s Spec) Kind() Kind { return s.kind }

// Group is how many values share a scale: 0 for whole rows, and 1 for the
// formats that have no scale. A rotated row may end in shorter groups.
func (s Spec) Group() int {
	if s.kind < MX4 {
		return 1
	}
	return int(s.group)
}

// ForRows is, for a codec with one scale a row, the one with a group size that
// gives rows of that width the same bytes. Where there is none, it is s.
func (s Spec) ForRows(cols int) Spec {
	if s.Group() == 0 && minGroup <= cols && cols <= maxGroup && cols&(cols-1) == 0 {
		s.group = uint16(cols)
	}
	return s
}

// ScaleAdd is what MX4 adds to the bits of a group's largest magnitude before
// it takes the exponent.
func (s Spec) ScaleAdd() uint32 {
	return [...]uint32{
		even: 1<<21 - 1, floor: 0, ceil: 1<<23 - 1, nearest: 0x800000 - 0x3504F4, stochastic: 1<<22 - 1,
	}[s.rounding]
}

// Stochastic reports whether MX4 rounds each value by a Draw.
func (s Spec) Stochastic() bool { return s.rounding == stochastic }

// MayExceedFloat16 reports whether a group whose values are beyond float16's
// range can decode within it, or the other way round, once a factor is applied.
// A float16 reduction then needs Sum.Limit and saturation to tell real overflows.
func (s Spec) MayExceedFloat16() bool { return s.kind == MX4 || s.kind.Rotated() }

// GroupBytes is the encoded size of a group of n values.
func (s Spec) GroupBytes(n int) int {
	if s.kind.Rotated() {
		return n/8*s.kind.Rotation().Bits + RotatedScaleBytes
	}
	switch s.kind {
	case None:
		return 4 * n
	case BF16, FP16:
		return 2 * n
	case MX4:
		return n/2 + 1
	default:
		return n + 4
	}
}

// Size is the encoded size in bytes of a piece. Each row is filled with zeros
// to whole groups.
func (s Spec) Size(rows, cols int) int {
	if rows <= 0 || cols <= 0 {
		return 0
	}
	if s.kind.Rotated() {
		return rows * s.rotatedRowBytes(cols)
	}
	g := s.Group()
	if g == 0 {
		return rows * s.GroupBytes(cols)
	}
	return rows * ((cols-1)/g + 1) * s.GroupBytes(g)
}
