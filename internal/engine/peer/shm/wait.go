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

// A wait spins, then naps in the kernel, and at last sleeps in its Party's way, which
// notices failures. It never yields: any busy process would keep the core for a whole slice.
const (
	spins = 200
	// spinTime is a few times what it costs to nap and be woken.
	spinTime = 50 * time.Microsecond
	napTime  = 5 * time.Millisecond

	// asleep marks desk.waiting when it is for Party.Wake.
	asleep = 1 << 31
)

// reach waits for a peer's count, which is at most one short of a value, to have it.
func (c *Call) reach(count *atomic.Uint32, value uint32, m peer.Mail, w Wait) error {
	for i := 0; i < spins && count.Load() == value-1; i++ {
	}
	if count.Load() == value-1 {
		if err := c.linger(func() bool { return count.Load() != value-1 }, m, w); err != nil {
			return err
		}
	}
	if found := count.Load(); found != value {
		return &CorruptError{m.Peer, fmt.Sprintf("it is at step %d of a slot, expected %d", found, value)}
	}
	return nil
}

func (c *Call) linger(done func() bool, m peer.Mail, w Wait) error {
	start, waiting, whom := time.Now(), &c.desks[c.own].waiting, uint32(m.Member+1)
	if c.hasCore() {
		for !done() && time.Since(start) < spinTime {
		}
	}
	for !done() && time.Since(start) < napTime {
		if waiting.Store(whom); !done() {
			nap(waiting, whom, napTime)
		}
		waiting.Store(0)
	}
	c.pairs[m.Member].waited[min(w, ToReceive)].Add(int64(time.Since(start)))
	for !done() {
		// Once the peer has cleared the word it will call Wake, and Sleep must take that.
		if waiting.Store(whom | asleep); done() && waiting.Swap(0) != 0 {
			break
		}
		if err := c.party.Sleep(m.Peer, w); err != nil {
			return err
		}
	}
	return nil
}

// hasCore reports whether no other member was on this rank's core when it last waited.
func (c *Call) hasCore() bool {
	own := core() + 1
	if mine := &c.desks[c.own].core; mine.Load() != own {
		mine.Store(own)
	}
	for member := range c.desks {
		if member != c.own && c.desks[member].core.Load() == own {
			return false
		}
	}
	return true
}

// wake rouses those of the peers that wait for this rank.
func (c *Call) wake(mail []peer.Mail) error {
	for _, m := range mail {
		waiting := &c.desks[m.Member].waiting
		switch state := waiting.Load(); {
		case state&^asleep != uint32(c.own+1) || !waiting.CompareAndSwap(state, 0):
		case state&asleep == 0:
			rouse(waiting)
		default:
			if err := c.party.Wake(m.Peer); err != nil {
				return err
			}
		}
	}
	return nil
}
