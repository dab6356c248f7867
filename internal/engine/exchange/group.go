// Package exchange runs collectives for a Go group: it has each call planned,
// checks that all ranks make the same one, and moves its rounds. Packages all2all
// and all2all/device are its two public interfaces, and differ only in the Engine
// that they supply.
package exchange

import (
	"cmp"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mxcomm/mxcomm/internal/engine/peer/shm"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/transport"
)

// defaultTimeout leaves room for a rank that writes a checkpoint or evaluates
// while the others wait.
const defaultTimeout = 5 * time.Minute

// Group is one rank's state in a fixed set of ranks.
type Group struct {
	link       transport.Transport
	shared     *shm.Link // nil if this rank shares memory with no other
	rank, size int
	timeout    time.Duration
	log        *slog.Logger

	// busy is set while a call runs; that call owns seq and known.
	busy  atomic.Bool
	seq   uint64
	known map[uint64]string // see Call.announce

	bases baseCache

	mu       sync.Mutex // guards the fields below
	resolver Resolver
	locator  Locator
	policies map[policyKey]plan.Policy
	domains  map[string]*plan.Domains // by route
	closers  []func() error
	counts   Counts
}

// Counts are a rank's totals over its finished collectives.
type Counts struct {
	Calls                             int64
	RawBytes, EncodedBytes, WireBytes int64
	Time                              time.Duration
	Kernel                            string
	BetweenBytes, StockBetweenBytes   int64
	Route                             string
	UncachedBytes                     int64
}

// New returns a group that owns link. Zero arguments take their defaults.
func New(link transport.Transport, timeout time.Duration, log *slog.Logger) *Group {
	return &Group{
		link: link, rank: link.Rank(), size: link.Size(),
		timeout:  cmp.Or(timeout, defaultTimeout),
		log:      cmp.Or(log, slog.New(slog.DiscardHandler)),
		known:    map[uint64]string{},
		policies: map[policyKey]plan.Policy{},
		domains:  map[string]*plan.Domains{},
	}
}

// Link is the group's transport.
func (g *Group) Link() transport.Transport { return g.link }

// Timeout bounds each call.
func (g *Group) Timeout() time.Duration { return g.timeout }

// Counts may be read while a call runs.
func (g *Group) Counts() Counts {
	g.mu.Lock()
	defer g.mu.Unlock()
	counts := g.counts
	counts.WireBytes += g.link.WireBytes()
	return counts
}

// CountWire adds bytes that an engine sent by other means than the transport.
func (g *Group) CountWire(bytes int) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.counts.WireBytes += int64(bytes)
}

// OnClose has Close run f while the transport is still open.
func (g *Group) OnClose(f func() error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.closers = append(g.closers, f)
}

// Close frees the group, and returns the first error in doing so.
func (g *Group) Close() error {
	g.mu.Lock()
	closers := g.closers
	g.closers = nil
	g.mu.Unlock()
	var first error
	for _, f := range append(closers, g.link.Close, g.shared.Close, g.bases.close) {
		first = cmp.Or(first, f())
	}
	return first
}

// Abort ends the group because of an error on this rank, and returns the group's failure.
// The transport tells the other ranks, which would otherwise wait for this one.
func (g *Group) Abort(what string, err error) error {
	return g.fail(transport.Aborted, g.rank, what+": "+err.Error())
}

func (g *Group) fail(kind transport.Kind, rank int, detail string) error {
	return g.link.Fail(transport.Error{Kind: kind, Rank: rank, Reporter: g.rank, Detail: detail})
}
