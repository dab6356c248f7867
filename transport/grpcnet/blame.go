package grpcnet

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/mxcomm/mxcomm/transport"
)

const (
	// witnesses is how many other ranks try to reach a suspect.
	witnesses = 3
	// answerTimeout is how long a suspect has to answer. Once heartbeats have already
	// stopped on every path to it, it has only shortAnswerTimeout.
	answerTimeout      = time.Second
	shortAnswerTimeout = 200 * time.Millisecond
	// longAnswerTimeout applies after a lost connection. Witnesses confirm a death at
	// once, so one that has not yet is slow, and may still reach the suspect.
	longAnswerTimeout = 3 * time.Second
	maxAwaits         = 8
)

// probe asks Target what it is doing. It travels from Asker through Via, which
// is Asker itself for a direct question, and its reply comes back the same way.
type probe struct {
	Asker, Via, Target int
	Reply              bool `json:",omitempty"`
	// Missing marks a reply from Via: its own link to Target is down.
	Missing bool `json:",omitempty"`

	Call   transport.Call `json:",omitzero"`
	Awaits []int          `json:",omitempty"`
}

// handleProbe moves p one hop, or answers it.
func (t *Transport) handleProbe(p probe) {
	self := t.Rank()
	next := p.Via
	switch {
	case p.Reply && p.Asker == self:
		select {
		case t.replies <- p:
		default:
		}
		return
	case p.Reply:
		next = p.Asker
	case p.Target == self:
		p.Reply, p.Call, p.Awaits = true, *t.call.Load(), t.awaits()
	case p.Via == self:
		next = p.Target
		if t.links[next].down() {
			t.handleProbe(probe{Asker: p.Asker, Via: self, Target: next, Reply: true, Missing: true})
		}
	}
	if next != self {
		t.links[next].tell(control{Probe: &p})
	}
}

// awaits lists the peers that this rank waits for, the likeliest culprit first:
// one that is silent, or else furthest behind.
func (t *Transport) awaits() []int {
	progress := map[int]uint64{}
	var peers []int
	for l := range t.each {
		if l.sending.Load() || l.receiving.Load() {
			peers = append(peers, l.peer)
			if !l.down() {
				progress[l.peer] = l.lastCall().Seq + 1
			}
		}
	}
	slices.SortStableFunc(peers, func(a, b int) int { return cmp.Compare(progress[a], progress[b]) })
	return peers[:min(len(peers), maxAwaits)]
}

// silentPeer finds a suspect for a wait that was on no link, such as one on a
// GPU's transfer. It returns this rank if there is none.
func (t *Transport) silentPeer() int {
	for l := range t.each {
		if l.down() && !closed(l.left) && !t.question(t.Rank(), l.peer, answerTimeout).direct {
			return l.peer
		}
	}
	return t.Rank()
}

// investigate follows who waits for whom, from the peer that cause names, to the
// rank or link where the waiting starts.
func (t *Transport) investigate(cause transport.Error) transport.Error {
	waiter, suspect := t.Rank(), cause.Rank
	seen := map[int]bool{waiter: true}
	limit := answerTimeout
	if cause.Kind == transport.Lost {
		limit = longAnswerTimeout
	}
	for start := time.Now(); ; {
		seen[suspect] = true
		if closed(t.links[suspect].left) {
			return t.links[suspect].leftEarly()
		}
		f := t.question(waiter, suspect, limit)
		e := cause
		e.Rank, e.LastCall = suspect, f.answer.Call
		if suspect != cause.Rank {
			e.Detail = fmt.Sprintf("it holds up rank %d, and so rank %d (%s)", waiter, cause.Rank, cause.Detail)
		}
		next := slices.IndexFunc(f.answer.Awaits, func(r int) bool { return !seen[r] })
		switch {
		case f.around && !f.direct:
			e.Kind, e.Reporter = transport.Unreachable, waiter
			e.Detail = fmt.Sprintf("the link between ranks %d and %d is down, though both are alive (%s)", waiter, suspect, cause.Detail)
		case cause.Kind == transport.Lost:
			e.Detail += "; no rank reaches it: see its own output for why it stopped"
		case f.alone:
			e.Kind = transport.Unreachable
			e.Detail += fmt.Sprintf("; no other rank answers either, so rank %d's own network may be down", t.Rank())
		case !f.direct:
			e.Detail += "; it answers no rank: it is stopped, or its host or network is down"
		case len(f.answer.Awaits) == 0:
			e.Detail += "; it is alive and waits for no rank: it is busy, or stuck in its own code"
		case next < 0 || time.Since(start) > answerTimeout:
			e.Detail += fmt.Sprintf("; it is alive and waits for rank %d: the timeout may be too short for this link", f.answer.Awaits[0])
		default:
			waiter, suspect = suspect, f.answer.Awaits[next]
			continue
		}
		if waiter == t.Rank() && !f.replied {
			return t.unlessPaused(e)
		}
		return e
	}
}

// unlessPaused takes the blame for e if this rank has just woken from a long
// pause. Its peers will have given up on it, and their notices may have been
// lost behind data that it was not reading.
func (t *Transport) unlessPaused(e transport.Error) transport.Error {
	p := t.pause.Load()
	if p == nil || time.Since(p.end) > 2*longAnswerTimeout {
		return e
	}
	return transport.Error{Kind: transport.Timeout, Rank: t.Rank(), Reporter: t.Rank(),
		Detail: fmt.Sprintf("it did not run for %v, and then found rank %d gone", p.length.Round(time.Millisecond), e.Rank)}
}

// finding is what came of questioning a suspect.
type finding struct {
	answer probe
	direct bool // it answered over its link to the waiter
	around bool // it answered through a witness
	// replied: some other rank did. alone: none did, though there were witnesses.
	replied, alone bool
}

func (t *Transport) question(waiter, suspect int, limit time.Duration) finding {
	paths := append([]int{waiter}, t.pickWitnesses(waiter, suspect)...)
	for _, via := range paths {
		t.handleProbe(probe{Asker: t.Rank(), Via: via, Target: suspect})
	}
	var f finding
	missing := map[int]bool{}
	short, long := time.After(shortAnswerTimeout), time.After(limit)
	for {
		select {
		case p := <-t.replies:
			f.replied = f.replied || !p.Missing || p.Via != t.Rank()
			switch {
			case p.Target != suspect:
			case p.Missing:
				missing[p.Via] = true
			case p.Via == waiter:
				return finding{answer: p, direct: true, replied: true}
			case !f.around:
				// A suspect that has only now woken up gets time for its direct answer.
				f.answer, f.around = p, true
				short, long = time.After(shortAnswerTimeout), time.After(answerTimeout)
			}
		case <-short:
			short = nil
		case <-long:
			f.alone = waiter == t.Rank() && len(paths) > 1 && !f.replied
			return f
		case <-t.settled:
			return f
		}
		if short == nil && missing[waiter] && (f.around || len(missing) == len(paths)) {
			return f
		}
	}
}

// pickWitnesses prefers the ranks heard from last. This rank is one too, when
// the question is about another's link.
func (t *Transport) pickWitnesses(waiter, suspect int) []int {
	quiet := map[int]int64{}
	var ranks []int
	if waiter != t.Rank() {
		ranks = append(ranks, t.Rank())
	}
	for l := range t.each {
		if l.peer != waiter && l.peer != suspect && l.usable() {
			ranks, quiet[l.peer] = append(ranks, l.peer), l.quiet.Load()
		}
	}
	slices.SortStableFunc(ranks, func(a, b int) int { return cmp.Compare(quiet[a], quiet[b]) })
	return ranks[:min(len(ranks), witnesses)]
}
