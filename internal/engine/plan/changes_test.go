package plan_test

import (
	"bytes"
	"cmp"
	"errors"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/mxcomm/mxcomm/internal/codec/delta"
	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/codec/gpucodec"
	"github.com/mxcomm/mxcomm/internal/codec/gpukernel"
	"github.com/mxcomm/mxcomm/internal/engine/bases"
	"github.com/mxcomm/mxcomm/internal/engine/bases/gpubases"
	"github.com/mxcomm/mxcomm/internal/engine/kernels"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/internal/gpu/driver/drivertest"
	"github.com/mxcomm/mxcomm/internal/raw"
)

// changing is some calls of the codec delta on one tensor.
type changing struct {
	plan.Params
	// kept is how many of a shard's values have a base. Root is plan.Everyone for a gather.
	values, kept, root int
	gpu                *gpucodec.Device
	basesOnGPU         bool
}

// holder is what one rank keeps from call to call.
type holder struct {
	plan                *plan.Plan
	cache               *bases.Cache
	device              *gpubases.Device
	dst, src, workspace []byte
}

func (x changing) newHolder(t *testing.T, m *machine) (h holder) {
	if h.plan = plan.GatherChanges(x.Params, x.values); x.root != plan.Everyone {
		h.plan = plan.BroadcastChanges(x.Params, x.values, x.root)
	}
	checkRounds(t, x.Params, h.plan)
	checkVerdicts(t, h.plan)
	size := x.Source.Size()
	h.cache, h.workspace = bases.NewCache(bases.NewBudget(1<<40)), m.allocate(t, h.plan.Workspace)
	h.dst, h.src = m.allocate(t, size*h.plan.Recv.Values), m.allocate(t, size*x.values)
	if last := h.plan.Steps[len(h.plan.Steps)-1].Await; last != nil && last.Shape == plan.InPlace {
		listInPlace(x.Params, last, len(h.dst))
	}
	if x.gpu != nil {
		var err error
		if h.device, err = gpubases.Open(x.gpu, x.basesOnGPU); err != nil {
			t.Fatal(err)
		}
		m.frees = append(m.frees, func() error { h.cache.Close(); return h.device.Close() })
	} else {
		t.Cleanup(h.cache.Close)
	}
	return h
}

// checkVerdicts checks that no decoded value is handed round, or left to the caller, before its verdict.
func checkVerdicts(t *testing.T, p *plan.Plan) {
	unchecked := false
	for i, step := range p.Steps {
		for _, op := range step.Ops {
			unchecked = (unchecked || op.Changes.Ends && len(op.Changes.Arrivals) > 0) && !op.Changes.Checks
		}
		if r := step.Start; unchecked && (i == len(p.Steps)-1 || r != nil && !r.Varies && r.Out.Bytes > 0) {
			t.Fatalf("values leave step %d unchecked", i)
		}
	}
}

// listInPlace gives such a round the messages that its all-gathers would move.
func listInPlace(c plan.Params, round *plan.Round, tensorBytes int) {
	for start := 0; start < tensorBytes; start += round.In.Bytes {
		for place, peer := range communicator(c, round.Level) {
			if peer != c.Rank {
				round.Send = append(round.Send, plan.Message{Peer: peer, Span: plan.Span{At: start + round.Out.At, Bytes: round.Out.Bytes}})
				round.Recv = append(round.Recv, plan.Message{Peer: peer, Span: plan.Span{At: start + place*round.Out.Bytes, Bytes: round.Out.Bytes}})
			}
		}
	}
}

// lengthsOf reads a round's lengths, and spoils the messages that a link need not send because their heads hold them.
func lengthsOf(round *plan.Round, work *plan.Changes, workspace []byte) (l bases.Lengths) {
	for i, m := range round.Recv {
		if l.Arrivals = append(l.Arrivals, delta.Length(workspace[m.At:])); l.Arrivals[i] <= work.Arrivals[i].Head.Bytes {
			scribble(bytesAt(workspace, m.Span))
		}
	}
	if round.Out.Bytes > 0 {
		l.Own = delta.Length(workspace[round.Out.At:])
		l.Sent = l.Own
	}
	return l
}

