// Package ongpu is the exchange.Engine of GPU buffers, behind package all2all/device.
package ongpu

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/mxcomm/mxcomm/compress/gpu"
	"github.com/mxcomm/mxcomm/internal/engine/exchange"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/internal/gpu/driver"
)

// closeTimeout bounds each wait of closing.
const closeTimeout = 5 * time.Second

// Group is what the calls of one exchange.Group share on one GPU.
type Group struct {
	core    *exchange.Group
	device  *gpu.Device
	context *driver.Context
	route   route

	// mu is held while a call uses the fields below, and the route.
	mu     sync.Mutex
	closed bool
	// calls keeps the calls in order, because those on different streams share buffers.
	calls     *driver.Chain
	workspace block
	scratch   block
	residuals map[*exchange.Residual]*residual
}

// route moves the rounds of a plan.
type route interface {
	// open leaves nothing to free if it fails.
	open(ctx context.Context) error
	name() string
	// link describes the route's rounds to the planner.
	link() plan.Link
	run(c *exchange.Call, p *plan.Plan, w work) error
	// capturable reports whether a graph can capture run.
	capturable() bool
	// check returns the group's failure. It first ends the group if finished work on the GPU has failed.
	check() error
	// stop ends any work on the device that waits for other ranks. It precedes free.
	stop() error
	free() error
}

// Route mirrors the Route of package all2all/device.
type Route int

// The routes.
const (
	Staged Route = iota
	NCCL
	Peer
)

// New adds d to g, which frees it on closing. Unless the route is Staged, every rank calls it together.
func New(ctx context.Context, g *exchange.Group, d *gpu.Device, r Route) (*Group, error) {
	group := &Group{core: g, device: d, residuals: map[*exchange.Residual]*residual{}}
	group.route = map[Route]route{Staged: &staged{Group: group}, NCCL: &direct{Group: group}, Peer: &mapped{Group: group}}[r]
	if group.route == nil {
		return nil, g.Abort("preparing the GPU", fmt.Errorf("unknown route %d", r))
	}
	if err := group.open(ctx); err != nil {
		return nil, g.Abort("preparing the GPU", err)
	}
	g.OnClose(group.close)
	return group, nil
}

// Core is the group that g was added to.
func (g *Group) Core() *exchange.Group { return g.core }

// Engine runs calls on a stream.
func (g *Group) Engine(s gpu.Stream) exchange.Engine { return engine{g, s} }

func (g *Group) open(ctx context.Context) (err error) {
	if g.context, err = driver.Open(g.device.Platform(), g.device.Index()); err != nil {
		return err
	}
	if g.calls, err = g.context.NewChain(); err != nil {
		return errors.Join(err, g.context.Close())
	}
	if err := g.route.open(ctx); err != nil {
		return errors.Join(err, g.workspace.free(g.context), g.calls.Close(), g.context.Close())
	}
	return nil
}

// Wait returns when every call so far has finished on the GPU, or with the
// error that ended the group.
func (g *Group) Wait(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, g.core.Timeout()+2*explainTime) // A call's own deadline gives a better error, so it must come first.
	defer cancel()
	return g.whileOpen(func() error {
		if err := g.await(ctx, g.calls.Last); err != nil {
			return g.core.AbortAfterWait("waiting for the GPU", err)
		}
		// An aborted transfer finishes too, but the group fails before it does.
		return g.route.check()
	})
}

// whileOpen runs f under the group's lock, unless the group is closed.
func (g *Group) whileOpen(f func() error) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed {
		return g.core.Abort("whileOpen the GPU", errors.New("the group is closed"))
	}
	return f()
}

func (g *Group) close() error {
	if !g.mu.TryLock() {
		_ = g.core.Abort("closing", errors.New("a call was in progress")) // that call reports it
		g.mu.Lock()
	}
	// No call uses the group from here on. The lock must be released even so: a call that is
	// about to start may hold the lock of a residual, and needs this one to see that it is too late.
	g.closed = true
	g.mu.Unlock()
	var unfinished error
	if err := g.drain(); err != nil && g.core.Link().Err() == nil {
		unfinished = g.core.Abort("closing", fmt.Errorf("calls were still running on the GPU: %w", err))
	}
	stopped := g.route.stop()
	if err := g.drain(); err != nil {
		// Freeing would wait for the device, perhaps for good.
		return errors.Join(unfinished, stopped, fmt.Errorf("the GPU is still busy, so the group's memory stays allocated: %w", err))
	}
	errs := []error{unfinished, stopped, g.route.free(), g.workspace.free(g.context), g.scratch.free(g.context)}
	for r, here := range g.residuals {
		errs = append(errs, r.Evict(here))
	}
	return errors.Join(append(errs, g.calls.Close(), g.context.Close())...)
}

// drain waits a bounded time for all calls, even those of a failed group.
func (g *Group) drain() error {
	ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
	defer cancel()
	return poll(ctx, nil, func() (bool, error) { return g.context.QueryEvent(g.calls.Last) })
}
