package gpupeer

import (
	"cmp"

	"github.com/mxcomm/mxcomm/internal/engine/peer"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
)

// between fits the link between domains into a call's stream.
type between struct {
	call      *Call
	outer     peer.Outer
	workspace uintptr
}

// Start turns the round's messages into NaN if the link has failed, since their receivers cannot know.
func (b between) Start(r *plan.Round) error {
	if len(r.Send)+len(r.Recv) == 0 {
		return nil
	}
	start, end := 0, 0
	for i, m := range r.Send {
		if end = max(end, m.At+m.Bytes); i == 0 || m.At < start {
			start = m.At
		}
	}
	if err := b.call.vouch(b.workspace+uintptr(start), end-start); err != nil {
		return err
	}
	return b.outer.Start(r)
}

// Await first tells the members what it can, so that they do not wait for the network too.
func (b between) Await(r *plan.Round) error {
	if len(r.Send)+len(r.Recv) == 0 {
		return nil
	}
	return cmp.Or(b.call.flush(), b.outer.Await(r))
}
