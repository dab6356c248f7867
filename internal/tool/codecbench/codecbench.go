// Package codecbench times a codec beside a copy of the same tensor.
package codecbench

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// Shape is the tensor to time a codec on.
type Shape struct {
	Values int
	Width  int // Of a strided piece; 0 for a flat tensor.
	DType  compress.DType
}

const (
	maxValues = 1 << 32
	peers     = 4   // Pieces side by side in a strided tensor.
	rowWidth  = 256 // Of a flat tensor, for the codecs with one scale a row.
)

// Pieces cuts the shape for a codec, and counts the values and encoded bytes.
// Values is rounded down to whole rows.
func (s Shape) Pieces(c compress.Codec) (pieces []compress.Piece, values, bytes int, err error) {
	if s.Values < 1 || int64(s.Values) > maxValues {
		return nil, 0, 0, fmt.Errorf("the number of values is %d, and must be from 1 to 2^32", s.Values)
	}
	if s.Width < 0 || s.Width > s.Values/peers {
		return nil, 0, 0, fmt.Errorf("%d values do not hold %d pieces of width %d", s.Values, peers, s.Width)
	}
	n, cols := 1, s.Values
	if s.Width > 0 {
		n, cols = peers, s.Width
	} else if format.Spec(c).Group() == 0 {
		cols = min(cols, rowWidth)
	}
	rows := s.Values / (n * cols)
	for i := range n {
		pieces = append(pieces, compress.Piece{Offset: i * cols, Rows: rows, Cols: cols, Stride: n * cols})
	}
	return pieces, n * rows * cols, n * c.Size(rows, cols), nil
}

// Result is one codec's speed, in 10^9 bytes of the tensor a second.
type Result struct {
	Codec      string  `json:"codec"`
	Kernel     string  `json:"kernel"`
	Values     int     `json:"values"`
	EncodeGBps float64 `json:"encode_gbps"`
	DecodeGBps float64 `json:"decode_gbps"`
	CopyGBps   float64 `json:"copy_gbps"`
	RelError   float64 `json:"rel_error"` // Of what was timed: error norm over signal norm.
}

// Fastest is the shortest time in seconds that each job took. The jobs take
// turns, so that they meet the same load on the machine, and each turn repeats
// a short job for long enough to time it in cache.
func Fastest(ctx context.Context, jobs ...func() error) ([]float64, error) {
	const turns, turnLength = 7, 5 * time.Millisecond
	best := make([]float64, len(jobs))
	for range turns {
		for i, job := range jobs {
			runs, start := 0, time.Now()
			for batch := 1; runs == 0 || time.Since(start) < turnLength; batch *= 2 {
				for range batch {
					if err := job(); err != nil {
						return nil, err
					}
				}
				runs += batch
			}
			seconds := time.Since(start).Seconds() / float64(runs)
			best[i] = min(cmp.Or(best[i], seconds), seconds)
			if err := ctx.Err(); err != nil {
				return nil, err
			}
		}
	}
	return best, nil
}
