package plan_test

import (
	"bytes"
	"math/rand/v2"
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
	size := x.Source.Size()
	h.cache, h.workspace = bases.NewCache(bases.NewBudget(1<<40)), m.allocate(t, h.plan.Workspace)
	h.dst, h.src = m.allocate(t, size*h.plan.Recv.Values), m.allocate(t, size*x.values)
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

// begin returns a rank that is ready for the next call, and that call's lease.
func (x changing) begin(t *testing.T, h holder) (*rank, *bases.Lease) {
	call := bases.Call{Plan: h.plan, DType: x.Source, Key: 1, Allocate: bases.OnHost, Poll: func(own int) ([]int, error) { return []int{own, x.kept}, nil }}
	if h.device != nil {
		call.Allocate = func(bytes int) (bases.Block, error) { return h.device.Allocate(h.plan, x.Source.Size(), bytes) }
	}
	lease, err := h.cache.Lend(call)
	if err != nil {
		t.Fatal(err)
	}
	memory := kernels.Memory{Dst: kernels.Host(format.View(h.dst, x.Source)), Src: kernels.Host(format.View(h.src, x.Source)), Bases: lease}
	run := func(op *plan.Op, awaited *plan.Round) error {
		if h.device == nil {
			return memory.OnHost(op, h.workspace)
		}
		if lease.Lengths = (bases.Lengths{}); awaited != nil && awaited.Varies {
			for _, m := range awaited.Recv {
				lease.Lengths.Arrivals = append(lease.Lengths.Arrivals, delta.Length(h.workspace[m.At:]))
			}
			if awaited.Out.Bytes > 0 {
				lease.Lengths.Own = delta.Length(h.workspace[awaited.Out.At:])
				lease.Lengths.Sent = lease.Lengths.Own
			}
		}
		return h.device.Run(op, &gpubases.Call{Lease: lease, Areas: [3]uintptr{raw.Address(h.workspace), raw.Address(h.src), raw.Address(h.dst)}})
	}
	return &rank{Plan: h.plan, workspace: h.workspace, rounds: roundsOf(h.plan), ahead: x.Link.Ahead, arrived: map[int][][]byte{}, runChanges: run}, lease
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
