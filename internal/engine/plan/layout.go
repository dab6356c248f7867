package plan

import (
	"fmt"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// maxValues bounds a tensor, far above any memory and far below overflow.
const maxValues = 1 << 48

// Layout gives each rank some pieces of one tensor. No piece is empty.
type Layout struct {
	// Values is the length of the tensor.
	Values int
	pieces []format.Piece
	ends   []int // of each rank's pieces
}

func newLayout(ranks int) Layout {
	return Layout{pieces: piecePool.get(ranks), ends: endPool.get(ranks)}
}

// Of returns a rank's pieces.
func (l *Layout) Of(rank int) []format.Piece {
	start := 0
	if rank > 0 {
		start = l.ends[rank-1]
	}
	return l.pieces[start:l.ends[rank]:l.ends[rank]]
}

// Count is the number of a rank's values.
func (l *Layout) Count(rank int) int { return count(l.Of(rank)) }

func (l *Layout) add(p format.Piece) {
	if !p.Empty() {
		l.pieces = append(l.pieces, p)
	}
}

// stack adds a matrix that follows all earlier ones in the tensor.
func (l *Layout) stack(rows, cols int) {
	if rows > 0 && cols > 0 {
		l.pieces = append(l.pieces, format.Piece{Offset: l.Values, Rows: rows, Cols: cols, Stride: cols})
		l.Values += rows * cols
	}
}

// addRows adds each range as a piece of one row.
func (l *Layout) addRows(ranges []Range) {
	for _, r := range ranges {
		l.add(format.Piece{Offset: r.Start, Rows: 1, Cols: r.End - r.Start, Stride: r.End - r.Start})
	}
}

func (l *Layout) endRank() { l.ends = append(l.ends, len(l.pieces)) }

// Total checks a list with one count a rank, each of unit values, and sums it.
func Total(what string, counts []int, ranks, unit int) (int, error) {
	if len(counts) != ranks {
		return 0, fmt.Errorf("%s has %d entries for %d ranks", what, len(counts), ranks)
	}
	sum, most := 0, maxValues/max(1, unit)
	for rank, count := range counts {
		if count < 0 {
			return 0, fmt.Errorf("%s[%d] is %d", what, rank, count)
		}
		if count > most-sum {
			return 0, fmt.Errorf("%s makes a tensor of over 2^48 values", what)
		}
		sum += count
	}
	return sum, nil
}

// Runs gives each rank its count of consecutive values, as one row.
func Runs(counts []int) Layout {
	l := newLayout(len(counts))
	for _, count := range counts {
		l.stack(1, count)
		l.endRank()
	}
	return l
}

// Rows gives each rank its count of consecutive blocks of height rows.
func Rows(counts []int, height, cols int) Layout {
	l := newLayout(len(counts))
	for _, count := range counts {
		l.stack(count*height, cols)
		l.endRank()
	}
	return l
}

// Columns gives each rank its count of columns, of every row.
func Columns(counts []int, rows int) Layout {
	l, width, col := newLayout(len(counts)), sum(counts), 0
	for _, count := range counts {
		l.add(format.Piece{Offset: col, Rows: rows, Cols: count, Stride: width})
		l.endRank()
		col += count
	}
	l.Values = rows * width
	return l
}

// Matrices gives each rank its count of consecutive matrices, the i-th of all
// being rows[i] by cols[i].
func Matrices(counts, rows, cols []int) Layout {
	l, i := newLayout(len(counts)), 0
	for _, count := range counts {
		for end := i + count; i < end; i++ {
			l.stack(rows[i], cols[i])
		}
		l.endRank()
	}
	return l
}

// features cuts every piece into columns of these widths, which add up to its
// own, wherever a group of the codec would otherwise span two of them.
func (l Layout) features(widths []int, codec format.Spec) Layout {
	if widths = joinWholeGroups(widths, codec); len(widths) < 2 {
		return l
	}
	cut := newLayout(len(l.ends))
	cut.Values = l.Values
	for rank := range l.ends {
		for _, p := range l.Of(rank) {
			for _, p.Cols = range widths {
				cut.add(p)
				p.Offset += p.Cols
			}
		}
		cut.endRank()
	}
	return cut
}

// joinWholeGroups joins each length that ends with a whole group to the next.
func joinWholeGroups(lengths []int, codec format.Spec) (joined []int) {
	for _, length := range lengths {
		if last := len(joined) - 1; last >= 0 && codec.Group() > 0 && joined[last]%codec.Group() == 0 {
			joined[last] += length
		} else {
			joined = append(joined, length)
		}
	}
	return joined
}

// Spread moves the pieces of a matrix of cols columns to where they are if its
// rows lie stride values apart.
func (l Layout) Spread(cols, stride int) Layout {
	if l.Values == 0 {
		return l
	}
	moved := Layout{Values: (l.Values/cols-1)*stride + cols, pieces: make([]format.Piece, len(l.pieces)), ends: l.ends}
	for i, p := range l.pieces {
		moved.pieces[i] = format.Piece{Offset: p.Offset/cols*stride + p.Offset%cols, Rows: p.Rows, Cols: p.Cols, Stride: stride}
	}
	return moved
}

func sum(counts []int) (total int) {
	for _, count := range counts {
		total += count
	}
	return total
}

func count(pieces []format.Piece) (values int) {
	for i := range pieces {
		values += pieces[i].Rows * pieces[i].Cols
	}
	return values
}

func size(codec format.Spec, pieces []format.Piece) (bytes int) {
	for _, p := range pieces {
		bytes += codec.Size(p.Rows, p.Cols)
	}
	return bytes
}

func ceilDiv(a, b int) int { return (a + b - 1) / b }

func roundUp(n, unit int) int { return ceilDiv(n, unit) * unit }
