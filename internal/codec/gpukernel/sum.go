package gpukernel

import "github.com/mxcomm/mxcomm/internal/codec/format"

// ScratchBytes is the size of Call.Scratch for a sum of terms in one codec that
// is encoded to another, where the pieces have that many values in all.
func ScratchBytes(to, from format.Spec, values int) int { return 4 * values }

// runSum adds the terms into the scratch memory, and encodes that.
func (c Call) runSum(l Launcher, stream uintptr, pieces []format.Piece) error {
	packed := make([]format.Piece, len(pieces))
	values, termBytes := 0, 0
	for i, p := range pieces {
		packed[i] = format.Piece{Offset: values, Rows: p.Rows, Cols: p.Cols, Stride: p.Cols}
		values, termBytes = values+p.Rows*p.Cols, termBytes+c.Sum.Spec.Size(p.Rows, p.Cols)
	}
	err := Call{
		Spec: c.Sum.Spec, Decode: true, Bytes: c.Summands, Values: c.Scratch, Factor: c.Sum.Factor,
		Terms: c.Sum.Terms, TermBytes: termBytes, Multiprocessors: c.Multiprocessors, snap: c.Sum.Overflow(),
	}.Run(l, stream, packed)
	if err != nil {
		return err
	}
	c.Sum, c.Values, c.DType = format.Sum{}, c.Scratch, format.Float32
	if c.Residual == 0 && !c.Spec.Stochastic() {
		return c.Run(l, stream, packed)
	}
	offsets, at := c.Offsets, 0
	for i, p := range pieces {
		if offsets != nil {
			at = offsets[i]
		}
		for row := 0; row < p.Rows && p.Cols > 0; row++ {
			index := p.Offset + row*p.Stride
			c.Values, c.Offsets = c.Scratch+uintptr(4*(packed[i].Offset+row*p.Cols-index)), []int{at}
			if err := c.Run(l, stream, []format.Piece{{Offset: index, Rows: 1, Cols: p.Cols}}); err != nil {
				return err
			}
			at += c.Spec.Size(1, p.Cols)
		}
	}
	return nil
}
