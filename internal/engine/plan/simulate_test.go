package plan_test

import (
	"slices"
	"testing"

	"github.com/mxcomm/mxcomm/internal/codec/gpucodec"
	"github.com/mxcomm/mxcomm/internal/codec/sample"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/internal/testutil/grouptest"
)

// A call gives one rank's plan and source.
type call func(plan.Params) (*plan.Plan, []float32)

// rank runs a plan over a link that is as awkward as one may be. It scribbles over
// an inbox as early as a message could arrive there, delivers as late as it can,
// and checks that what was sent is untouched until the round is awaited.
type rank struct {
	*plan.Plan
	*tensors
	workspace []byte
	rounds    []*plan.Round
	ahead     int
	// runChanges takes the ops of the codec delta, with the round that their step has awaited.
	runChanges func(*plan.Op, *plan.Round) error
	// destination is the tensor in which a round of the shape InPlace works.
	destination []byte

	step, started, opened int
	arrived               map[int][][]byte // by sender
	heads                 map[int][][]byte // likewise
	copies                [][]byte         // of the messages on their way out
}

func bytesAt(workspace []byte, s plan.Span) []byte { return workspace[s.At:][:s.Bytes] }

func scribble(bytes []byte) {
	for i := range bytes {
		bytes[i] = 0x7B
	}
}

// outgoing returns the bytes of a message that a round sends.
func (r *rank) outgoing(round *plan.Round, m plan.Message) []byte {
	if round.FromSource {
		return bytesAt(r.src, m.Span)
	}
	return r.incoming(round, m)
}

// incoming returns the bytes of a message that a round receives.
func (r *rank) incoming(round *plan.Round, m plan.Message) []byte {
	if round.Shape == plan.InPlace {
		return bytesAt(r.destination, m.Span)
	}
	return bytesAt(r.workspace, m.Span)
}

// advance takes steps until one must wait for a peer, and says whether it took any.
func (r *rank) advance(t *testing.T, me int, all []*rank) (moved bool) {
	for ; r.step < len(r.Steps); r.step, moved = r.step+1, true {
		step := r.Steps[r.step]
		if round := step.Await; round != nil {
			if slices.ContainsFunc(round.Recv, func(m plan.Message) bool { return len(r.arrived[m.Peer]) == 0 }) {
				return moved
			}
			r.finish(t, me, round)
		}
		for i := range step.Ops {
			var err error
			if op := &step.Ops[i]; op.Changes != nil {
				err = r.runChanges(op, step.Await)
			} else {
				err = r.run(op, r.workspace)
			}
			if err != nil {
				t.Fatal(err)
			}
		}
		if round := step.Start; round != nil {
			r.start(me, round, all)
		}
	}
	return moved
}

func (r *rank) start(me int, round *plan.Round, all []*rank) {
	for r.started++; r.opened < min(r.started+r.ahead, len(r.rounds)); r.opened++ {
		for _, m := range r.rounds[r.opened].Recv {
			scribble(r.incoming(r.rounds[r.opened], m))
		}
	}
	if h := round.Heads; h != nil {
		own := slices.Clone(bytesAt(r.workspace, h.Out))
		scribble(bytesAt(r.workspace, h.In))
		for _, m := range round.Send {
			all[m.Peer].heads[me] = append(all[m.Peer].heads[me], own)
		}
	}
	if round.Shape == plan.Gather && !round.Varies { // It writes the other ranks' padding too.
		scribble(r.workspace[round.In.At:round.Out.At])
		scribble(r.workspace[round.Out.At+round.Out.Bytes : round.In.At+round.In.Bytes])
	}
	for _, m := range round.Send {
		data := slices.Clone(r.outgoing(round, m))
		r.copies, all[m.Peer].arrived[me] = append(r.copies, data), append(all[m.Peer].arrived[me], data)
	}
}

func (r *rank) finish(t *testing.T, me int, round *plan.Round) {
	for _, m := range round.Recv {
		if data := r.arrived[m.Peer][0]; copy(r.incoming(round, m), data) != m.Bytes || len(data) != m.Bytes {
			t.Fatalf("rank %d expects %d bytes from rank %d, which sent %d", me, m.Bytes, m.Peer, len(data))
		}
		r.arrived[m.Peer] = r.arrived[m.Peer][1:]
		if h := round.Heads; h != nil { // A message's room says which of the ranks has sent it.
			copy(bytesAt(r.workspace, h.In)[(m.At-round.In.At)/m.Bytes*h.Out.Bytes:], r.heads[m.Peer][0])
			r.heads[m.Peer] = r.heads[m.Peer][1:]
		}
	}
	for _, m := range round.Send {
		if !slices.Equal(r.copies[0], r.outgoing(round, m)) {
			t.Fatalf("rank %d overwrote a message to rank %d on its way out", me, m.Peer)
		}
		r.copies = r.copies[1:]
	}
}

// simulate runs one collective on every rank, and returns the results.
func simulate(t *testing.T, c plan.Params, f call) [][]float32 {
	t.Helper()
	return simulateOn(t, nil, c, f)
}

// simulateOn is simulate with a GPU's kernels, unless it is nil.
func simulateOn(t *testing.T, gpu *gpucodec.Device, c plan.Params, f call) [][]float32 {
	t.Helper()
	m := &machine{gpu: gpu}
	defer m.free(t)
	all, results := make([]*rank, c.Ranks), make([][]float32, c.Ranks)
	var balance uint64
	for c.Rank = range all {
		p, src := f(c)
		all[c.Rank] = &rank{
			Plan: p, tensors: m.newTensors(t, c, p, src), workspace: m.own(t, make([]byte, p.Workspace)),
			rounds: roundsOf(p), ahead: c.Link.Ahead, arrived: map[int][][]byte{},
		}
		balance += p.Balance
		checkRounds(t, c, p)
	}
	if runAll(t, c, all); balance != 0 {
		t.Fatalf("the balances add up to %d", balance)
	}
	for me, r := range all {
		results[me] = r.result(t, c, r.Plan)
	}
	if c.Ranks <= 16 {
		for rank, got := range inPeerMemory(t, m, c, f) {
			grouptest.Equal(t, "in peer memory", got, results[rank])
		}
	}
	return results
}

// runAll takes all ranks to the ends of their plans.
func runAll(t *testing.T, c plan.Params, all []*rank) {
	t.Helper()
	checkCollectivesMatch(t, c, all)
	for moved := true; moved; {
		moved = false
		for me, r := range all {
			moved = r.advance(t, me, all) || moved
		}
	}
	for me, r := range all {
		if r.step < len(r.Steps) {
			t.Fatalf("rank %d is stuck at step %d of %d", me, r.step, len(r.Steps))
		}
		for peer, left := range r.arrived {
			if len(left) > 0 {
				t.Fatalf("rank %d never takes a message from rank %d", me, peer)
			}
		}
	}
}

func closeTo(t *testing.T, got, want []float32, most float64) {
	t.Helper()
	if err := sample.RelError(got, want); len(got) > 100 && !(err <= most) {
		t.Errorf("a relative error of %g, over %g", err, most)
	}
}