// begin returns a rank that is ready for the next call, and that call's lease.
func (x changing) begin(t *testing.T, h holder) (*rank, *bases.Lease) {
	call := bases.Call{Plan: h.plan, DType: x.Source, Key: 1, Allocate: bases.OnHost, Poll: func(own int) ([]int, error) { return []int{own, x.kept}, nil }}
	if h.device != nil {
		call.Allocate = func(bytes int) (bases.Block, error) { return h.device.Allocate(h.plan.Changes, x.Source, bytes) }
	}
	lease, err := h.cache.Lend(call)
	if err != nil {
		t.Fatal(err)
	}
	memory := kernels.Memory{Dst: kernels.Host(format.View(h.dst, x.Source)), Src: kernels.Host(format.View(h.src, x.Source)), Bases: lease}
	run := func(op *plan.Op, awaited *plan.Round) error {
		if lease.Lengths = (bases.Lengths{}); awaited != nil && awaited.Varies {
			lease.Lengths = lengthsOf(awaited, op.Changes, h.workspace)
		}
		if h.device == nil {
			return memory.OnHost(op, h.workspace)
		}
		return h.device.Run(op, &gpubases.Call{Lease: lease, Areas: [3]uintptr{raw.Address(h.workspace), raw.Address(h.src), raw.Address(h.dst)}})
	}
	return &rank{
		Plan: h.plan, workspace: h.workspace, destination: h.dst, rounds: roundsOf(h.plan), ahead: x.Link.Ahead,
		arrived: map[int][][]byte{}, heads: map[int][][]byte{}, runChanges: run,
	}, lease
}

// check sends a tensor three times: new, with a few changes, and with none.
func (x changing) check(t *testing.T, random *rand.Rand) {
	m, holders, size := &machine{gpu: x.gpu}, make([]holder, x.Ranks), x.Source.Size()
	defer m.free(t)
	for x.Rank = range holders {
		holders[x.Rank] = x.newHolder(t, m)
	}
	whole := make([]byte, len(holders[0].dst))
	for _, changes := range []int{len(whole), len(whole) / 2000, 0} {
		for range changes {
			whole[random.IntN(len(whole))] += byte(1 + random.IntN(255))
		}
		all, leases := make([]*rank, x.Ranks), make([]*bases.Lease, x.Ranks)
		for me, h := range holders {
			if scribble(h.dst); x.root == plan.Everyone {
				copy(h.src, whole[me*len(h.src):])
			} else if scribble(h.src); me == x.root {
				copy(h.src, whole)
			}
			all[me], leases[me] = x.begin(t, h)
		}
		runAll(t, x.Params, all)
		for me, h := range holders {
			lease := leases[me]
			if uncached := (x.values - x.kept) * size * lease.Shards.Receivers; !bytes.Equal(h.dst, whole) || lease.Uncached != uncached {
				t.Fatalf("%+v: rank %d has other values, or %d bytes with no base in place of %d", x, me, lease.Uncached, uncached)
			}
			if small := lease.Shards.Receivers * (x.values*size/20 + 100); changes < len(whole) && lease.Bytes > small+lease.Uncached*101/100 {
				t.Fatalf("%+v: rank %d sent %d bytes for %d changes", x, me, lease.Bytes, changes)
			}
		}
	}
}

func drawChanging(random *rand.Rand, mostRanks int) changing {
	labels, dtype := make([]int, 1+random.IntN(mostRanks)), format.DType(random.IntN(3))
	for rank, domains, equal := 0, 1+random.IntN(3), random.IntN(2) == 0; rank < len(labels); rank++ {
		if labels[rank] = random.IntN(domains); equal {
			labels[rank] = rank % domains
		}
	}
	if random.IntN(2) == 0 {
		slices.Sort(labels)
	}
	chunk, collectives := (1+random.IntN(2))*delta.Bound(delta.TileValues, dtype), random.IntN(2) == 0
	x := changing{
		Params: plan.Params{
			Ranks: len(labels), Domains: plan.NewDomains(labels), Source: dtype, Target: dtype, Exact: format.Exact(dtype), ChangesScratch: gpukernel.DeltaScratchBytes,
			Link: plan.Link{MinChunk: chunk, MaxChunk: chunk, Lag: 1 + random.IntN(2), Ahead: random.IntN(3), Collectives: collectives, Inner: collectives && random.IntN(4) > 0},
		},
		values: random.IntN(1 + []int{2, 2 * delta.TileValues, 7 * delta.TileValues}[random.IntN(3)]), root: plan.Everyone,
	}
	if x.kept = min(x.values, random.IntN(8)*delta.TileValues); random.IntN(2) == 0 {
		x.root = random.IntN(x.Ranks)
	}
	return x
}

