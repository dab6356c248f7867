package shm

import (
	"fmt"
	"time"
)

// lookTime is how often a sleeping rank looks whether its peer lives.
const lookTime = 20 * time.Millisecond

// Watch is the waiting half of a Party, for a group with no other way to watch its ranks.
type Watch struct {
	Link *Link
	// Timeout bounds each wait.
	Timeout time.Duration
}

// LostError is a wait that a Watch has ended.
type LostError struct {
	Peer   int
	Detail string
}

func (e *LostError) Error() string { return e.Detail }

// Busy implements Party.
func (Watch) Busy(int, Wait) error { return nil }

// Sleep implements Party.
func (w Watch) Sleep(rank int, what Wait) error {
	l, start := w.Link, time.Now()
	member, _ := l.Member(rank)
	for waiting := &l.desks[l.own].waiting; ; {
		// A peer may do its part and then leave, so its part is looked at last.
		var fault string
		switch lock := l.pairs[member].lock; {
		case l.desks[member].gone.Load() != 0:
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
		nap(waiting, state, lookTime)
	}
}

// Wake implements Party.
func (w Watch) Wake(rank int) error {
	member, _ := w.Link.Member(rank)
	rouse(&w.Link.desks[member].waiting)
	return nil
}

// HangUp ends the peers' waits for this rank. It may run beside a call, but not beside Close.
func (l *Link) HangUp() { l.desks[l.own].gone.Store(1) }
