package kernel

import (
	"encoding/binary"
	"math"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// This is the reference for the rotated formats. A short group is filled with
// zeros to a whole one. Its codes then repeat, so only the first are sent.

// rotatedValues is a whole group.
type rotatedValues [format.RotatedGroup]float32

const (
	// A sum that starts at one of these stays in its binade, so its bits count
	// units of 2^-17, or of 2^-11, and sums of sums are exact in any order.
	energyOrigin = 64
	matchOrigin  = 4096

	// wideScale marks the scale of a group with a value beyond float16's range.
	wideScale      = 0x8000
	largestFloat16 = 65504
	// largestRotated is the largest bfloat16.
	largestRotated = 0x1.FEp127
)

// fma is a*b + c, rounded once. A float64 sum that only became a tie by
// its own rounding is moved off it again.
func fma(a, b, c float32) float32 {
	product, addend := float64(float64(a)*float64(b)), float64(c)
	sum := product + addend
	if math.Float64bits(sum)&(1<<28-1) != 0 { // It is no tie.
		return float32(sum)
	}
	part := sum - product
	if lost := (product - (sum - part)) + (addend - part); lost != 0 {
		sum = math.Nextafter(sum, math.Copysign(math.Inf(1), lost))
	}
	return float32(sum)
}

func cubic(c *[4]float32, x float32) float32 { return fma(fma(fma(c[3], x, c[2]), x, c[1]), x, c[0]) }

// flip is -1 for the values whose sign changes before the transform. It spreads
// a constant group, or an alternating one, over all codes.
func flip(i int) float32 {
	if (i&3 == 3) != (i&28 == 12) != (i&96 == 96) {
		return -1
	}
	return 1
}

// transform is the Walsh-Hadamard transform, without its factor. The order of
// the stages decides the rounding.
func (v *rotatedValues) transform() {
	for _, bit := range [...]int{32, 64, 1, 2, 4, 8, 16} {
		for i := 0; i < len(v); i = (i + bit + 1) &^ bit {
			v[i], v[i+bit] = v[i]+v[i+bit], v[i]-v[i+bit]
		}
	}
}

// dot is the sum of v[i]*w[i], in units of the origin's last place.
func (v *rotatedValues) dot(w *rotatedValues, origin float32) (units uint32) {
	for first := range 32 {
		sum := origin
		for i := first; i < len(v); i += 32 {
			sum = fma(v[i], w[i], sum)
		}
		units += math.Float32bits(sum) - math.Float32bits(origin)
	}
	return units
}

// binadeOf is the bits of the power of two that a group is divided by. Its inverse is normal too.
func binadeOf(peak uint32) uint32 { return min(max(peak&infBits, 1<<23), 253<<23) }

// rotatedGain takes transformed values to fractions of the format's reach, by
// one step of Newton's method for the inverse square root.
func rotatedGain(r *format.Rotation, energy uint32) float32 {
	e := float32(energy)
	guess := math.Float32frombits(0x5F375A86 - math.Float32bits(e)>>1)
	return guess * r.Gain() * (3 - float32(e*guess*guess))
}

// rotatedScale makes the decoded group's product with the input equal to the
// input's energy. The match is the product of the transformed values with their levels.
func rotatedScale(peak, energy, match uint32) uint16 {
	if peak >= infBits {
		return format.NaNBF16
	}
	scale := toBF16(float32(energy) / float32(max(match, 1)) * 0x1p-6 * math.Float32frombits(binadeOf(peak)))
	if peak > math.Float32bits(largestFloat16) {
		scale |= wideScale
	}
	return scale
}

// putRotatedScale ends a group. Under a scale that hides them, the codes are zero.
func putRotatedScale(group []byte, scale uint16) {
	if scale == 0 || scale == format.NaNBF16 {
		clear(group)
	}
	binary.LittleEndian.PutUint16(group[len(group)-format.RotatedScaleBytes:], scale)
}

// rotatedLevels is the value of each code, by the code's size in bits.
var rotatedLevels = func() (levels [9][]float32) {
	for kind := format.Rot2; kind < format.Kinds; kind++ {
		r := kind.Rotation()
		for _, sign := range [...]float32{1, -1} {
			for code := range uint32(1) << (r.Bits - 1) {
				position := math.Float32frombits(math.Float32bits(2) | code<<(24-r.Bits))
				levels[r.Bits] = append(levels[r.Bits], sign*(cubic(&r.Level, position)-format.LevelOffset))
			}
		}
	}
	return levels
}()

func encodeRotatedGroup(r *format.Rotation, group []byte, y rotatedValues) {
	clear(group)
	var peak uint32
	for _, x := range y {
		peak = max(peak, magnitude(x))
	}
	if peak >= infBits {
		putRotatedScale(group, format.NaNBF16)
		return
	}
	inverse := math.Float32frombits(254<<23 - binadeOf(peak))
	for i := range y {
		y[i] = float32(y[i] * (flip(i) * inverse))
	}
	energy := y.dot(&y, energyOrigin)
	y.transform()

	var levels rotatedValues
	gain, sentBits := rotatedGain(r, energy), 8*(len(group)-format.RotatedScaleBytes)
	for i := range y {
		negative := math.Float32bits(y[i]) >> 31
		y[i] = math.Float32frombits(magnitude(y[i]))
		code := math.Float32bits(cubic(&r.Position, min(y[i]*gain, 1))) << 9 >> (33 - r.Bits)
		levels[i] = rotatedLevels[r.Bits][code]
		if at := i * r.Bits; at < sentBits {
			pair := group[at/8:]
			binary.LittleEndian.PutUint16(pair, binary.LittleEndian.Uint16(pair)|uint16(negative<<(r.Bits-1)|code)<<(at%8))
		}
	}
	putRotatedScale(group, rotatedScale(peak, energy, y.dot(&levels, matchOrigin)))
}

func decodeRotatedGroup(r *format.Rotation, group []byte) (x rotatedValues) {
	codeBytes := len(group) - format.RotatedScaleBytes
	sent := 8 * codeBytes / r.Bits
	scaleBits := binary.LittleEndian.Uint16(group[codeBytes:])
	scale, limit := fromBF16(scaleBits&^wideScale), float32(largestFloat16)
	if scaleBits&wideScale != 0 {
		limit = largestRotated
	}
	for i := range x {
		at := i & (sent - 1) * r.Bits
		x[i] = rotatedLevels[r.Bits][binary.LittleEndian.Uint16(group[at/8:])>>(at%8)&(1<<r.Bits-1)]
	}
	x.transform()
	for i := range x {
		switch x[i] = fma(x[i], flip(i)*scale, 0); {
		case magnitude(scale) >= infBits:
			x[i] = nan
		case magnitude(x[i]) > magnitude(limit):
			x[i] = max(min(x[i], limit), -limit)
		}
	}
	return x
}

// addRotatedTerms adds the group of size bytes that lies at the same place in each term of data.
func addRotatedTerms(r *format.Rotation, data []byte, terms, at, size int) rotatedValues {
	sums := decodeRotatedGroup(r, data[at:][:size])
	for term := 1; term < terms; term++ {
		for i, x := range decodeRotatedGroup(r, data[at+term*(len(data)/terms):][:size]) {
			sums[i] += x
		}
	}
	return sums
}

// referenceRotated encodes or decodes a piece whose bytes start at c.Data[at].
func (c *Job) referenceRotated(p format.Piece, at int) {
	whole, short := format.RotatedGroups(p.Cols)
	for row := range p.Rows {
		for g, col := 0, 0; col < p.Cols; g++ {
			n := format.RotatedGroup
			if g >= whole {
				n = short[g-whole]
			}
			size := c.Spec.GroupBytes(n)
			c.rotatedGroup(at, size, p.Offset+row*p.Stride+col, min(n, p.Cols-col))
			col, at = col+n, at+size
		}
	}
}

// rotatedGroup encodes or decodes n values, and the group of size bytes at c.Data[at:].
func (c *Job) rotatedGroup(at, size, index, n int) {
	r := c.Spec.Kind().Rotation()
	if c.Decode {
		sums := addRotatedTerms(r, c.Data, c.Terms, at, size)
		for i, sum := range sums[:n] {
			c.output(index+i, sum)
		}
		return
	}
	var x rotatedValues
	if c.sums() && c.Sum.Spec == c.Spec {
		sums := addRotatedTerms(r, c.Summands, c.Sum.Terms, c.part.summedAt+at-c.part.at, size)
		for i, sum := range sums[:n] {
			x[i] = c.withResidual(c.concluded(sum), index+i)
		}
	} else {
		for i := range n {
			x[i] = c.input(index + i)
		}
	}
	encodeRotatedGroup(r, c.Data[at:][:size], x)
	if c.Residual != nil {
		decoded := decodeRotatedGroup(r, c.Data[at:][:size])
		for i := range n {
			c.Residual[index+i] = residue(x[i], decoded[i])
		}
	}
}
