// Package kernel encodes and decodes host memory.
package kernel

import "github.com/mxcomm/mxcomm/internal/format"

// Call is one checked request to encode or decode.
type Call struct {
	Spec   format.Spec
	Decode bool
	Data   []byte // The encoded side.
	Tensor []byte // The other side: little-endian values of DType.
	DType  format.DType
	Factor float32 // Multiplies the decoded sum, or the residual.
	Terms  int     // At least 1.
	Add    bool

	Key      uint64    // For format.Draw.
	Residual []float32 // Nil without error feedback.
}

func (c *Call) termBytes() int { return len(c.Data) / c.Terms }

// Name is the kernel in use.
func Name() (string, error) { return "scalar", nil }

// Run carries out a call on pieces that have passed format's Check.
func Run(c Call, pieces []format.Piece) error {
	at := 0
	for _, p := range pieces {
		if !p.Empty() {
			c.reference(p, at)
			at += c.Spec.Size(p.Rows, p.Cols)
		}
	}
	return nil
}
