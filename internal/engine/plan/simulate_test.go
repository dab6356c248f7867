package plan_test

import (
	"slices"
	"testing"

	"github.com/mxcomm/mxcomm/internal/codec/sample"
	"github.com/mxcomm/mxcomm/internal/engine/kernels"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/internal/testutil/grouptest"
)

// rank runs a plan over a link that is as awkward as one may be. It scribbles over
// an inbox as early as a message could arrive there, delivers as late as it can,
// and checks that what was sent is untouched until the round is awaited.
type rank struct {
	*plan.Plan
	memory    kernels.Memory
	workspace []byte
	rounds    []*plan.Round
	ahead     int

	step, started, opened int
	mail                  map[int][][]byte // by sender
	copies                [][]byte         // of the messages on their way out
}

func bytesAt(workspace []byte, s plan.Span) []byte { return workspace[s.At:][:s.Bytes] }

// advance takes steps until one must wait for a peer, and says whether it took any.
func (r *rank) advance(t *testing.T, me int, all []*rank) (moved bool) {
	for ; r.step < len(r.Steps); r.step, moved = r.step+1, true {
		step := r.Steps[r.step]
		if round := step.Await; round != nil {
			if slices.ContainsFunc(round.Recv, func(m plan.Message) bool { return len(r.mail[m.Peer]) == 0 }) {
				return moved
			}
			for _, m := range round.Recv {
				if data := r.mail[m.Peer][0]; copy(bytesAt(r.workspace, m.Span), data) != m.Bytes || len(data) != m.Bytes {
					t.Fatalf("rank %d expects %d bytes from rank %d, which sent %d", me, m.Bytes, m.Peer, len(data))
				}
				r.mail[m.Peer] = r.mail[m.Peer][1:]
			}
			for _, m := range round.Send {
				if !slices.Equal(r.copies[0], bytesAt(r.workspace, m.Span)) {
					t.Fatalf("rank %d overwrote a message to rank %d on its way out", me, m.Peer)
				}
				r.copies = r.copies[1:]
			}
		}
		for i := range step.Ops {
			if err := r.memory.OnHost(&step.Ops[i], r.workspace); err != nil {
				t.Fatal(err)
			}
		}
		if round := step.Start; round != nil {
			for r.started++; r.opened < min(r.started+r.ahead, len(r.rounds)); r.opened++ {
				for _, m := range r.rounds[r.opened].Recv {
					copy(bytesAt(r.workspace, m.Span), slices.Repeat([]byte{0x7B}, m.Bytes))
				}
			}
			for _, m := range round.Send {
				data := slices.Clone(bytesAt(r.workspace, m.Span))
				r.copies, all[m.Peer].mail[me] = append(r.copies, data), append(all[m.Peer].mail[me], data)
			}
		}
	}
	return moved
}

// collectives lists the rounds that all ranks must make alike, and checks their promises.
func (r *rank) collectives(t *testing.T) (shapes [][2]int) {
	for _, round := range r.rounds {
		switch round.Shape {
		case plan.Gather:
			shapes = append(shapes, [2]int{int(round.Shape), round.Out.Bytes})
		case plan.AllToAll, plan.Spread:
			shapes = append(shapes, [2]int{int(round.Shape)})
			for whole, messages := range map[*plan.Span][]plan.Message{&round.Out: round.Send, &round.In: round.Recv} {
				at, last := whole.At, -1
				for _, m := range messages {
					if round.Shape == plan.Spread && whole == &round.Out {
						at = whole.At
					}
					if m.At != at || m.Peer <= last {
						t.Fatalf("%+v do not fill %+v in rank order", messages, whole)
					}
					at, last = at+m.Bytes, m.Peer
				}
			}
		}
	}
	return shapes
}

// simulate runs one collective on every rank, whose plan and source come from f, and returns the results.
func simulate(t *testing.T, c plan.Params, f func(plan.Params) (*plan.Plan, []float32)) [][]float32 {
	t.Helper()
	all, results := make([]*rank, c.Ranks), make([][]float32, c.Ranks)
	var balance uint64
	for c.Rank = range all {
		p, src := f(c)
		results[c.Rank], balance = grouptest.Poison(p.Recv.Values), balance+p.Balance
		r := &rank{Plan: p, workspace: make([]byte, p.Workspace), ahead: c.Link.Ahead, mail: map[int][][]byte{}}
		r.memory = kernels.Memory{Dst: kernels.Float32s(results[c.Rank]), Src: kernels.Float32s(src), Residual: kernels.Float32s(make([]float32, len(src)))}
		for _, step := range p.Steps {
			if step.Start != nil {
				r.rounds = append(r.rounds, step.Start)
			}
		}
		if all[c.Rank] = r; !slices.Equal(r.collectives(t), all[0].collectives(t)) {
			t.Fatalf("ranks 0 and %d make different collectives", c.Rank)
		}
	}
	for moved := true; moved; {
		moved = false
		for me, r := range all {
			moved = r.advance(t, me, all) || moved
		}
	}
	for me, r := range all {
		if r.step < len(r.Steps) || balance != 0 {
			t.Fatalf("rank %d is stuck at step %d of %d, with balances of %d in all", me, r.step, len(r.Steps), balance)
		}
		for peer, left := range r.mail {
			if len(left) > 0 {
				t.Fatalf("rank %d never takes a message from rank %d", me, peer)
			}
		}
	}
	if c.Ranks <= 16 {
		for rank, got := range inPeerMemory(t, c, f) {
			grouptest.Equal(t, "in peer memory", got, results[rank])
		}
	}
	return results
}

func closeTo(t *testing.T, got, want []float32, most float64) {
	t.Helper()
	if err := sample.RelError(got, want); len(got) > 100 && !(err <= most) {
		t.Errorf("a relative error of %g, over %g", err, most)
	}
}
