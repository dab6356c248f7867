package kernel

import (
	"cmp"
	"encoding/binary"
	"math"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// This is the portable kernel, and the specification of all others. Each
// float32(...) around a product forbids the compiler to fuse it with a sum.

// load reads value i of a buffer.
func load(b []byte, t format.DType, i int) float32 {
	switch t {
	case format.BFloat16:
		return fromBF16(binary.LittleEndian.Uint16(b[2*i:]))
	case format.Float16:
		return fromFP16(binary.LittleEndian.Uint16(b[2*i:]))
	default:
		return math.Float32frombits(binary.LittleEndian.Uint32(b[4*i:]))
	}
}

// store rounds x into value i of a buffer.
func store(b []byte, t format.DType, i int, x float32) {
	switch t {
	case format.BFloat16:
		binary.LittleEndian.PutUint16(b[2*i:], toBF16(x))
	case format.Float16:
		binary.LittleEndian.PutUint16(b[2*i:], toFP16(x))
	default:
		binary.LittleEndian.PutUint32(b[4*i:], math.Float32bits(canonical(x)))
	}
}

// castType is the type of value that none, bf16 or fp16 sends.
func castType(k format.Kind) format.DType {
	return [...]format.DType{format.None: format.Float32, format.BF16: format.BFloat16, format.FP16: format.Float16}[k]
}

// copiesBits reports whether the call has nothing to compute, so that even the
// payload of a NaN is kept.
func (c *Job) copiesBits() bool {
	if c.Spec.Kind() != format.None || c.Residual != nil {
		return false
	}
	if c.sums() {
		return c.Sum == format.Sum{Terms: 1, Factor: 1}
	}
	return c.DType == format.Float32 && c.plainDecode()
}

// plainDecode reports whether decoded values are only to be stored.
func (c *Job) plainDecode() bool { return c.Factor == 1 && !c.Add && c.Terms == 1 }

// input is the value to encode at an index of the tensor.
func (c *Job) input(index int) float32 {
	if c.sums() {
		return c.withResidual(c.summed(index), index)
	}
	return c.withResidual(load(c.Tensor, c.DType, index), index)
}

func (c *Job) withResidual(x float32, index int) float32 {
	if c.Residual != nil {
		x += float32(c.Factor * c.Residual[index])
	}
	return x
}

// peak is the largest magnitude among n inputs.
func (c *Job) peak(index, n int) (m uint32) {
	for i := range n {
		m = max(m, magnitude(c.input(index+i)))
	}
	return m
}

// residue is what error feedback keeps of x. It drops what is not finite,
// which would otherwise spoil every later step.
func residue(x, decoded float32) float32 {
	if r := x - decoded; magnitude(r) < infBits {
		return r
	}
	return 0
}

func (c *Job) encodeGroup(group []byte, index, n int) {
	switch kind := c.Spec.Kind(); {
	case kind == format.MX4:
		clear(group)
		c.encodeMX4Group(group, index, n)
	case kind.Scaled():
		clear(group)
		c.encodeScaledGroup(group, index, n)
	default:
		store(group, castType(kind), 0, c.input(index))
	}
	if c.Residual != nil {
		for i := range n {
			c.Residual[index+i] = residue(c.input(index+i), decodeValue(c.Spec.Kind(), group, i))
		}
	}
}

func decodeValue(kind format.Kind, group []byte, i int) float32 {
	switch {
	case kind == format.MX4:
		return decodeMX4Value(group, i)
	case kind.Scaled():
		return decodeScaledValue(kind, group, i)
	default:
		return load(group, castType(kind), i)
	}
}

// addTerms adds value i of the group of size bytes that lies at the same place in each term of data.
func (c *Job) addTerms(kind format.Kind, data []byte, terms, at, size, i int) float32 {
	termBytes, amend := len(data)/terms, amendment(kind, c.DType)
	sum := amend.Apply(decodeValue(kind, data[at:][:size], i))
	for term := 1; term < terms; term++ {
		sum += amend.Apply(decodeValue(kind, data[at+term*termBytes:][:size], i))
	}
	return sum
}

// decodeGroup decodes n values from the group of size bytes at c.Data[at:].
func (c *Job) decodeGroup(at, size, index, n int) {
	for i := range n {
		c.output(index+i, c.addTerms(c.Spec.Kind(), c.Data, c.Terms, at, size, i))
	}
}

// output stores a sum of decoded terms at an index of the tensor.
func (c *Job) output(index int, sum float32) {
	v := float32(c.Factor * sum)
	if c.Saturate {
		v = c.DType.Saturation().Apply(v)
	}
	if c.Add {
		v += load(c.Tensor, c.DType, index)
	}
	store(c.Tensor, c.DType, index, v)
}

// reference encodes or decodes a piece whose bytes start at c.Data[at].
func (c *Job) reference(p format.Piece, at int) {
	if c.Spec.Kind().Rotated() {
		c.referenceRotated(p, at)
		return
	}
	g := cmp.Or(c.Spec.Group(), p.Cols)
	if c.copiesBits() {
		g = p.Cols
	}
	size := c.Spec.GroupBytes(g)
	for row := range p.Rows {
		for col := 0; col < p.Cols; col += g {
			index, n := p.Offset+row*p.Stride+col, min(g, p.Cols-col)
			switch {
			case c.copiesBits() && c.Decode:
				copy(c.Tensor[4*index:], c.Data[at:][:size])
			case c.copiesBits() && c.sums():
				copy(c.Data[at:][:size], c.Summands[c.part.summedAt+at-c.part.at:])
			case c.copiesBits():
				copy(c.Data[at:][:size], c.Tensor[4*index:])
			case c.Decode:
				c.decodeGroup(at, size, index, n)
			default:
				c.encodeGroup(c.Data[at:][:size], index, n)
			}
			at += size
		}
	}
}
