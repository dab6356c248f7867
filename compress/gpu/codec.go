package gpu

import (
	"cmp"
	"fmt"
	"math"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/codec/gpukernel"
)

// EncodeOptions are compress.EncodeOptions for the device. A captured graph
// replays the draws of the step that it was captured with, seed or no seed.
type EncodeOptions struct {
	Step uint64
	// Residual, unless 0, is the address of as many float32 values as the tensor has.
	Residual       uintptr
	ResidualFactor float32
}

// Encode enqueues what the codec's EncodePieces does, as one launch for every
// 80 pieces. It allocates nothing and does not wait, once the codec has been
// prepared. After an error in the arguments, nothing has been enqueued.
func (d *Device) Encode(s Stream, c compress.Codec, dst Buffer, src Tensor, pieces []compress.Piece, o EncodeOptions) error {
	if err := d.run(s, encodeCall(c, dst, src, o), dst, src, pieces); err != nil {
		return fmt.Errorf("encode %v: %w", c, err)
	}
	return nil
}

// Decode enqueues what the codec's DecodePieces does, on the terms of Encode.
func (d *Device) Decode(s Stream, c compress.Codec, dst Tensor, src Buffer, pieces []compress.Piece, o compress.DecodeOptions) error {
	if err := d.run(s, decodeCall(c, dst, src, o), src, dst, pieces); err != nil {
		return fmt.Errorf("decode %v: %w", c, err)
	}
	return nil
}

func encodeCall(c compress.Codec, dst Buffer, src Tensor, o EncodeOptions) gpukernel.Job {
	call := gpukernel.Job{Spec: format.Spec(c), Bytes: dst.Ptr, Values: src.Ptr, DType: src.DType, Factor: 1, Terms: 1}
	if o.Residual != 0 {
		call.Residual, call.Factor = o.Residual, orOne(o.ResidualFactor)
	}
	if call.Spec.Stochastic() {
		call.Key = call.Spec.Key(o.Step)
	}
	return call
}

func decodeCall(c compress.Codec, dst Tensor, src Buffer, o compress.DecodeOptions) gpukernel.Job {
	terms := cmp.Or(o.Terms, 1)
	return gpukernel.Job{
		Spec: format.Spec(c), Decode: true, Bytes: src.Ptr, Values: dst.Ptr, DType: dst.DType,
		Factor: orOne(o.Factor), Terms: terms, TermBytes: src.Len / terms, Add: o.Add,
	}
}

// orOne looks at the bits, because under flush-to-zero a subnormal equals 0.
func orOne(factor float32) float32 {
	if math.Float32bits(factor)<<1 == 0 {
		return 1
	}
	return factor
}

func (d *Device) run(s Stream, call gpukernel.Job, b Buffer, t Tensor, pieces []compress.Piece) error {
	if err := call.Spec.Check(pieces, t.Len, b.Len, call.Terms); err != nil {
		return err
	}
	return d.inner().Run(uintptr(s), call, pieces)
}
