package exchange

import (
	"cmp"
	"fmt"
	"math"
	"sync"

	"github.com/mxcomm/mxcomm/internal/engine/kernels"
)

// Feedback holds what rounding has left out so far; see all2all.Feedback.
type Feedback struct {
	mu        sync.Mutex
	scale     float32 // 0 means 1
	residuals map[string]*Residual
}

// Residual is the rounding error of one tensor, indexed like the tensor. Its
// Feedback's lock guards it.
type Residual struct {
	// Values are stale while OnDevice is set.
	Values   []float32
	OnDevice DeviceCopy

	owner       *Feedback
	scale       float32 // the loss scale that Values are in
	rank, ranks int
}

// DeviceCopy is a Residual's values in the memory of an engine's device.
type DeviceCopy interface {
	// Fetch waits for the work that updates the copy, and reads it.
	Fetch(dst []float32) error
	Free() error
}

// MoveToHost brings r's values back to host memory.
func (r *Residual) MoveToHost() error {
	device := r.OnDevice
	if device == nil {
		return nil
	}
	if err := device.Fetch(r.Values); err != nil {
		return err
	}
	r.OnDevice = nil
	return device.Free()
}

// Evict moves the values to the host outside a call. It does nothing unless they are
// still in the given copy, since another group may have moved them to its own.
func (r *Residual) Evict(from DeviceCopy) error {
	r.owner.mu.Lock()
	defer r.owner.mu.Unlock()
	if r.OnDevice != from {
		return nil
	}
	return r.MoveToHost()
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

// Reset forgets all residuals.
func (f *Feedback) Reset() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.replace(nil)
}

// replace frees the residuals, and takes others. The caller holds f.mu.
func (f *Feedback) replace(residuals map[string]*Residual) error {
	for _, r := range f.residuals {
		if err := r.MoveToHost(); err != nil {
			return err
		}
	}
	f.residuals = residuals
	return nil
}

// attach puts the residual of a key into a call's memory. The caller holds f.mu until the call ends.
func (f *Feedback) attach(key string, g *Group, e Engine, m *kernels.Memory) error {
	r, err := f.residual(key, m.Src.Len, g)
	if err != nil {
		return err
	}
	if m.Residual, err = e.Place(r); err != nil {
		return err
	}
	scale := cmp.Or(f.scale, 1)
	m.ResidualFactor, r.scale = scale/r.scale, scale
	return nil
}

func (f *Feedback) residual(key string, values int, g *Group) (*Residual, error) {
	r := f.residuals[key]
	switch {
	case r == nil:
		r = &Residual{Values: make([]float32, values), owner: f, scale: 1, rank: g.rank, ranks: g.size}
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
