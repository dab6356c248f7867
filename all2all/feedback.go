package all2all

import "github.com/mxcomm/mxcomm/internal/engine/exchange"

// Feedback is one rank's error feedback: for each key, what rounding has left
// out so far. With it, errors cancel over steps instead of adding up. It costs a
// float32 for each value sent. A NaN or infinity is never kept.
//
// The zero value is empty and ready to use. Do not copy it.
type Feedback exchange.Feedback

func (f *Feedback) core() *exchange.Feedback { return (*exchange.Feedback)(f) }

// SetLossScale says by how much the gradients that come next are scaled, so
// that remainders kept under another scale follow. It starts at 1.
func (f *Feedback) SetLossScale(scale float32) error { return f.core().SetLossScale(scale) }

// Reset forgets what has been left out so far. Call it after a step that was
// skipped for an overflow: its other gradients may have been huge, and their
// rounding errors would be added to the next step.
func (f *Feedback) Reset() error { return f.core().Reset() }

// MarshalBinary returns the state as a versioned checkpoint, which every later
// release loads. Each rank saves its own.
func (f *Feedback) MarshalBinary() ([]byte, error) { return f.core().MarshalBinary() }

// UnmarshalBinary replaces the state with a checkpoint's; after an error the
// state is unchanged. Calls refuse a state saved by another rank, or in a group
// of another size.
func (f *Feedback) UnmarshalBinary(data []byte) error { return f.core().UnmarshalBinary(data) }
