package driver

import "errors"

// Chain keeps work in order that shares memory and may be put on any stream. Work
// in a graph follows only that graph's: whoever replays it orders the replays.
type Chain struct {
	context *Context
	// Last follows all work outside graphs.
	Last Event
	// captured follows the work in the graph that was last seen being captured.
	captured Event
	graph    uint64
}

// NewChain returns an empty chain.
func (c *Context) NewChain() (_ *Chain, err error) {
	ch := &Chain{context: c}
	if ch.Last, err = c.NewEvent(); err != nil {
		return nil, err
	}
	if ch.captured, err = c.NewEvent(); err != nil {
		return nil, errors.Join(err, c.DestroyEvent(ch.Last))
	}
	return ch, nil
}

// Follow holds s back until the chain's work is done, and reports whether s is being captured.
func (ch *Chain) Follow(s Stream) (capturing bool, err error) {
	graph, err := ch.context.Capture(s)
	switch {
	case err != nil:
		return false, err
	case graph == 0:
		return false, ch.context.StreamWait(s, ch.Last)
	case graph == ch.graph:
		return true, ch.context.StreamWait(s, ch.captured)
	}
	ch.graph = graph
	return true, ch.Extend(s, true)
}

// Extend adds the work that s has been given since Follow, which said whether it is capturing.
func (ch *Chain) Extend(s Stream, capturing bool) error {
	if capturing {
		return ch.context.Record(s, ch.captured)
	}
	return ch.context.Record(s, ch.Last)
}

// Wait returns when the work outside graphs is done.
func (ch *Chain) Wait() error {
	return ch.context.BesideCapture(func() error { return ch.context.SynchronizeEvent(ch.Last) })
}

// Close frees the chain's events.
func (ch *Chain) Close() error {
	return errors.Join(ch.context.DestroyEvent(ch.Last), ch.context.DestroyEvent(ch.captured))
}
