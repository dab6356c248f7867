package exchange

import (
	"context"

	"github.com/mxcomm/mxcomm/internal/engine/kernels"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
)

// Engine is what differs between host and device buffers.
type Engine interface {
	// Fit sets what a plan must know of the engine's link and kernels.
	Fit(*plan.Params)
	// Run takes the plan's steps, over c.Transport or after c.Agree.
	Run(c *Call, p *plan.Plan, m *kernels.Memory) error
	// Route is empty if Run uses c.Transport, and otherwise says what
	// it uses. Ranks must agree on it.
	Route() string
	// Kernel names the codec kernels.
	Kernel() string
	// Wait returns when the work that Run left running has finished.
	Wait(ctx context.Context) error
	// Scratch returns float32 memory that is good until it is next called.
	Scratch(values int) (kernels.Buffer, error)
	// Place returns r's values in the engine's memory.
	Place(r *Residual) (kernels.Buffer, error)
}

// Settings are the options of a collective.
type Settings struct {
	Codec, BackwardCodec string // empty for the default
	Mean                 bool
	Feedback             *Feedback
	Key                  string // of the parameter in Feedback
}

// Apply collects options.
func Apply[Option ~func(*Settings)](options []Option) Settings {
	var s Settings
	for _, option := range options {
		option(&s)
	}
	return s
}
