package exchange

import (
	"context"
	"time"

	"github.com/mxcomm/mxcomm/compress"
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

// Host is the Engine of buffers in host memory.
type Host struct{}

// Move implements Engine.
func (Host) Move(c *Call, t Transfer) error {
	return c.Pipeline(&hostCoder{
		dst: compress.Float32s(t.Dst.Host), src: compress.Float32s(t.Src.Host),
		options: compress.EncodeOptions{Step: c.Step(), Residual: t.Residual.Host, ResidualFactor: t.ResidualFactor},
	})
}

// Route implements Engine.
func (Host) Route() string { return "" }

// Kernel implements Engine.
func (Host) Kernel() string {
	name, _ := compress.Kernel() // a kernel that cannot run fails the first encode
	return name
}

// Wait implements Engine.
func (Host) Wait(context.Context) error { return nil }

// Scratch implements Engine.
func (Host) Scratch(values int) (Buffer, error) { return HostBuffer(make([]float32, values)), nil }

// Place implements Engine.
func (Host) Place(r *Residual) (Buffer, error) {
	err := r.Recall()
	return HostBuffer(r.Values), err
}

type hostCoder struct {
	dst, src compress.Tensor
	options  compress.EncodeOptions
}

func (h *hostCoder) Encode(_ int, dst []byte, chunk Leg) error {
	return chunk.Codec.EncodePieces(dst, h.src, []compress.Piece{chunk.Piece}, h.options)
}

func (h *hostCoder) Decode(_ int, src []byte, chunk Leg, o compress.DecodeOptions) error {
	return chunk.Codec.DecodePieces(h.dst, src, []compress.Piece{chunk.Piece}, o)
}
