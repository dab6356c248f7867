// Package savings measures what codecs save and lose on tensors, and predicts
// what that is worth on a link.
package savings

import (
	"context"
	"math"
	"runtime"

	"golang.org/x/sync/errgroup"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/codec/stream"
	"github.com/mxcomm/mxcomm/internal/raw"
)

// Result is what one codec does to some values.
type Result struct {
	Codec        string `json:"codec"`
	Values       int64  `json:"values"`
	RawBytes     int64  `json:"raw_bytes"` // as stored
	EncodedBytes int64  `json:"encoded_bytes"`
	// The two errors cover the values that are finite before and after.
	RelError  float64 `json:"rel_error"` // norm of the error over norm of the signal
	MaxError  float64 `json:"max_abs_error"`
	Flushed   int64   `json:"flushed_to_zero"`
	NonFinite int64   `json:"nonfinite"`      // NaN or infinite as stored
	Lost      int64   `json:"made_nonfinite"` // by overflow, or by a NaN in the group

	noise, signal float64 // sums of squares
}

// Add makes r cover other's values too.
func (r *Result) Add(other Result) {
	r.Codec = other.Codec
	r.Values += other.Values
	r.RawBytes += other.RawBytes
	r.EncodedBytes += other.EncodedBytes
	r.MaxError = max(r.MaxError, other.MaxError)
	r.Flushed += other.Flushed
	r.NonFinite += other.NonFinite
	r.Lost += other.Lost
	r.noise += other.noise
	r.signal += other.signal
	if r.signal > 0 {
		r.RelError = math.Sqrt(r.noise / r.signal)
	}
}

// Ratio is how many times smaller the encoding is, or 1 for no values.
func (r Result) Ratio() float64 {
	if r.Values == 0 {
		return 1
	}
	return float64(r.RawBytes) / float64(r.EncodedBytes)
}

// compare is the Result of decoding want as got.
func compare(got, want []float32) Result {
	var noise, signal, worst float64
	var flushed, nonFinite, lost int64
	got = got[:len(want)]
	for i, w := range want {
		d := math.Abs(float64(got[i]) - float64(w))
		if !(d <= worst) { // rare, and so the place to look for NaN
			if !(math.Abs(float64(w)) <= math.MaxFloat32) {
				nonFinite++
				continue
			}
			if !(d <= math.MaxFloat64) {
				lost++
				continue
			}
			worst = d
		}
		noise += d * d
		signal += float64(w) * float64(w)
		// On a magnitude m below 2^31, m-1 has its top bit set only for zero.
		// A branch here would be taken at random.
		flushed += int64((math.Float32bits(got[i])&math.MaxInt32 - 1) &^ (math.Float32bits(w)&math.MaxInt32 - 1) >> 31)
	}
	return Result{Values: int64(len(want)), MaxError: worst, Flushed: flushed, NonFinite: nonFinite, Lost: lost, noise: noise, signal: signal}
}

// Matrix is a tensor cut into rows, which groups do not span.
type Matrix struct {
	Source     stream.Source
	Rows, Cols int64
	Bytes      int64 // as stored
	// DType is what the values are decoded to. Its rounding and range count.
	DType compress.DType
}

// Meter runs tensors through codecs, in memory that does not depend on them.
type Meter struct {
	trials   []trial
	values   []float32
	progress func(values int64)
}

// trial is one codec's buffers and running result.
type trial struct {
	codec   compress.Codec
	data    []byte
	narrow  []uint16 // decoded to a 16-bit type
	decoded []float32
	result  Result
}

// NewMeter returns a Meter that reports to progress each time it has done some values.
func NewMeter(codecs []compress.Codec, progress func(values int64)) *Meter {
	m := &Meter{values: make([]float32, stream.Part+1), progress: progress}
	for _, c := range codecs {
		m.trials = append(m.trials, trial{
			codec: c, data: make([]byte, c.Size(1, stream.Part+1)),
			narrow: make([]uint16, stream.Part+1), decoded: make([]float32, stream.Part+1),
		})
	}
	return m
}

// Measure returns a Result for each codec.
func (m *Meter) Measure(ctx context.Context, t Matrix) ([]Result, error) {
	var err error
	for i := range m.trials {
		m.trials[i].result = Result{}
	}
	switch {
	case t.Cols > stream.Part:
		err = stream.Parts(ctx, t.Rows, 1, func(row int64, _ int) error { return m.longRow(ctx, t, row) })
	case t.Cols > 0:
		err = stream.Parts(ctx, t.Rows, stream.Part/int(t.Cols), func(row int64, rows int) error {
			return m.block(t, row*t.Cols, rows, int(t.Cols), nil)
		})
	}
	results := make([]Result, len(m.trials))
	for i, trial := range m.trials {
		results[i] = trial.result
		results[i].Codec, results[i].RawBytes = trial.codec.String(), t.Bytes
		results[i].EncodedBytes = int64(trial.codec.Size(int(t.Rows), int(t.Cols)))
	}
	return results, err
}

func (m *Meter) longRow(ctx context.Context, t Matrix, row int64) error {
	var peak *float32
	for _, trial := range m.trials {
		if peak == nil && stream.WholeRows(trial.codec) {
			p, err := stream.Peak(ctx, t.Source, row*t.Cols, t.Cols)
			if err != nil {
				return err
			}
			peak = &p
		}
	}
	return stream.Parts(ctx, t.Cols, stream.Part, func(start int64, cols int) error {
		return m.block(t, row*t.Cols+start, 1, cols, peak)
	})
}

// block measures whole rows or, with a peak, perhaps a part of one.
func (m *Meter) block(src Matrix, offset int64, rows, cols int, peak *float32) error {
	n := rows * cols
	if err := src.Source.ReadAt(m.values[:n], offset); err != nil {
		return err
	}
	if peak != nil {
		m.values[n] = *peak
	}
	var workers errgroup.Group
	workers.SetLimit(runtime.GOMAXPROCS(0))
	for i := range m.trials {
		t, cols := &m.trials[i], cols
		if peak != nil && stream.WholeRows(t.codec) {
			cols++
		}
		workers.Go(func() error {
			if err := t.roundTrip(m.values, src.DType, offset, rows, cols); err != nil {
				return err
			}
			t.result.Add(compare(t.decoded, m.values[:n]))
			return nil
		})
	}
	defer m.progress(int64(n))
	return workers.Wait()
}

// roundTrip takes as many rows at a time as fit, since fill can make narrow
// rows larger than their values.
func (t *trial) roundTrip(values []float32, dtype compress.DType, offset int64, rows, cols int) error {
	dst, cast := compress.Float32s(t.decoded), ""
	switch dtype {
	case compress.Float16:
		dst, cast = compress.Float16s(t.narrow), "fp16"
	case compress.BFloat16:
		dst, cast = compress.BFloat16s(t.narrow), "bf16"
	}
	step := len(t.data) / t.codec.Size(1, cols)
	for row := 0; row < rows; row += step {
		pieces := []compress.Piece{{Offset: row * cols, Rows: min(step, rows-row), Cols: cols, Stride: cols}}
		data := t.data[:t.codec.Size(pieces[0].Rows, cols)]
		if err := stream.EncodePart(t.codec, data, values, pieces, offset); err != nil {
			return err
		}
		if err := t.codec.DecodePieces(dst, data, pieces, compress.DecodeOptions{}); err != nil {
			return err
		}
	}
	if cast == "" {
		return nil
	}
	// The type's own codec widens it exactly.
	return compress.MustParse(cast).Decode(t.decoded[:rows*cols], raw.Bytes(t.narrow[:rows*cols]))
}
