package exchange

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/mxcomm/mxcomm/internal/engine/peer/shm"
	"github.com/mxcomm/mxcomm/transport"
)

// stall is a wait that the call's deadline ended.
type stall struct {
	peer int
	wait shm.Wait
}

func (s stall) Error() string { return "it did not " + s.wait.String() }

// waited turns the error of a wait on peer into a stall if the deadline caused it.
func (c *Call) waited(err error, peer int, w shm.Wait) error {
	if errors.Is(err, context.DeadlineExceeded) && c.g.link.Err() == nil {
		return stall{peer, w}
	}
	return err
}

// settle ends the group over err, and returns the group's first failure.
func (c *Call) settle(err error) error {
	if s, ok := errors.AsType[stall](err); ok {
		return c.g.fail(transport.Timeout, s.peer, fmt.Sprintf("%s: %v within %v", c.op.name, s, time.Since(c.start).Round(time.Millisecond)))
	}
	if e, ok := errors.AsType[*shm.CorruptError](err); ok {
		return c.g.fail(transport.Corrupt, e.Peer, c.op.name+": "+e.Detail)
	}
	return c.g.AbortAfterWait(c.op.name, err)
}

// AbortAfterWait is Abort for the error of a wait, which a context may have ended.
func (g *Group) AbortAfterWait(what string, err error) error {
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		return g.fail(transport.Timeout, g.rank, what+": "+err.Error())
	case errors.Is(err, context.Canceled):
		return g.fail(transport.Canceled, g.rank, what+": "+err.Error())
	}
	return g.Abort(what, err)
}
