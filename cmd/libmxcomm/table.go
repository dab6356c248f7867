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
//	the start and end of Out, those of In, and the lengths of two lists
//
// which follow: what is sent and what is received. For an AllToAll or a Spread they hold each
// rank's bytes, for Pairs the peer, start and end of each message, and for a
// Gather nothing.
const tableHead, stepHead, roundHead = 9, 3, 6

func listWords(r *plan.Round, messages []plan.Message, ranks int) int {
	return [...]int{plan.Pairs: 3 * len(messages), plan.AllToAll: ranks, plan.Gather: 0, plan.Spread: ranks}[r.Shape]
}

func tableWords(p *plan.Plan, ranks int) int {
	length := tableHead + stepHead*len(p.Steps)
	for _, step := range p.Steps {
		if r := step.Start; r != nil {
			length += roundHead + listWords(r, r.Send, ranks) + listWords(r, r.Recv, ranks)
		}
	}
	return length
}

// fillTable writes all but the first two words, over zeros.
func fillTable(table []int, p *plan.Plan, ranks int) {
	put := func(words ...int) { table = table[copy(table, words):] }
	put(p.Workspace, int(p.Balance), flag(p.Encodes), p.Values, p.Bytes, p.StockBetween, p.Between)
	for _, step := range p.Steps {
		r := step.Start
		if put(flag(step.Await != nil), flag(len(step.Ops) > 0)); r == nil {
			put(-1)
			continue
		}
		put(int(r.Shape), r.Out.At, r.Out.At+r.Out.Bytes, r.In.At, r.In.At+r.In.Bytes, listWords(r, r.Send, ranks), listWords(r, r.Recv, ranks))
		for _, messages := range [][]plan.Message{r.Send, r.Recv} {
			switch r.Shape {
			case plan.Pairs:
				for _, m := range messages {
					put(m.Peer, m.At, m.At+m.Bytes)
				}
			case plan.AllToAll, plan.Spread:
				for _, m := range messages {
					table[m.Peer] = m.Bytes
				}
				table = table[ranks:]
			}
		}
	}
}

func flag(set bool) int {
	if set {
		return 1
	}
	return 0
}
