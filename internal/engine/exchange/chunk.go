package exchange

import (
	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// chunkAlign rows or groups encode to a multiple of 16 bytes under any codec,
// so full chunks that lie back to back stay aligned for wide loads.
const chunkAlign = 16

// Chunks is a leg cut between rows or groups, so that the cut changes no
// result. Both ends of a link cut alike, since they know the same leg.
type Chunks struct {
	// Count is zero for an empty leg.
	Count      int
	leg        Leg
	rows, cols int // of a full chunk
	across     int // chunks to a row
}

// Cut divides each leg into chunks of at most budget encoded bytes, and returns
// the most chunks that any has. A row with a single scale cannot be divided,
// and may exceed the budget.
func Cut(legs []Leg, budget int) (cuts []Chunks, most int) {
	cuts = make([]Chunks, len(legs))
	for i, leg := range legs {
		cuts[i] = cut(leg, budget)
		most = max(most, cuts[i].Count)
	}
	return cuts, most
}

func cut(leg Leg, budget int) Chunks {
	if leg.values() == 0 {
		return Chunks{leg: leg}
	}
	c := Chunks{leg: leg, rows: 1, cols: leg.Piece.Cols}
	group := format.Spec(leg.Codec).Group()
	if row := leg.Codec.Size(1, c.cols); row <= budget {
		c.rows = alignDown(budget / row)
	} else if group > 0 {
		c.cols = group * alignDown(max(1, budget/leg.Codec.Size(1, group)))
	}
	c.across = ceilDiv(leg.Piece.Cols, c.cols)
	c.Count = ceilDiv(leg.Piece.Rows, c.rows) * c.across
	return c
}

// At returns chunk k, which is empty from Count on.
func (c Chunks) At(k int) Leg {
	if k >= c.Count {
		return Leg{Codec: c.leg.Codec}
	}
	chunk := c.leg
	p := &chunk.Piece
	row, col := k/c.across*c.rows, k%c.across*c.cols
	p.Offset += row*p.Stride + col
	p.Rows, p.Cols = min(c.rows, p.Rows-row), min(c.cols, p.Cols-col)
	return chunk
}

func alignDown(n int) int {
	if n < chunkAlign {
		return n
	}
	return n - n%chunkAlign
}

func ceilDiv(a, b int) int { return (a + b - 1) / b }
