//go:build cgo

package main

import "github.com/mxcomm/mxcomm/internal/engine/plan"

// A table tells Python what it needs to move a plan's rounds. Its head is the
// handle, the table's length, the workspace's bytes, the balance, whether the plan
// encodes, and its Values, Bytes, StockBetween and Between. Then each step has
//
//	whether it awaits a round, whether it has ops, and the shape of the round that it starts, or -1
//
// and each round
//
//	its level, whether it is FromSource, whether it Varies, the start and end of Out, those of In, and the lengths of two lists
//
// which follow: what is sent and what is received. For an AllToAll or a Spread they hold each
// rank's bytes, for Pairs the peer, start and end of each message, for a Broadcast
// the root, and for an InPlace nothing. For a Gather with Heads they hold their Count, and the start and
// end of their Out or In, and for any other nothing. Ranks are those of the level's communicator.
const tableHead, stepHead, roundHead, headsWords = 9, 3, 9, 3

// inCommunicator returns a rank's index in the communicator of a level, and that communicator's size.
func (p *planned) inCommunicator(level plan.Level, rank int) (index, size int) {
	if level == plan.Whole {
		return rank, p.ranks
	}
	return p.domains.Inner(level, rank)
}

func (p *planned) listWords(r *plan.Round, messages []plan.Message) int {
	if r.Heads != nil {
		return headsWords
	}
	_, ranks := p.inCommunicator(r.Level, p.rank)
	return [...]int{plan.Pairs: 3 * len(messages), plan.AllToAll: ranks, plan.Gather: 0, plan.Spread: ranks, plan.Broadcast: 1, plan.InPlace: 0}[r.Shape]
}

func (p *planned) tableWords() int {
	length := tableHead + stepHead*len(p.Steps)
	for _, step := range p.Steps {
		if r := step.Start; r != nil {
			length += roundHead + p.listWords(r, r.Send) + p.listWords(r, r.Recv)
		}
	}
	return length
}

// fillTable writes all but the first two words, over zeros.
func (p *planned) fillTable(table []int) {
	put := func(words ...int) { table = table[copy(table, words):] }
	put(p.Workspace, int(p.Balance), flag(p.Encodes), p.Values, p.Bytes, p.StockBetween, p.Between)
	for _, step := range p.Steps {
		r := step.Start
		if put(flag(step.Await != nil), flag(len(step.Ops) > 0)); r == nil {
			put(-1)
			continue
		}
		put(int(r.Shape), int(r.Level), flag(r.FromSource), flag(r.Varies), r.Out.At, r.Out.At+r.Out.Bytes, r.In.At, r.In.At+r.In.Bytes)
		put(p.listWords(r, r.Send), p.listWords(r, r.Recv))
		if h := r.Heads; h != nil {
			put(h.Count, h.Out.At, h.Out.At+h.Out.Bytes, h.Count, h.In.At, h.In.At+h.In.Bytes)
			continue
		}
		for _, messages := range [][]plan.Message{r.Send, r.Recv} {
			p.fillList(table, r, messages)
			table = table[p.listWords(r, messages):]
		}
	}
}

func (p *planned) fillList(list []int, r *plan.Round, messages []plan.Message) {
	if r.Shape == plan.Broadcast {
		list[0], _ = p.inCommunicator(r.Level, r.Root)
	}
	for i := range messages {
		m := &messages[i]
		switch peer, _ := p.inCommunicator(r.Level, m.Peer); r.Shape {
		case plan.Pairs:
			list[3*i], list[3*i+1], list[3*i+2] = peer, m.At, m.At+m.Bytes
		case plan.AllToAll, plan.Spread:
			list[peer] = m.Bytes
		}
	}
}

func flag(set bool) int {
	if set {
		return 1
	}
	return 0
}
