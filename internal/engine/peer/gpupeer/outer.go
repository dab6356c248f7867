package gpupeer

import (
	"cmp"

	"github.com/mxcomm/mxcomm/internal/engine/peer"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
)

// gatedOuter wraps the link between domains, and puts gates around its rounds.
type gatedOuter struct {
	medium    *Medium
	outer     peer.Outer
	workspace uintptr
}

// Start first enqueues a gate that fills the round's messages with NaN if peer memory
// has failed. Their receivers are in other domains, and get no failure notice.
func (g gatedOuter) Start(r *plan.Round) error {
	if len(r.Send)+len(r.Recv) == 0 {
		return nil
	}
	start, end := 0, 0
	for i, m := range r.Send {
		if end = max(end, m.At+m.Bytes); i == 0 || m.At < start {
			start = m.At
		}
	}
	if err := g.medium.fillWithNaNIfFailed(g.workspace+uintptr(start), end-start); err != nil {
		return err
	}
	return g.outer.Start(r)
}

// Await first enqueues the pending signals, so that the members do not wait for the network too.
func (g gatedOuter) Await(r *plan.Round) error {
	if len(r.Send)+len(r.Recv) == 0 {
		return nil
	}
	return cmp.Or(g.medium.flush(), g.outer.Await(r))
}
