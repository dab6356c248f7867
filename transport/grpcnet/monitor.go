package grpcnet

import (
	"time"

	"github.com/mxcomm/mxcomm/transport"
)

// tick is the unit of silence. Ticks are counted, not read off a clock, so a
// rank that was paused does not wake up to accuse the others.
const tick = 250 * time.Millisecond

// pace is in ticks.
type pace struct {
	beat   int64 // between heartbeats on an idle link
	silent int64 // of quiet, after which a link is suspect
	limit  int64 // of quiet, after which the group fails
}

func newPace(size int, timeout time.Duration) pace {
	limit := int64(timeout/tick) + 1
	// A rank sends about 16 heartbeats a second, whatever the group's size.
	beat := max(1, min(int64(size/4), limit/4))
	return pace{beat: beat, silent: 2*beat + 2, limit: limit}
}

// pause is a time in which this process did not run, and that was long enough
// for a peer's deadline to pass.
type pause struct {
	length time.Duration
	end    time.Time
}

// monitor sends heartbeats and listens for them, and once there is a verdict
// makes it known to the caller.
func (t *Transport) monitor() {
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	exited := make([]int, t.Size())
	for n, last := int64(0), time.Now(); !closed(t.settled); n, last = n+1, time.Now() {
		select {
		case <-t.settled:
			continue
		case <-ticker.C:
		}
		if gap := time.Since(last); gap > t.cfg.Timeout/2 {
			t.pause.Store(&pause{gap, time.Now()})
		}
		for l := range t.each {
			if !closed(l.up) || closed(l.ended) {
				continue
			}
			if n%t.pace.beat == 0 && !l.wrote.Swap(false) {
				l.tell(control{})
			}
			if l.socket.heard.Swap(false) {
				l.quiet.Store(0)
				continue
			}
			if l.quiet.Add(1) == t.pace.limit {
				t.wg.Go(func() { t.decide(l.blame(transport.Timeout, "it sent no heartbeat for %v", t.cfg.Timeout)) })
			}
			// Two ticks give the last frames of a process time to be read.
			if l.process.Load().exited() {
				if exited[l.peer]++; exited[l.peer] == 3 {
					gone := l.blame(transport.Lost, "its process ended, but its connection did not: a child may hold its sockets")
					t.wg.Go(func() { t.deciding.Do(func() { t.settle(t.unlessPaused(gone), false) }) })
				}
			}
		}
	}
	if v := t.verdict; !t.leaving {
		t.awaitEnds(noticeWait, func(l *link) bool { return l.peer != v.Rank || v.Kind != transport.Lost && !l.down() })
	}
	close(t.done)
}

// down reports whether the link is missing, broken or silent.
func (l *link) down() bool {
	return !l.usable() || l.quiet.Load() >= l.t.pace.silent && !l.socket.heard.Load()
}

func (l *link) usable() bool { return closed(l.up) && !closed(l.ended) && l.socket.lost() == nil }
