package plan_test

import (
	"slices"
	"testing"

	"github.com/mxcomm/mxcomm/internal/engine/plan"
)

// The simulator moves only a round's messages. These checks make sure that a
// backend's collective on the round's communicator would move the same bytes.

func roundsOf(p *plan.Plan) (rounds []*plan.Round) {
	for _, step := range p.Steps {
		if step.Start != nil {
			rounds = append(rounds, step.Start)
		}
	}
	return rounds
}

// communicator lists the ranks of one of c.Rank's communicators, in its order.
func communicator(c plan.Params, level plan.Level) (ranks []int) {
	place := func(rank int) int {
		index, _ := c.Domains.Inner(plan.Domain, rank)
		return index
	}
	for rank := range c.Ranks {
		if level == plan.Whole || level == plan.Domain && c.Domains.Of(rank) == c.Domains.Of(c.Rank) || level == plan.Rail && place(rank) == place(c.Rank) {
			ranks = append(ranks, rank)
		}
	}
	if level == plan.Rail {
		slices.SortFunc(ranks, func(a, b int) int { return c.Domains.Of(a) - c.Domains.Of(b) })
	}
	return ranks
}

// checkRounds checks what each round's shape and level promise, and the plan's counts of bytes.
func checkRounds(t *testing.T, c plan.Params, p *plan.Plan) {
	t.Helper()
	bytes, between := 0, 0
	count := func(peer, sent int) {
		if peer != c.Rank {
			bytes += sent
		}
		if c.Domains.Of(peer) != c.Domains.Of(c.Rank) {
			between += sent
		}
	}
	for _, round := range roundsOf(p) {
		if inner := c.Link.Inner && c.Domains.Equal(); round.Level != plan.Whole && !inner || round.Shape != plan.Pairs && !c.Link.Collectives {
			t.Fatalf("the link cannot carry %+v", round)
		}
		ranks := communicator(c, round.Level)
		for _, m := range slices.Concat(round.Send, round.Recv) {
			if m.Bytes == 0 || !slices.Contains(ranks, m.Peer) {
				t.Fatalf("rank %d has %+v on a communicator of %v", c.Rank, m, ranks)
			}
		}
		if round.Varies { // Its bytes are counted as it runs.
			continue
		}
		switch round.Shape {
		case plan.Gather:
			checkSlots(t, round, ranks, c.Rank)
			for _, peer := range ranks {
				count(peer, round.Out.Bytes)
			}
			continue
		case plan.InPlace:
			bytes += (len(ranks) - 1) * p.Recv.Values / len(ranks) * c.Source.Size()
			continue
		case plan.AllToAll:
			checkFill(t, round.Send, round.Out, ranks)
			checkFill(t, round.Recv, round.In, ranks)
		case plan.Spread:
			checkFill(t, round.Recv, round.In, ranks)
			if slices.ContainsFunc(round.Send, func(m plan.Message) bool { return m.Span != round.Out }) {
				t.Fatalf("%+v are not all %+v", round.Send, round.Out)
			}
		}
		for _, m := range round.Send {
			count(m.Peer, m.Bytes)
		}
	}
	if p.Bytes != bytes || p.Between != between {
		t.Fatalf("rank %d counts %d bytes and %d between domains, but sends %d and %d", c.Rank, p.Bytes, p.Between, bytes, between)
	}
}

func checkFill(t *testing.T, messages []plan.Message, whole plan.Span, ranks []int) {
	t.Helper()
	at, rest := whole.At, messages
	for _, peer := range ranks {
		if len(rest) > 0 && rest[0].Peer == peer && rest[0].At == at {
			at, rest = at+rest[0].Bytes, rest[1:]
		}
	}
	if len(rest) > 0 || at != whole.At+whole.Bytes {
		t.Fatalf("%+v do not fill %+v in the order of %v", messages, whole, ranks)
	}
}

func checkSlots(t *testing.T, round *plan.Round, ranks []int, me int) {
	t.Helper()
	slot := round.Out.Bytes
	start := func(rank int) int { return round.In.At + slot*slices.Index(ranks, rank) }
	if slot == 0 || round.In.Bytes != slot*len(ranks) || round.Out.At != start(me) ||
		slices.ContainsFunc(round.Recv, func(m plan.Message) bool { return m.At != start(m.Peer) || m.Bytes > slot }) ||
		slices.ContainsFunc(round.Send, func(m plan.Message) bool { return m.At != start(me) || m.Bytes > slot }) {
		t.Fatalf("%+v is no gather in place by rank %d of %v", round, me, ranks)
	}
}

// checkCollectivesMatch checks that the ranks of each communicator make the same collectives on it.
func checkCollectivesMatch(t *testing.T, c plan.Params, all []*rank) {
	t.Helper()
	collectives := func(r *rank, level plan.Level) (list [][2]int) {
		for _, round := range r.rounds {
			switch {
			case round.Level != level || round.Shape == plan.Pairs:
			case round.Heads != nil:
				list = append(list, [2]int{round.Heads.Count, round.Heads.Out.Bytes}, [2]int{int(round.Shape), round.Out.Bytes})
			case round.Shape == plan.Gather || round.Shape == plan.InPlace:
				list = append(list, [2]int{int(round.Shape), round.Out.Bytes})
			case round.Shape == plan.Broadcast:
				list = append(list, [2]int{int(round.Shape), max(round.In.Bytes, round.Out.Bytes)*c.Ranks + round.Root})
			default:
				list = append(list, [2]int{int(round.Shape)})
			}
		}
		return list
	}
	levels := []plan.Level{plan.Whole}
	if c.Domains.Equal() {
		levels = append(levels, plan.Domain, plan.Rail)
	}
	for c.Rank = range all {
		for _, level := range levels {
			if first := communicator(c, level)[0]; !slices.Equal(collectives(all[c.Rank], level), collectives(all[first], level)) {
				t.Fatalf("ranks %d and %d make different collectives at level %d", first, c.Rank, level)
			}
		}
	}
}
