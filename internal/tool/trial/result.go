package trial

import (
	"context"
	"encoding/json"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/mxcomm/mxcomm/all2all"
)

// Result is what a trial measured on one rank or, after Merge, on several.
type Result struct {
	RawBytes, EncodedBytes, WireBytes int64
	// BetweenBytes and StockBetweenBytes are as in all2all.Stats.
	BetweenBytes, StockBetweenBytes int64
	Domains                         int
	Kernel, Route                   string
	// Step is the median time of forward and backward together.
	Step              time.Duration
	Forward, Backward Pass
	// ExtraMemory is a process's peak resident bytes beyond the trial's tensors.
	ExtraMemory int64
}

// Pass is one direction of a trial.
type Pass struct {
	Codec string
	Time  time.Duration // median
	// Noise and Signal are sums of squares, over the values that arrived finite.
	Noise, Signal float64
	// NonFinite values arrived as NaN or infinity. Wrong ones are not what a
	// round trip through the codec gives or, in a reduction, are too far from the
	// exact result or not those of rank 0.
	NonFinite, Wrong int64
}

// RelError is the norm of the error over the norm of the signal.
func (p Pass) RelError() float64 {
	if p.Signal == 0 {
		return 0
	}
	return math.Sqrt(p.Noise / p.Signal)
}

// InsideBytes is the part of EncodedBytes that stayed in its domain.
func (r Result) InsideBytes() int64 { return r.EncodedBytes - r.BetweenBytes }

// Wrong counts the wrong values of both directions.
func (r Result) Wrong() int64 { return r.Forward.Wrong + r.Backward.Wrong }

// Merge adds up ranks' counts, and takes the worst rank's times and memory.
func Merge(ranks []Result) Result {
	total, kernels, routes := ranks[0], []string{ranks[0].Kernel}, []string{ranks[0].Route}
	for _, r := range ranks[1:] {
		total.RawBytes += r.RawBytes
		total.EncodedBytes += r.EncodedBytes
		total.WireBytes += r.WireBytes
		total.BetweenBytes += r.BetweenBytes
		total.StockBetweenBytes += r.StockBetweenBytes
		total.Step = max(total.Step, r.Step)
		total.ExtraMemory = max(total.ExtraMemory, r.ExtraMemory)
		total.Forward.merge(r.Forward)
		total.Backward.merge(r.Backward)
		if !slices.Contains(kernels, r.Kernel) {
			kernels = append(kernels, r.Kernel)
		}
		if !slices.Contains(routes, r.Route) {
			routes = append(routes, r.Route)
		}
	}
	total.Kernel, total.Route = strings.Join(kernels, ", "), strings.Join(routes, ", ")
	return total
}

// Total merges every rank's result, on every rank.
func Total(ctx context.Context, g *all2all.Group, own Result) (Result, error) {
	text, err := json.Marshal(own)
	if err != nil {
		return Result{}, err
	}
	texts, err := g.Share(ctx, text)
	if err != nil {
		return Result{}, err
	}
	ranks := make([]Result, len(texts))
	for rank, text := range texts {
		if err := json.Unmarshal(text, &ranks[rank]); err != nil {
			return Result{}, err
		}
	}
	return Merge(ranks), nil
}

func (p *Pass) merge(q Pass) {
	p.Time = max(p.Time, q.Time)
	p.Noise += q.Noise
	p.Signal += q.Signal
	p.NonFinite += q.NonFinite
	p.Wrong += q.Wrong
}
