package exchange

import (
	"context"
	"time"
)

// Engine is what differs between host and device buffers.
type Engine interface {
	// Move carries out the transfer, with c.Pipeline or after c.Agree.
	Move(c *Call, t Transfer) error
	// Route is empty if Move uses c.Pipeline, and otherwise says what it uses.
	// Ranks must agree on it.
	Route() string
	// Kernel names the codec kernels.
	Kernel() string
	// Wait returns when the work that Move left running has finished.
	Wait(ctx context.Context) error
	// Scratch returns float32 memory that is good until it is next called.
	Scratch(values int) (Buffer, error)
	// Place returns r's values in the engine's memory.
	Place(r *Residual) (Buffer, error)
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

// move runs one transfer as the group's next call.
func (g *Group) move(ctx context.Context, e Engine, t Transfer) error {
	return g.run(ctx, t.Op, func(c *Call) error {
		if err := t.check(g.rank); err != nil {
			return err
		}
		if err := e.Move(c, t); err != nil {
			return err
		}
		g.count(t.Op, e.Kernel(), time.Since(c.start))
		return nil
	})
}

func (g *Group) count(op *Op, kernel string, took time.Duration) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.counts.Calls++
	g.counts.Time += took
	g.counts.Kernel = kernel
	for peer, leg := range op.Send {
		if peer != g.rank {
			g.counts.RawBytes += 4 * int64(leg.values())
			g.counts.EncodedBytes += int64(leg.Bytes())
		}
	}
}
