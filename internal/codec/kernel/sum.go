package kernel

import (
	"cmp"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// part is the part of a piece that a worker has in hand. It is whole rows, or
// lies in one row, so its bytes are consecutive in any codec.
type part struct {
	format.Piece
	at       int // Where its bytes start in Data.
	summedAt int // Where they start in each term of Summands.
}

// place is the row and column in the part of an index of the tensor.
func (p *part) place(index int) (row, col int) {
	if p.Rows == 1 {
		return 0, index - p.Offset
	}
	return (index - p.Offset) / p.Stride, (index - p.Offset) % p.Stride
}

func (c *Job) sums() bool { return c.Sum.Terms > 0 }

func (c *Job) summandBytes() int { return len(c.Summands) / c.Sum.Terms }

// summed is the reference's sum for an index of the tensor, in the part in hand.
func (c *Job) summed(index int) float32 {
	spec := c.Sum.Spec
	row, col := c.part.place(index)
	g := cmp.Or(spec.Group(), c.part.Cols)
	size := spec.GroupBytes(g)
	at := c.part.summedAt + spec.Size(row, c.part.Cols) + col/g*size
	return c.concluded(c.addTerms(spec.Kind(), c.Summands, c.Sum.Terms, at, size, col%g))
}

// concluded is what to encode for a sum of terms.
func (c *Job) concluded(sum float32) float32 { return c.Sum.Overflow().Apply(c.Sum.Factor * sum) }

// stageSum writes a tile's sums to dst.
func (w *worker) stageSum(dst *view, t *tile) {
	sum := w.inStage(&w.spare)
	if w.Sum.Spec.Group() != 1 {
		w.addTiles(&sum, t, w.Summands, w.Sum.Terms, w.part.summedAt-w.part.at)
	} else {
		row, col := w.part.place(t.Offset)
		dtype := castType(w.Sum.Spec.Kind())
		at := w.part.summedAt + (row*w.part.Cols+col)*dtype.Size()
		for term := range w.Sum.Terms {
			src := castView(w.Summands[at+term*w.summandBytes():], dtype, t)
			src.stride = w.part.Cols * dtype.Size()
			w.move(multiply, 1, &sum, &src, t.Rows, t.Cols)
			sum.mode = added
		}
	}
	w.move(multiply, w.Sum.Factor, dst, &sum, t.Rows, t.Cols)
	w.snap(w.Sum.Overflow(), dst, t.Rows)
}
