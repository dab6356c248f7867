// Package trial runs timed and checked pooled steps, for the commands run and
// bench exchange.
package trial

import (
	"context"
	"errors"
	"math"
	"slices"
	"syscall"
	"time"

	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/engine/exchange"
)

// Spec is a trial. Forward sends each rank's columns of the matrix, and
// backward its rows.
type Spec struct {
	Layout            all2all.Layout
	Forward, Backward string
	// Warmup steps come first, and count neither as time nor as bytes.
	Warmup, Steps int
}

// Tensors are a rank's buffers in host memory. Forward turns Columns into Out,
// and backward turns Rows into Grads.
type Tensors struct {
	Columns, Rows, Out, Grads []float32
}

// Load reads a rank's parts of the matrix.
func Load(m Matrix, l all2all.Layout, rank int) (Tensors, error) {
	cols := Sum(l.Dims)
	t := Tensors{Columns: make([]float32, Sum(l.Batch)*l.Dims[rank]), Rows: make([]float32, l.Batch[rank]*cols)}
	t.Out, t.Grads = make([]float32, len(t.Rows)), make([]float32, len(t.Columns))
	if err := m.Read(t.Columns, 0, Sum(l.Dims[:rank]), l.Dims[rank]); err != nil {
		return Tensors{}, err
	}
	return t, m.Read(t.Rows, Sum(l.Batch[:rank]), 0, cols)
}

// Site is where a trial's tensors live: host memory or a GPU.
type Site interface {
	// Engine runs collectives there.
	Engine() exchange.Engine
	prepare(t Tensors, l all2all.Layout, opts []all2all.Option) (stepper, error)
}

// stepper's calls finish on return.
type stepper interface {
	forward(context.Context) error
	backward(context.Context) error
	// finish leaves the results in the Tensors, and frees the rest.
	finish() error
}

// Run makes the trial's steps on every rank together.
func Run(ctx context.Context, g *all2all.Group, site Site, s Spec, t Tensors) (Result, error) {
	// A value that is never written must show as wrong.
	for _, values := range [][]float32{t.Out, t.Grads} {
		for i := range values {
			values[i] = math.Float32frombits(0xFFFFFFFF)
		}
	}
	steps, err := site.prepare(t, s.Layout, []all2all.Option{all2all.WithCodec(s.Forward), all2all.WithBackwardCodec(s.Backward)})
	if err != nil {
		return Result{}, err
	}
	_, err = timeSteps(ctx, g, steps, s.Warmup)
	var r Result
	if err == nil {
		r, err = timeSteps(ctx, g, steps, s.Steps)
	}
	if err := errors.Join(err, steps.finish()); err != nil {
		return Result{}, err
	}
	var usage syscall.Rusage
	if err := syscall.Getrusage(syscall.RUSAGE_SELF, &usage); err != nil {
		return Result{}, err
	}
	r.ExtraMemory = max(0, usage.Maxrss<<10-8*int64(len(t.Columns)+len(t.Rows)))
	rank, core := g.Rank(), (*exchange.Group)(g)
	forward, backward := core.Resolved(s.Forward, r.Kernel), core.Resolved(s.Backward, r.Kernel)
	r.Forward.Codec, r.Backward.Codec = forward.String(), backward.String()
	row, col, cols, width := 0, 0, Sum(s.Layout.Dims), s.Layout.Dims[rank]
	for peer := range g.Size() {
		rows, dims := s.Layout.Batch[peer], s.Layout.Dims[peer]
		joined := piece{Offset: col, Rows: s.Layout.Batch[rank], Cols: dims, Stride: cols}
		owned := piece{Offset: row * width, Rows: rows, Cols: width, Stride: width}
		err = errors.Join(err,
			r.Forward.check(compress.Codec(forward.Codec(peer, rank, joined.Rows*joined.Cols, joined.Cols)), t.Out, t.Rows, joined),
			r.Backward.check(compress.Codec(backward.Codec(peer, rank, owned.Rows*owned.Cols, owned.Cols)), t.Grads, t.Columns, owned))
		row, col = row+rows, col+dims
	}
	return r, err
}

func timeSteps(ctx context.Context, g *all2all.Group, s stepper, steps int) (Result, error) {
	if steps == 0 {
		return Result{}, nil
	}
	if err := g.Barrier(ctx); err != nil {
		return Result{}, err
	}
	before := g.Stats()
	var forward, backward, both []time.Duration
	for range steps {
		start := time.Now()
		if err := s.forward(ctx); err != nil {
			return Result{}, err
		}
		middle := time.Now()
		if err := s.backward(ctx); err != nil {
			return Result{}, err
		}
		end := time.Now()
		forward, backward, both = append(forward, middle.Sub(start)), append(backward, end.Sub(middle)), append(both, end.Sub(start))
	}
	// Once every rank has its data, all of ours has been written and counted.
	if err := g.Barrier(ctx); err != nil {
		return Result{}, err
	}
	after := g.Stats()
	return Result{
		RawBytes: after.RawBytes - before.RawBytes, EncodedBytes: after.EncodedBytes - before.EncodedBytes,
		WireBytes: after.WireBytes - before.WireBytes, Kernel: after.Kernel,
		Step: median(both), Forward: Pass{Time: median(forward)}, Backward: Pass{Time: median(backward)},
	}, nil
}

func median(times []time.Duration) time.Duration {
	slices.Sort(times)
	return (times[(len(times)-1)/2] + times[len(times)/2]) / 2
}
