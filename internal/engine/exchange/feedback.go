package exchange

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"sync"
)

// Feedback holds what rounding has left out so far; see all2all.Feedback.
type Feedback struct {
	mu        sync.Mutex
	scale     float32 // 0 means 1
	residuals map[string]*Residual
}

// Residual is the rounding error of one tensor, indexed like the tensor.
type Residual struct {
	// Values are stale while Away is set.
	Values []float32
	// Away is the copy in a device's memory, if an engine has made one.
	Away Away

	scale       float32 // the loss scale that Values are in
	rank, ranks int
}

// Away is a Residual's copy in device memory.
type Away interface {
	// Fetch waits for the work that updates the copy, and reads it.
	Fetch(dst []float32) error
	Free() error
}

// Recall brings r back to host memory.
func (r *Residual) Recall() error {
	away := r.Away
	if away == nil {
		return nil
	}
	if err := away.Fetch(r.Values); err != nil {
		return err
	}
	r.Away = nil
	return away.Free()
}

// SetLossScale sets the scale of the tensors that come next.
func (f *Feedback) SetLossScale(scale float32) error {
	if !(scale > 0 && scale <= math.MaxFloat32) {
		return fmt.Errorf("error feedback: the loss scale is %v, not a positive finite number", scale)
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.scale = scale
	return nil
}

// feed runs t with the error feedback that s asks for, and then next, if any,
// with the same residual.
func (g *Group) feed(ctx context.Context, e Engine, t Transfer, s Settings, next func(residual Buffer) error) error {
	if f := s.Feedback; f != nil {
		f.mu.Lock()
		defer f.mu.Unlock()
		r, err := f.residual(s.Key, t.Src.Len, g)
		if err == nil {
			t.Residual, err = e.Place(r)
		}
		if err != nil {
			return g.Abort(t.name, err)
		}
		scale := cmp.Or(f.scale, 1)
		t.ResidualFactor, r.scale = scale/r.scale, scale
	}
	if err := g.move(ctx, e, t); err != nil || next == nil {
		return err
	}
	return next(t.Residual)
}

func (f *Feedback) residual(key string, values int, g *Group) (*Residual, error) {
	r := f.residuals[key]
	switch {
	case r == nil:
		r = &Residual{Values: make([]float32, values), scale: 1, rank: g.rank, ranks: g.size}
		if f.residuals == nil {
			f.residuals = map[string]*Residual{}
		}
		f.residuals[key] = r
	case r.rank != g.rank || r.ranks != g.size:
		return nil, fmt.Errorf("the error feedback of %q belongs to rank %d of %d, and this is rank %d of %d", key, r.rank, r.ranks, g.rank, g.size)
	case len(r.Values) != values:
		return nil, fmt.Errorf("the error feedback of %q has %d values, and this call needs %d", key, len(r.Values), values)
	}
	return r, nil
}
