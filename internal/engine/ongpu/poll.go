package ongpu

import (
	"context"
	"runtime"
	"time"

	"github.com/mxcomm/mxcomm/internal/gpu/driver"
	"github.com/mxcomm/mxcomm/transport"
)

// poll asks until done says yes, ctx ends or link, if any, fails. The driver's
// own waits take no deadline. It spins at first, since most waits are shorter
// than the shortest sleep, and then sleeps for a small part of the time so far.
func poll(ctx context.Context, link transport.Transport, done func() (bool, error)) error {
	const spin, longestSleep = 2 * time.Millisecond, 5 * time.Millisecond
	for start := time.Now(); ; {
		if ok, err := done(); ok || err != nil {
			return err
		}
		if link != nil && link.Err() != nil {
			return link.Err()
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		if waited := time.Since(start); waited < spin {
			runtime.Gosched()
		} else {
			time.Sleep(min(waited/32, longestSleep))
		}
	}
}

// await waits for an event while the group works.
func (g *Group) await(ctx context.Context, e driver.Event) error {
	return poll(ctx, g.core.Link(), func() (bool, error) { return g.context.QueryEvent(e) })
}
