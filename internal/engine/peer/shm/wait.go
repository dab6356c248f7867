package shm

import (
	"fmt"
	"sync/atomic"
	"time"

	"github.com/mxcomm/mxcomm/internal/engine/peer"
)

// Wait is what a rank is waiting for.
type Wait int

// A rank waits for a peer to take its data, to send more, or to start the call.
const (
	ToSend Wait = iota
	ToReceive
	ToStart
)

func (w Wait) String() string {
	return [...]string{ToSend: "take our data", ToReceive: "send the rest of its data", ToStart: "start the call"}[w]
}

// A wait spins, then blocks on a futex, and at last calls Caller.Sleep, which notices
// failures. It never yields, since any busy process would keep the core for a whole time slice.
const (
	spins = 200
	// spinTime is a few times what it costs to block on a futex and be woken.
	spinTime  = 50 * time.Microsecond
	futexTime = 5 * time.Millisecond

	// asleep is set in memberState.waiting when the peer must use Caller.Wake, and not the futex.
	asleep = 1 << 31
)

// awaitCount waits until a peer's count has a value. Any count but that or one less is corrupt.
func (m *Medium) awaitCount(count *atomic.Uint32, value uint32, cell peer.Mail, w Wait) error {
	for i := 0; i < spins && count.Load() == value-1; i++ {
	}
	if count.Load() == value-1 {
		if err := m.waitUntil(func() bool { return count.Load() != value-1 }, cell, w); err != nil {
			return err
		}
	}
	if found := count.Load(); found != value {
		return &CorruptError{cell.Peer, fmt.Sprintf("it is at step %d of a slot, expected %d", found, value)}
	}
	return nil
}

func (m *Medium) waitUntil(done func() bool, cell peer.Mail, w Wait) error {
	start, waiting, whom := time.Now(), &m.states[m.own].waiting, uint32(cell.Member+1)
	if m.hasCore() {
		for !done() && time.Since(start) < spinTime {
		}
	}
	for !done() && time.Since(start) < futexTime {
		if waiting.Store(whom); !done() {
			futexWait(waiting, whom, futexTime)
		}
		waiting.Store(0)
	}
	m.pairs[cell.Member].waited[min(w, ToReceive)].Add(int64(time.Since(start)))
	for !done() {
		// Once the peer has cleared the word it will call Wake, and Sleep must consume that call.
		if waiting.Store(whom | asleep); done() && waiting.Swap(0) != 0 {
			break
		}
		if err := m.caller.Sleep(cell.Peer, w); err != nil {
			return err
		}
	}
	return nil
}

// hasCore reports whether no other member was on this rank's core when it last waited.
func (m *Medium) hasCore() bool {
	own := core() + 1
	if mine := &m.states[m.own].core; mine.Load() != own {
		mine.Store(own)
	}
	for member := range m.states {
		if member != m.own && m.states[member].core.Load() == own {
			return false
		}
	}
	return true
}

// wake wakes the peers that wait for this rank.
func (m *Medium) wake(mail []peer.Mail) error {
	for _, cell := range mail {
		waiting := &m.states[cell.Member].waiting
		switch state := waiting.Load(); {
		case state&^asleep != uint32(m.own+1) || !waiting.CompareAndSwap(state, 0):
		case state&asleep == 0:
			futexWake(waiting)
		default:
			if err := m.caller.Wake(cell.Peer); err != nil {
				return err
			}
		}
	}
	return nil
}
