package compress

import (
	"fmt"
	"math"

	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/codec/kernel"
)

// Piece is a block of a tensor, counted in values:
//
//	struct{ Offset, Rows, Cols, Stride int }
//
// Row r is the Cols values from Offset + r*Stride on. Stride is at least Cols,
// unless there is only one row. A piece may be empty.
type Piece = format.Piece

// EncodeOptions are the options of EncodePieces. The zero value has none.
type EncodeOptions struct {
	// Step varies the draws of a stochastic codec that has a seed. A draw
	// depends only on the seed, the step and the value's index in the tensor,
	// so senders whose errors should be independent use different steps.
	Step uint64

	// Residual turns on error feedback, and is indexed like the tensor. The
	// value encoded is x = src + ResidualFactor*residual, and the residual
	// becomes x minus its decoded value, or 0 where that is not finite.
	Residual []float32

	// ResidualFactor multiplies the residual on the way in. 0 means 1.
	ResidualFactor float32
}

// DecodeOptions are the options of DecodePieces. The zero value has none.
// Every product and sum is rounded to float32, and the result to the tensor's type.
type DecodeOptions struct {
	// Factor multiplies the decoded values. 0 means 1.
	Factor float32

	// Add adds the result to the tensor's values instead of replacing them.
	Add bool

	// Terms is how many encodings of the pieces lie in src, one after another.
	// They are summed in order, before Factor applies. 0 means 1.
	Terms int
}

// EncodePieces encodes pieces of src, back to back. len(dst) must be the sum
// of their sizes. With a Residual, the pieces must not overlap. After an error
// nothing has been written.
func (c Codec) EncodePieces(dst []byte, src Tensor, pieces []Piece, o EncodeOptions) error {
	call := kernel.Job{Spec: format.Spec(c), Data: dst, Tensor: src.bytes(), DType: src.DType(), Factor: 1, Terms: 1}
	if o.Residual != nil {
		if len(o.Residual) != src.Len() {
			return fmt.Errorf("encode %v: the residual has %d values, but the tensor has %d", c, len(o.Residual), src.Len())
		}
		call.Residual, call.Factor = o.Residual, orOne(o.ResidualFactor)
	}
	if err := call.Spec.Check(pieces, src.Len(), len(dst), 1); err != nil {
		return fmt.Errorf("encode %v: %w", c, err)
	}
	if call.Spec.Stochastic() {
		call.Key = call.Spec.Key(o.Step)
	}
	return kernel.Run(call, pieces)
}

// DecodePieces decodes what EncodePieces wrote into pieces of dst, which must
// have the same rows and columns and must not overlap. It touches no other
// value of dst. After an error nothing has been written.
func (c Codec) DecodePieces(dst Tensor, src []byte, pieces []Piece, o DecodeOptions) error {
	if err := format.Spec(c).Check(pieces, dst.Len(), len(src), o.Terms); err != nil {
		return fmt.Errorf("decode %v: %w", c, err)
	}
	return kernel.Run(kernel.Job{
		Spec: format.Spec(c), Decode: true, Data: src, Tensor: dst.bytes(), DType: dst.DType(),
		Factor: orOne(o.Factor), Terms: max(o.Terms, 1), Add: o.Add,
	}, pieces)
}

// orOne looks at the bits, because under flush-to-zero a subnormal equals 0.
func orOne(factor float32) float32 {
	if math.Float32bits(factor)<<1 == 0 {
		return 1
	}
	return factor
}
