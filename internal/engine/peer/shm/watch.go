package shm

import (
	"fmt"
	"time"
)

// livenessInterval is how often a sleeping rank checks that its peer is alive.
const livenessInterval = 20 * time.Millisecond

// Watch implements the waits of a Caller, for a group with no other way to notice a lost rank.
type Watch struct {
	Link *Link
	// Timeout bounds each wait.
	Timeout time.Duration
}

// LostError says that a peer has gone, or has not answered in time.
type LostError struct {
	Peer   int
	Detail string
}

func (e *LostError) Error() string { return e.Detail }

// BeforeWait implements Caller.
func (Watch) BeforeWait(int, Wait) error { return nil }

// Sleep implements Caller.
func (w Watch) Sleep(rank int, what Wait) error {
	l, start := w.Link, time.Now()
	member, _ := l.Member(rank)
	for waiting := &l.states[l.own].waiting; ; {
		// A peer may do its part and then leave, so its part is looked at last.
		var fault string
		switch lock := l.pairs[member].lock; {
		case l.states[member].gone.Load() != 0:
			fault = fmt.Sprintf("the shared memory was given up by peer %d, which did not %v", rank, what)
		case lock >= 0 && !locked(l.file, lock):
			fault = fmt.Sprintf("the shared memory was closed by peer %d, which did not %v", rank, what)
		case time.Since(start) > w.Timeout:
			fault = fmt.Sprintf("Timed out waiting %v for peer %d to %v", w.Timeout, rank, what)
		}
		state := waiting.Load()
		if state == 0 {
			return nil
		}
		if fault != "" {
			return &LostError{rank, fault}
		}
		futexWait(waiting, state, livenessInterval)
	}
}

// Wake implements Caller.
func (w Watch) Wake(rank int) error {
	member, _ := w.Link.Member(rank)
	futexWake(&w.Link.states[member].waiting)
	return nil
}

// HangUp ends the peers' waits for this rank. It may run beside a call, but not beside Close.
func (l *Link) HangUp() { l.states[l.own].gone.Store(1) }
