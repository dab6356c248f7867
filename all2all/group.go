// Package all2all has compressed collectives for buffers in host memory:
// all-to-all, TorchRec's pooled all-to-all, reductions and broadcast. Get a [Group] from
// mxcomm.Join, or from [NewGroup] with a transport of your choice.
//
// Every rank makes the same calls in the same order, one at a time. A call
// gives the right result, or by its deadline a *transport.Error that names the
// rank at fault; the destination is then undefined, and the group stays failed.
// Only a mistyped codec name is a plain error that leaves the group working.
// Calls finish on return, and keep neither buffer.
//
// Each collective takes float32 slices, and has a twin that ends in Tensor for
// bfloat16 and float16 too. Sums are in float32 whatever the type.
//
// A rank's own data passes through the codec like any other, so results do not
// depend on where a piece was placed.
package all2all

import (
	"context"
	"log/slog"
	"time"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/engine/exchange"
	"github.com/mxcomm/mxcomm/internal/engine/kernels"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/transport"
)

// Config holds the settings of a group. The zero value is ready to use. It holds
// a function, so two cannot be compared with ==.
type Config struct {
	// Timeout bounds each call, waiting for slower ranks included; a context's
	// earlier deadline holds too. The default is 5 minutes.
	Timeout time.Duration
	// Logger gets a line for each call, at debug level. The default is none.
	Logger *slog.Logger
	// Domain labels the ranks that a fast link joins, alike on all ranks. Between
	// domains, reductions send each value once a domain. The default is one domain.
	Domain func(rank int) string
	// CacheBytes caps the bases of the codec delta for the ranks of one domain together. The
	// default is a quarter of the memory that is available at their first use. Below 0 none are kept.
	CacheBytes int64
}

// Group is this rank's place in a fixed set of ranks. Rank, Size, Stats, Err
// and Close may be called from any goroutine at any time.
type Group exchange.Group

// NewGroup returns a group that owns t.
func NewGroup(t transport.Transport, cfg Config) *Group {
	g := exchange.New(t, cfg.Timeout, cfg.Logger)
	g.SetCache(cfg.CacheBytes)
	if cfg.Domain != nil {
		labels := make([]string, t.Size())
		for rank := range labels {
			labels[rank] = cfg.Domain(rank)
		}
		g.SetDomains(plan.NewDomains(labels))
	}
	return (*Group)(g)
}

func (g *Group) core() *exchange.Group { return (*exchange.Group)(g) }

func buffer(t compress.Tensor) kernels.Buffer { return kernels.Host(format.Tensor(t)) }

// Rank is this rank's number, from 0.
func (g *Group) Rank() int { return g.core().Link().Rank() }

// Size is the number of ranks.
func (g *Group) Size() int { return g.core().Link().Size() }

// Domains returns the number of each rank's domain, from 0.
func (g *Group) Domains() []int {
	numbers, domains := make([]int, g.Size()), g.core().Domains("")
	for rank := range numbers {
		numbers[rank] = domains.Of(rank)
	}
	return numbers
}

// Err is nil while the group works, and then the *transport.Error that ended it.
func (g *Group) Err() error { return g.core().Link().Err() }

// Close frees the group and its transport. It takes a bounded time and needs no
// other rank; a call in progress fails.
func (g *Group) Close() error { return g.core().Close() }

// Barrier returns once every rank has called it.
func (g *Group) Barrier(ctx context.Context) error { return g.core().Barrier(ctx, "barrier") }

// Share returns every rank's data exactly, in rank order. It is for settings
// and results: up to 1 MiB a rank, of any length.
func (g *Group) Share(ctx context.Context, data []byte) ([][]byte, error) {
	return g.core().Share(ctx, data)
}
