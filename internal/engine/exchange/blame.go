package exchange

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/mxcomm/mxcomm/internal/engine/bases"
	"github.com/mxcomm/mxcomm/internal/engine/peer/shm"
	"github.com/mxcomm/mxcomm/transport"
)

// stallError says that the call's deadline passed while it waited for a peer.
type stallError struct {
	peer int
	wait shm.Wait
}

func (s stallError) Error() string { return "it did not " + s.wait.String() }

// blameIfLate turns the error of a wait on peer into a stallError if the deadline caused it.
func (c *Call) blameIfLate(err error, peer int, w shm.Wait) error {
	if errors.Is(err, context.DeadlineExceeded) && c.g.link.Err() == nil {
		return stallError{peer, w}
	}
	return err
}

// abort ends the group because of err, and returns the group's first failure.
func (c *Call) abort(err error) error {
	if s, ok := errors.AsType[stallError](err); ok {
		return c.g.fail(transport.Timeout, s.peer, fmt.Sprintf("%s: %v within %v", c.signature.name, s, time.Since(c.start).Round(time.Millisecond)))
	}
	if e, ok := errors.AsType[*shm.CorruptError](err); ok {
		return c.g.fail(transport.Corrupt, e.Peer, c.signature.name+": "+e.Detail)
	}
	if e, ok := errors.AsType[*bases.DecodeError](err); ok {
		return c.g.fail(transport.Corrupt, e.Rank, c.signature.name+": "+e.Error())
	}
	return c.g.AbortAfterWait(c.signature.name, err)
}

// AbortAfterWait is Abort for the error of a wait. If a context ended the wait, the
// failure is a timeout or a cancellation.
func (g *Group) AbortAfterWait(what string, err error) error {
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		return g.fail(transport.Timeout, g.rank, what+": "+err.Error())
	case errors.Is(err, context.Canceled):
		return g.fail(transport.Canceled, g.rank, what+": "+err.Error())
	}
	return g.Abort(what, err)
}