func TestChangesArriveBitForBit(t *testing.T) {
	random := rand.New(rand.NewPCG(23, 1))
	for range 120 {
		drawChanging(random, 6).check(t, random)
	}
}

func TestChangesOnTheStandIn(t *testing.T) {
	drivertest.Use(t)
	random, gpu := rand.New(rand.NewPCG(23, 2)), drivertest.Open(t, gpucodec.Open, "cuda")
	for i := range 12 {
		x := drawChanging(random, 4)
		x.gpu, x.basesOnGPU = gpu, i%3 == 0
		x.check(t, random)
	}
}

// longGather is a gather of 7 chunks on a link like NCCL, among ranks that are numbered host by host.
func longGather(hosts, ranksOfEach int) changing {
	c := onHostsOf(hosts, ranksOfEach)
	chunk := delta.Bound(delta.TileValues, c.Source)
	c.ChangesScratch, c.Link.MinChunk, c.Link.MaxChunk = gpukernel.DeltaScratchBytes, chunk, chunk
	return changing{Params: c, values: 6*delta.TileValues + 5, kept: 5 * delta.TileValues, root: plan.Everyone}
}

func TestBatchesWaitOnceAndFillTheDestinationInPlace(t *testing.T) {
	random, x := rand.New(rand.NewPCG(23, 3)), longGather(6, 2)
	var batches []int
	rounds := roundsOf(plan.GatherChanges(x.Params, x.values))
	for _, round := range rounds {
		if round.Heads != nil {
			batches = append(batches, round.Heads.Count)
		}
	}
	if !slices.Equal(batches, []int{1, 3, 3}) || len(rounds) != 8 || rounds[7].Shape != plan.InPlace {
		t.Fatalf("batches of %v in %d rounds, which end with %+v", batches, len(rounds), rounds[len(rounds)-1])
	}
	x.check(t, random)

	drivertest.Use(t)
	x = longGather(4, 1)
	x.gpu = drivertest.Open(t, gpucodec.Open, "cuda")
	x.check(t, random)
}

func TestAGPUReportsAWrongBaseInTheFirstOfManyChunks(t *testing.T) {
	drivertest.Use(t)
	x, all := longGather(2, 1), make([]*rank, 2)
	x.gpu = drivertest.Open(t, gpucodec.Open, "cuda")
	m, failures := &machine{gpu: x.gpu}, make([]error, 2)
	defer m.free(t)
	for x.Rank = range all {
		h := x.newHolder(t, m)
		clear(h.src) // It then equals a new base, so the receiver depends on its own.
		r, lease := x.begin(t, h)
		if x.Rank == 0 {
			address, _ := lease.Base(&r.Steps[0].Ops[0].Changes.Arrivals[0])
			raw.At(address, 1)[0]++
		}
		run, failure := r.runChanges, &failures[x.Rank]
		r.runChanges = func(op *plan.Op, awaited *plan.Round) error {
			*failure = cmp.Or(*failure, run(op, awaited))
			return nil
		}
		all[x.Rank] = r
	}
	runAll(t, x.Params, all)
	if refused, ok := errors.AsType[*bases.DecodeError](failures[0]); !ok || refused.Rank != 1 || failures[1] != nil {
		t.Fatalf("the ranks' errors are %v", failures)
	}
}

func TestAGathersWorkspaceIsBounded(t *testing.T) {
	for _, hosts := range []int{2, 3, 8, 32} {
		for _, ranksOfEach := range []int{1, 2} {
			c := onHostsOf(hosts, ranksOfEach)
			c.ChangesScratch = gpukernel.DeltaScratchBytes
			if p := plan.GatherChanges(c, (1<<30)/c.Ranks); p.Workspace > 138<<20 {
				t.Errorf("%d hosts of %d ranks take %d MiB", hosts, ranksOfEach, p.Workspace>>20)
			}
		}
	}
}
