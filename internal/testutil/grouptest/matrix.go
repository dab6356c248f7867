package grouptest

import (
	"math/rand/v2"

	"github.com/mxcomm/mxcomm/all2all"
)

// Layout draws a layout with awkward widths and empty ranks. With large set,
// pieces span several chunks.
func Layout(rng *rand.Rand, size int, large bool) all2all.Layout {
	rows, widths := []int{0, 1, 2, 3, 5, 17}, []int{0, 1, 7, 8, 12, 16, 20, 33, 64, 100}
	if large {
		rows, widths = []int{0, 1, 1500, 2999}, []int{0, 12, 100, 257}
	}
	var l all2all.Layout
	for range size {
		l.Batch = append(l.Batch, rows[rng.IntN(len(rows))])
		l.Dims = append(l.Dims, widths[rng.IntN(len(widths))])
	}
	return l
}

// Matrix is a job's whole matrix, as cells[row][rank]: the values of that row
// in that rank's columns.
type Matrix struct {
	layout all2all.Layout
	cells  [][][]float32
}

// NewMatrix fills a layout with seeded Gaussian values.
func NewMatrix(seed int, l all2all.Layout) Matrix {
	m := Matrix{layout: l}
	for _, rows := range l.Batch {
		for range rows {
			var row [][]float32
			for _, width := range l.Dims {
				seed++
				row = append(row, Gaussian(seed, width))
			}
			m.cells = append(m.cells, row)
		}
	}
	return m
}

// Columns returns rank's columns of every row, after a round trip through codec.
func (m Matrix) Columns(rank int, codec string) []float32 {
	var out []float32
	for _, row := range m.cells {
		out = append(out, RoundTrip(codec, row[rank])...)
	}
	return out
}

// Rows returns rank's rows, each cell after a round trip through codec.
func (m Matrix) Rows(rank int, codec string) []float32 {
	first := 0
	for _, rows := range m.layout.Batch[:rank] {
		first += rows
	}
	var out []float32
	for _, row := range m.cells[first:][:m.layout.Batch[rank]] {
		for _, cell := range row {
			out = append(out, RoundTrip(codec, cell)...)
		}
	}
	return out
}
