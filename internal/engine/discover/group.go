package discover

import (
	"cmp"
	"context"
	"log/slog"
	"os"
	"slices"

	"github.com/mxcomm/mxcomm/compress/gpu"
	"github.com/mxcomm/mxcomm/internal/engine/auto"
	"github.com/mxcomm/mxcomm/internal/engine/exchange"
	"github.com/mxcomm/mxcomm/internal/engine/kernels"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/internal/engine/survey"
	"github.com/mxcomm/mxcomm/topology"
)

// Attach teaches a group the names auto and fp8.
func Attach(g *exchange.Group, r *auto.Resolver) {
	g.SetResolver(func(ctx context.Context, e exchange.Engine, name string) (plan.Policy, error) {
		return r.Resolve(ctx, Ranks(g, e), name)
	})
}

// Locator finds a group's domains, given the label that this rank states, if any.
func Locator(g *exchange.Group, stated string, log *slog.Logger) exchange.Locator {
	return func(ctx context.Context, e exchange.Engine) (*plan.Domains, error) {
		place := auto.Place{Stated: stated, OnGPU: e.Route() != ""}
		if place.OnGPU {
			place.HostLabel = os.Getenv("NCCL_HOSTID")
		}
		return auto.Domains(ctx, Ranks(g, e), place, log)
	}
}

// Ranks returns a Go group as the buffers of one engine see it.
func Ranks(g *exchange.Group, e exchange.Engine) auto.Ranks { return &ranks{g: g, e: e} }

type ranks struct {
	g      *exchange.Group
	e      exchange.Engine
	memory kernels.Buffer
}

// A deviceEngine works on GPU buffers.
type deviceEngine interface{ Device() *gpu.Device }

func (r *ranks) Rank() int    { return r.g.Link().Rank() }
func (r *ranks) Size() int    { return r.g.Link().Size() }
func (r *ranks) Kind() string { return r.e.Kernel() + " " + r.e.Route() }

// Share leaves an error to the caller, who ends the group with it.
func (r *ranks) Share(ctx context.Context, data []byte, err error) ([][]byte, error) {
	if err != nil {
		return nil, err
	}
	all := make([][]byte, r.Size())
	for {
		piece := data[:min(exchange.MaxShare, len(data))]
		pieces, err := r.g.Share(ctx, piece)
		if err != nil {
			return nil, err
		}
		for rank := range all {
			all[rank] = append(all[rank], pieces[rank]...)
		}
		if data = data[len(piece):]; !slices.ContainsFunc(pieces, func(p []byte) bool { return len(p) == exchange.MaxShare }) {
			return all, nil
		}
	}
}

// Describe puts the rank on its GPU if its bytes leave from there. Without a route
// of its own, an engine sends them from host memory, as host buffers go.
func (r *ranks) Describe() (*topology.Job, error) {
	part, err := Host()
	if d, ok := r.e.(deviceEngine); err == nil && ok && r.e.Route() != "" {
		err = UseDevice(part, d.Device().Platform(), d.Device().Index())
	}
	if err == nil {
		part.Ranks[0].Route = cmp.Or(r.e.Route(), r.g.Route())
	}
	return part, err
}

func (r *ranks) TimeCodecs(ctx context.Context, codecs []topology.Codec) error {
	if d, ok := r.e.(deviceEngine); ok {
		return survey.TimeGPU(ctx, d.Device(), codecs)
	}
	return survey.TimeCPU(ctx, codecs)
}

func (r *ranks) Exchange(ctx context.Context, values []int) (err error) {
	if r.memory.Len == 0 {
		if r.memory, err = r.e.Scratch(2 * auto.MostValues); err != nil {
			return err
		}
	}
	total := 0
	for _, n := range values {
		total += n
	}
	dst, src := r.memory.Slice(auto.MostValues, total), r.memory.Slice(0, total)
	if err := r.g.AllToAll(ctx, r.e, dst, src, exchange.Splits{Send: values, Recv: values}, exchange.Settings{Codec: "none"}); err != nil {
		return err
	}
	return r.e.Wait(ctx)
}
