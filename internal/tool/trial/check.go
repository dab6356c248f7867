package trial

import (
	"math"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// blockValues is how much is read or checked at a time.
const blockValues = 1 << 18

type piece = compress.Piece

// check compares a piece that arrived with a round trip, made here on the CPU,
// of the values that were sent.
func (p *Pass) check(c compress.Codec, got, sent []float32, whole piece) error {
	if whole.Cols == 0 {
		return nil
	}
	most := min(whole.Rows, max(1, blockValues/whole.Cols))
	encoded, want := make([]byte, c.Size(most, whole.Cols)), make([]float32, most*whole.Cols)
	for row := 0; row < whole.Rows; row += most {
		block := piece{Offset: whole.Offset + row*whole.Stride, Rows: min(most, whole.Rows-row), Cols: whole.Cols, Stride: whole.Stride}
		bytes := encoded[:c.Size(block.Rows, block.Cols)]
		if err := c.EncodePieces(bytes, compress.Float32s(sent), []piece{block}, compress.EncodeOptions{}); err != nil {
			return err
		}
		packed := piece{Rows: block.Rows, Cols: block.Cols, Stride: block.Cols}
		if err := c.DecodePieces(compress.Float32s(want), bytes, []piece{packed}, compress.DecodeOptions{}); err != nil {
			return err
		}
		for r := range block.Rows {
			at := block.Offset + r*block.Stride
			p.checkRow(format.Spec(c), got[at:][:block.Cols], want[r*block.Cols:][:block.Cols], sent[at:][:block.Cols])
		}
	}
	return nil
}

func (p *Pass) checkRow(spec format.Spec, got, want, sent []float32) {
	var noise, signal float64
	for i, v := range got {
		x := float64(sent[i])
		miss := float64(v) - x
		if miss-miss == 0 { // finite
			noise, signal = noise+miss*miss, signal+x*x
		} else {
			p.NonFinite++
		}
		if math.Float32bits(v) != math.Float32bits(want[i]) && !(spec.Stochastic() && couldBeDrawn(spec, sent, i, miss)) {
			p.Wrong++
		}
	}
	p.Noise += noise
	p.Signal += signal
}

// couldBeDrawn bounds the error of stochastic MX4, whose draws the receiver does
// not know: neighbouring codes are at most half the group's largest value apart,
// or 2^-128 at the smallest scale.
func couldBeDrawn(spec format.Spec, sent []float32, i int, miss float64) bool {
	first, largest := i-i%spec.Group(), 0x1p-127
	for _, v := range sent[first:min(len(sent), first+spec.Group())] {
		largest = max(largest, math.Abs(float64(v)))
	}
	return math.Abs(miss) <= largest/2
}
