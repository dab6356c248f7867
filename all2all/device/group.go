// Package device has the collectives of package all2all for tensors in GPU
// memory, in float32, bfloat16 or float16. They give the same bits. Tensors are
// encoded and decoded on the GPU, and only compressed bytes leave it.
//
// A call takes its place on the caller's stream and may return before its work
// is done, so keep both tensors until then. Use a result only once [Group.Wait]
// has returned nil: after a failure the stream runs on, over bytes that never
// arrived. Calls wait on the host for every rank to make the same call, and so
// cannot be captured in a graph.
package device

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/compress/gpu"
	"github.com/mxcomm/mxcomm/internal/engine/exchange"
	"github.com/mxcomm/mxcomm/internal/gpu/driver"
)

// Route is the way that compressed bytes take between ranks.
type Route int

const (
	// Staged copies them through pinned host memory and the group's transport.
	// It needs no other library, and peers may use host buffers or another
	// vendor's GPUs. A call holds its goroutine until the last chunk has arrived.
	Staged Route = iota
	// NCCL moves them from GPU to GPU, with RCCL on AMD. A call only enqueues.
	// All ranks must take this route, each with a GPU of its own.
	NCCL
)

// closeTimeout bounds each wait of closing.
const closeTimeout = 5 * time.Second

// Group runs collectives on one GPU. It shares the order of calls, the Stats and
// the failure of the all2all.Group that it was made from, and closing that one
// frees it. Keep the gpu.Device open until then.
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
	scratch   block
	residuals map[*exchange.Residual]bool
}

// route moves the transfers of one Route.
type route interface {
	name() string
	move(c *exchange.Call, w work) error
	// stop ends work on the device that waits for other ranks, and free follows.
	stop() error
	free() error
}

// NewGroup adds d to g. With the NCCL route every rank calls it together.
func NewGroup(ctx context.Context, g *all2all.Group, d *gpu.Device, r Route) (*Group, error) {
	group := &Group{core: (*exchange.Group)(g), device: d, residuals: map[*exchange.Residual]bool{}}
	if err := group.open(ctx, r); err != nil {
		return nil, group.core.Abort("preparing the GPU", err)
	}
	group.core.OnClose(group.close)
	return group, nil
}

func (g *Group) open(ctx context.Context, r Route) (err error) {
	if g.context, err = driver.Open(g.device.Platform(), g.device.Index()); err != nil {
		return err
	}
	if g.last, err = g.context.NewEvent(); err != nil {
		return errors.Join(err, g.context.Close())
	}
	switch r {
	case Staged:
		g.route = &staged{Group: g}
	case NCCL:
		g.route, err = newDirect(ctx, g)
	default:
		err = fmt.Errorf("unknown route %d", r)
	}
	if err != nil {
		return errors.Join(err, g.context.DestroyEvent(g.last), g.context.Close())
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
	defer g.mu.Unlock()
	g.closed = true
	var unfinished error
	if err := g.drain(); err != nil && g.core.Link().Err() == nil {
		unfinished = g.core.Abort("closing", fmt.Errorf("calls were still running on the GPU: %w", err))
	}
	stopped := g.route.stop()
	if err := g.drain(); err != nil {
		// Freeing would wait for the device, perhaps for good.
		return errors.Join(unfinished, stopped, fmt.Errorf("the GPU is still busy, so the group's memory stays allocated: %w", err))
	}
	errs := []error{unfinished, stopped, g.route.free(), g.scratch.free(g.context)}
	for r := range g.residuals {
		errs = append(errs, r.Recall())
	}
	return errors.Join(append(errs, g.context.DestroyEvent(g.last), g.context.Close())...)
}

// drain waits a bounded time for all calls, even those of a failed group.
func (g *Group) drain() error {
	ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
	defer cancel()
	return poll(ctx, nil, func() (bool, error) { return g.context.QueryEvent(g.last) })
}
