package format

import "math/bits"

// The sizes of a rotated format's groups, in values, and of a scale, in bytes.
const (
	RotatedGroup      = 128
	rotatedUnit       = 16
	RotatedScaleBytes = 2
)

// Rotated reports whether a group is rounded after a Walsh-Hadamard transform.
func (k Kind) Rotated() bool { return k >= Rot2 }

// Rotation is what tells one rotated format from another. Its two cubics were
// fitted together, to come near the Lloyd-Max quantizer of a Gaussian with
// neither a search nor a table.
type Rotation struct {
	// Bits is the size of a code: a sign above Bits-1 of magnitude.
	Bits int
	// Reach is where magnitudes saturate, in standard deviations.
	Reach float32
	// Position takes a magnitude, over Reach, to a number from 2 up to 4 whose
	// first fraction bits are its code. The constant term comes first.
	Position [4]float32
	// Level takes a position, with all other fraction bits zero, to the value of its
	// code plus LevelOffset.
	Level [4]float32
}

// LevelOffset rounds levels to multiples of 2^-13. All their sums are then
// exact, so a decoder may take the stages of the transform in any order.
const LevelOffset = 1024

var rotations = [...]Rotation{
	{2, 1.4701, [4]float32{2, 1.5, 0, 0}, [4]float32{LevelOffset - 1.65581, 1.05436, 0, 0}},
	{3, 2.3085, [4]float32{2, 2.36104, -0.1106, -0.50044}, [4]float32{LevelOffset - 3.79694, 3.74129, -1.227715, 0.1836987}},
	{4, 2.8013, [4]float32{2, 2.87686, -0.79042, -0.21144}, [4]float32{LevelOffset - 4.64324, 4.551405, -1.532058, 0.22358}},
	{5, 3.125, [4]float32{2, 3.44592, -2.11262, 0.6042}, [4]float32{LevelOffset - 3.73835, 3.56992, -1.233663, 0.1981688}},
	{6, 3.4292, [4]float32{2, 3.72954, -2.75204, 0.99124}, [4]float32{LevelOffset - 3.62715, 3.475555, -1.23754, 0.2062825}},
	{8, 3.9381, [4]float32{2, 3.56142, -2.46908, 0.89984}, [4]float32{LevelOffset - 3.20584, 2.735905, -0.9001075, 0.1675612}},
}

// Rotation describes a rotated format.
func (k Kind) Rotation() *Rotation { return &rotations[k-Rot2] }

// Gain turns twice the inverse square root of a group's energy, which counts in
// units of 2^-17, into the factor that brings Reach to 1.
func (r *Rotation) Gain() float32 { return 181.01933 / r.Reach }

// RotatedGroups cuts a row into whole groups and up to two shorter ones, whose
// lengths are powers of two, or 0. Only the last group has any fill.
func RotatedGroups(cols int) (whole int, short [2]int) {
	const unitsInGroup = RotatedGroup / rotatedUnit
	units := (cols + rotatedUnit - 1) / rotatedUnit
	whole, rest := units/unitsInGroup, uint(units%unitsInGroup)
	if rest == unitsInGroup-1 { // Three groups would save next to nothing.
		return whole + 1, short
	}
	first := uint(1) << bits.Len(rest) >> 1
	return whole, [2]int{int(first) * rotatedUnit, int(rest-first) * rotatedUnit}
}

func (s Spec) rotatedRowBytes(cols int) int {
	whole, short := RotatedGroups(cols)
	size := whole * s.GroupBytes(RotatedGroup)
	for _, n := range short {
		if n > 0 {
			size += s.GroupBytes(n)
		}
	}
	return size
}
