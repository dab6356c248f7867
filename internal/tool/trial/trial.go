// Package trial runs timed and checked steps of a collective, for the commands
// run and bench exchange.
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
// backward its rows. A reduction has a layout from Shards, and only a forward pass.
type Spec struct {
	Collective        Collective
	Layout            all2all.Layout
	Forward, Backward string
	// Warmup steps come first, and count neither as time nor as bytes.
	Warmup, Steps int
}

// Tensors are a rank's buffers in host memory. Forward turns Columns into Out,
// and backward turns Rows into Grads. A reduction turns Rows into Out.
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
	prepare(t Tensors, s Spec, rank int) (stepper, error)
}

// stepper is a trial that is ready to run.
type stepper struct {
	// passes make up a step. Each finishes on return.
	passes []pass
	// finish leaves the results in the Tensors, and frees the rest.
	finish func() error
}

type pass = func(context.Context) error

func (s Spec) options() []all2all.Option {
	if s.Collective != Pooled {
		return []all2all.Option{all2all.WithCodec(s.Forward)}
	}
	return []all2all.Option{all2all.WithCodec(s.Forward), all2all.WithBackwardCodec(s.Backward)}
}

// Run makes the trial's steps on every rank together.
func Run(ctx context.Context, g *all2all.Group, site Site, s Spec, t Tensors) (Result, error) {
	// A value that is never written must show as wrong.
	for _, values := range [][]float32{t.Out, t.Grads} {
		for i := range values {
			values[i] = math.Float32frombits(0xFFFFFFFF)
		}
	}
	steps, err := site.prepare(t, s, g.Rank())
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
	r.Domains = slices.Max(g.Domains()) + 1
	core := (*exchange.Group)(g)
	forward := core.Resolved(s.Forward, r.Kernel)
	r.Forward.Codec = forward.String()
	if s.Collective != Pooled {
		err = r.Forward.checkReduction(ctx, g, s, t, forward)
		return r, err
	}
	rank, backward := g.Rank(), core.Resolved(s.Backward, r.Kernel)
	r.Backward.Codec = backward.String()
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
	var passes [2][]time.Duration
	var whole []time.Duration
	for range steps {
		var step time.Duration
		for i, pass := range s.passes {
			start := time.Now()
			if err := pass(ctx); err != nil {
				return Result{}, err
			}
			took := time.Since(start)
			passes[i], step = append(passes[i], took), step+took
		}
		whole = append(whole, step)
	}
	// Once every rank has its data, all of ours has been written and counted.
	if err := g.Barrier(ctx); err != nil {
		return Result{}, err
	}
	after := g.Stats()
	return Result{
		RawBytes: after.RawBytes - before.RawBytes, EncodedBytes: after.EncodedBytes - before.EncodedBytes,
		WireBytes: after.WireBytes - before.WireBytes, Kernel: after.Kernel, Route: after.Route,
		BetweenBytes: after.BetweenBytes - before.BetweenBytes, StockBetweenBytes: after.StockBetweenBytes - before.StockBetweenBytes,
		Step: median(whole), Forward: Pass{Time: median(passes[0])}, Backward: Pass{Time: median(passes[1])},
	}, nil
}

func median(times []time.Duration) time.Duration {
	if len(times) == 0 {
		return 0
	}
	slices.Sort(times)
	return (times[(len(times)-1)/2] + times[len(times)/2]) / 2
}
