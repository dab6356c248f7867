package format

import (
	"fmt"
	"math"
)

// DType is the type of a tensor's values.
type DType uint8

// The types of value.
const (
	Float32 DType = iota
	BFloat16
	Float16
)

// Size is the bytes of one value.
func (t DType) Size() int {
	if t == Float32 {
		return 4
	}
	return 2
}

func (t DType) String() string {
	if t > Float16 {
		return fmt.Sprintf("DType(%d)", uint8(t))
	}
	return [...]string{"float32", "bfloat16", "float16"}[t]
}

// Piece is Rows rows of Cols values of a tensor. Row r starts at value
// Offset + r*Stride.
type Piece struct{ Offset, Rows, Cols, Stride int }

// Empty reports whether the piece holds no value.
func (p Piece) Empty() bool { return p.Rows == 0 || p.Cols == 0 }

// Check returns an error unless every piece lies in a tensor of that many
// values, and terms encodings of the list (0 means 1) take exactly that many bytes.
func (s Spec) Check(pieces []Piece, values, bytes, terms int) error {
	if terms < 0 {
		return fmt.Errorf("the number of terms is negative: %d", terms)
	}
	terms = max(terms, 1)
	size := 0
	for i, p := range pieces {
		if problem := p.problem(values); problem != "" {
			return fmt.Errorf("piece %d (offset %d, %d rows of %d at stride %d) of a tensor of %d values %s",
				i, p.Offset, p.Rows, p.Cols, p.Stride, values, problem)
		}
		if p.Empty() {
			continue
		}
		if p.Cols > math.MaxInt/8 || s.Size(1, p.Cols) > (math.MaxInt/terms-size)/p.Rows {
			return fmt.Errorf("piece %d makes the encoded size overflow", i)
		}
		size += s.Size(p.Rows, p.Cols)
	}
	if size*terms != bytes {
		return fmt.Errorf("the encoded values take %d bytes, but the buffer has %d", size*terms, bytes)
	}
	return nil
}

func (p Piece) problem(values int) string {
	switch {
	case p.Offset < 0 || p.Rows < 0 || p.Cols < 0:
		return "has a negative field"
	case p.Empty():
		return ""
	case p.Rows > 1 && p.Stride < p.Cols:
		return "has rows that overlap"
	case p.Offset > values || p.Cols > values-p.Offset,
		p.Rows > 1 && p.Rows-1 > (values-p.Offset-p.Cols)/p.Stride:
		return "runs past its end"
	}
	return ""
}
