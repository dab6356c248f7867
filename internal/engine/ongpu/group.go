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
	// last follows all work so far. Each call starts behind it, because calls on
	// different streams share buffers.
	last      driver.Event
	workspace block
	scratch   block
	residuals map[*exchange.Residual]*residual
}

// route moves the rounds of a plan.
type route interface {
	name() string
	link() plan.Link
	run(c *exchange.Call, p *plan.Plan, w work) error
	// stop ends work on the device that waits for other ranks, and free follows.
	stop() error
	free() error
}

// New adds d to g, which frees it on closing. With overNCCL set every rank calls it together.
func New(ctx context.Context, g *exchange.Group, d *gpu.Device, overNCCL bool) (*Group, error) {
	group := &Group{core: g, device: d, residuals: map[*exchange.Residual]*residual{}}
	if err := group.open(ctx, overNCCL); err != nil {
		return nil, g.Abort("preparing the GPU", err)
	}
	g.OnClose(group.close)
	return group, nil
}

// Core is the group that g was added to.
func (g *Group) Core() *exchange.Group { return g.core }

// Engine runs calls on a stream.
func (g *Group) Engine(s gpu.Stream) exchange.Engine { return engine{g, s} }

func (g *Group) open(ctx context.Context, overNCCL bool) (err error) {
	if g.context, err = driver.Open(g.device.Platform(), g.device.Index()); err != nil {
		return err
	}
	if g.last, err = g.context.NewEvent(); err != nil {
		return errors.Join(err, g.context.Close())
	}
	if g.route = (&staged{Group: g}); overNCCL {
		g.route, err = newDirect(ctx, g)
	}
	if err != nil {
		return errors.Join(err, g.workspace.free(g.context), g.context.DestroyEvent(g.last), g.context.Close())
	}
	return nil
}

// Wait returns when every call so far has finished on the GPU, or with the
// error that ended the group.
func (g *Group) Wait(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, g.core.Timeout()+2*explainTime) // the calls' own deadlines say more
	defer cancel()
	return g.using(func() error {
		if err := g.await(ctx, g.last); err != nil {
			return g.core.Settle("waiting for the GPU", err)
		}
		// An aborted transfer finishes too, but the group fails before it does.
		return g.core.Link().Err()
	})
}

func (g *Group) using(f func() error) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed {
		return g.core.Abort("using the GPU", errors.New("the group is closed"))
	}
	return f()
}

func (g *Group) close() error {
	if !g.mu.TryLock() {
		_ = g.core.Abort("closing", errors.New("a call was in progress")) // that call reports it
		g.mu.Lock()
	}
	// No call uses the group from here on. One that is about to may hold the lock
	// of a residual, and must get this one to learn so.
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
	return errors.Join(append(errs, g.context.DestroyEvent(g.last), g.context.Close())...)
}

// drain waits a bounded time for all calls, even those of a failed group.
func (g *Group) drain() error {
	ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
	defer cancel()
	return poll(ctx, nil, func() (bool, error) { return g.context.QueryEvent(g.last) })
}
