package trial

import (
	"errors"
	"fmt"
	"math/rand/v2"

	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/internal/tool/tensorfile"
)

// Matrix is a job's [batch, dims] values, of which each rank reads its parts.
type Matrix interface {
	// Read fills dst with width columns from col on, of the rows from row on.
	Read(dst []float32, row, col, width int) error
}

// Gaussian is a matrix of standard normal values, each fixed by its position.
type Gaussian struct{}

// Read implements Matrix.
func (Gaussian) Read(dst []float32, row, col, width int) error {
	// Each run of a row has a generator of its own, so a rank can start mid-row.
	const run = 64
	source := rand.NewPCG(0, 0)
	rng := rand.New(source)
	for ; len(dst) > 0; row, dst = row+1, dst[width:] {
		for c := col - col%run; c < col+width; c++ {
			if c%run == 0 {
				source.Seed(uint64(row)*0x9E3779B97F4A7C15, uint64(c+1)*0xBF58476D1CE4E5B9)
			}
			if v := float32(rng.NormFloat64()); c >= col {
				dst[c-col] = v
			}
		}
	}
	return nil
}

// Stored is a tensor of a file, as rows of Cols values.
type Stored struct {
	Tensor tensorfile.Tensor
	Cols   int
}

// Read implements Matrix.
func (s Stored) Read(dst []float32, row, col, width int) error {
	if width == s.Cols || len(dst) == 0 {
		return s.Tensor.ReadAt(dst, int64(row)*int64(s.Cols))
	}
	block := make([]float32, max(1, blockValues/s.Cols)*s.Cols)
	for len(dst) > 0 {
		rows := min(len(block)/s.Cols, len(dst)/width)
		if err := s.Tensor.ReadAt(block[:rows*s.Cols], int64(row)*int64(s.Cols)); err != nil {
			return err
		}
		for r := range rows {
			dst = dst[copy(dst, block[r*s.Cols+col:][:width]):]
		}
		row += rows
	}
	return nil
}

// Shape sees a tensor as a matrix: its last axis is the columns. A flat tensor
// takes its width from dims.
func Shape(t tensorfile.Tensor, dims []int) (rows, cols int, err error) {
	if len(t.Shape) >= 2 {
		rows = 1
		for _, n := range t.Shape[:len(t.Shape)-1] {
			rows *= n
		}
		return rows, t.Shape[len(t.Shape)-1], nil
	}
	if cols = Sum(dims); cols <= 0 {
		return 0, 0, fmt.Errorf("tensor %q is a flat list of %d values: say how wide a row is with --dims", t.Name, t.Len())
	}
	if int(t.Len())%cols != 0 {
		return 0, 0, fmt.Errorf("tensor %q has %d values, which do not fill rows of %d, the sum of --dims", t.Name, t.Len(), cols)
	}
	return int(t.Len()) / cols, cols, nil
}

// Split returns the layout of a rows x cols matrix; a nil list is an even split.
func Split(ranks, rows, cols int, batch, dims []int) (all2all.Layout, error) {
	batch, batchErr := split("--batch", "rows", ranks, rows, batch)
	dims, dimsErr := split("--dims", "columns", ranks, cols, dims)
	return all2all.Layout{Batch: batch, Dims: dims}, errors.Join(batchErr, dimsErr)
}

func split(flag, unit string, ranks, total int, given []int) ([]int, error) {
	if given == nil {
		even := make([]int, ranks)
		for rank := range even {
			even[rank] = (total + ranks - 1 - rank) / ranks
		}
		return even, nil
	}
	if len(given) != ranks {
		return nil, fmt.Errorf("%s has %d entries for %d ranks", flag, len(given), ranks)
	}
	if Sum(given) != total {
		return nil, fmt.Errorf("%s adds up to %d, and the matrix has %d %s", flag, Sum(given), total, unit)
	}
	return given, nil
}

// Sum adds counts.
func Sum(counts []int) int {
	total := 0
	for _, n := range counts {
		total += n
	}
	return total
}
