package main

// #include "engine.h"
import "C"

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"unsafe"

	"github.com/mxcomm/mxcomm/compress/gpu"
	"github.com/mxcomm/mxcomm/internal/codec/delta"
	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/codec/gpucodec"
	"github.com/mxcomm/mxcomm/internal/codec/gpukernel"
	"github.com/mxcomm/mxcomm/internal/engine/bases"
	"github.com/mxcomm/mxcomm/internal/engine/kernels"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
)

// planned is a plan for the Python package, which moves its rounds.
type planned struct {
	*plan.Plan
	collective, rank, ranks int
	domains                 *plan.Domains
	source, target          format.DType
	feedback                bool
	bound                   binding
}

func newPlanned(call *C.mxcomm_call, sendWords, recvWords []int) (*planned, error) {
	p := &planned{collective: int(call.collective), rank: int(call.rank), ranks: int(call.ranks), source: format.DType(call.source), target: format.DType(call.target)}
	c := plan.Params{
		Rank: p.rank, Ranks: p.ranks, Salt: uint64(call.salt),
		Exact: format.Exact(p.source), Source: p.source, Target: p.target, MinBytes: int(call.min_bytes), Factor: float32(call.factor), Feedback: call.feedback != 0,
		Link: plan.Link{
			RoundBytes: int(call.round_bytes), MinChunk: int(call.min_chunk), MaxChunk: int(call.max_chunk), PairChunk: int(call.pair_chunk),
			Lag: int(call.lag), Ahead: int(call.ahead), Collectives: call.collectives != 0, Apart: call.apart != 0, Inner: call.inner != 0,
		},
	}
	if call.domains != 0 {
		c.Domains = value[*plan.Domains](call.domains)
		p.domains = c.Domains
	}
	if call.on_gpu != 0 {
		c.Scratch, c.ChangesScratch = gpukernel.ScratchBytes, gpukernel.DeltaScratchBytes
	}
	send, sendErr := readLayout(sendWords, c.Ranks)
	recv, recvErr := readLayout(recvWords, c.Ranks)
	if err := cmp.Or(sendErr, recvErr); err != nil {
		return nil, err
	}
	if call.policy == 0 {
		return p, p.layChanges(c, recv)
	}
	c.Policy, c.Unrounded = value[plan.Policy](call.policy), send.unrounded
	if call.verbatim != 0 {
		p.Plan = plan.Verbatim(c, send.Layout, recv.Layout, int(call.verbatim))
	} else if p.lay(c, send, recv); c.Feedback && !p.Encodes {
		// Residuals wait for a call that rounds.
		c.Feedback = false
		p.lay(c, send, recv)
	}
	p.feedback = c.Feedback
	return p, nil
}

func (p *planned) lay(c plan.Params, send, recv layout) {
	switch p.collective {
	case C.MXCOMM_EXCHANGE:
		p.Plan = plan.Exchange(c, send.Layout, recv.Layout)
	case C.MXCOMM_POOLED:
		batch, dims := send.sizes, recv.sizes
		if send.kind == columns {
			batch, dims = dims, batch
		}
		p.Plan = plan.Pooled(c, send.Layout, recv.Layout, batch, dims)
	case C.MXCOMM_REDUCE_SCATTER:
		p.Plan = plan.ReduceScatter(c, send.Layout, send.features())
	case C.MXCOMM_ALL_GATHER:
		p.Plan = plan.AllGather(c, recv.Layout, recv.features())
	case C.MXCOMM_ALL_REDUCE:
		p.Plan = plan.AllReduce(c, send.Values)
	default:
		p.Plan = plan.Bucket(c, send.sizes, send.more)
	}
}

// layChanges plans a call of the codec delta. In a broadcast's layout only the root has values.
func (p *planned) layChanges(c plan.Params, shards layout) error {
	switch root := slices.IndexFunc(shards.sizes, func(size int) bool { return size > 0 }); {
	case p.collective == C.MXCOMM_BROADCAST:
		p.Plan = plan.BroadcastChanges(c, shards.Values, max(root, 0))
	case p.collective == C.MXCOMM_ALL_GATHER && slices.Min(shards.sizes) == slices.Max(shards.sizes):
		p.Plan = plan.GatherChanges(c, shards.Count(0))
	default:
		return errors.New("the codec delta serves only a broadcast, or an all-gather of equal shards")
	}
	return nil
}

// memory checks a call's tensors against the plan. The GPU is nil for the host.
func (p *planned) memory(memory *C.mxcomm_memory) (kernels.Memory, *gpu.Device, error) {
	if int(memory.src_length) != p.Send.Values || int(memory.dst_length) != p.Recv.Values {
		return kernels.Memory{}, nil, fmt.Errorf("the call is from %d values to %d, and its tensors have %d and %d", p.Send.Values, p.Recv.Values, memory.src_length, memory.dst_length)
	}
	if p.feedback && memory.residual == nil && p.Send.Values > 0 {
		return kernels.Memory{}, nil, errors.New("the call needs a residual")
	}
	var lease *bases.Lease
	if p.Changes != nil {
		lease = value[*groupBases](memory.bases).current()
	}
	device, err := place{memory.platform, memory.device}.orHost()
	buffer := func(start unsafe.Pointer, length int, dtype format.DType) kernels.Buffer {
		if device != nil || start == nil {
			return kernels.Buffer{Addr: uintptr(start), Len: length, DType: dtype}
		}
		return kernels.Host(format.View(unsafe.Slice((*byte)(start), length*dtype.Size()), dtype))
	}
	return kernels.Memory{
		Dst: buffer(memory.dst, p.Recv.Values, p.target), Src: buffer(memory.src, p.Send.Values, p.source),
		Residual: buffer(memory.residual, p.Send.Values, format.Float32), ResidualFactor: float32(memory.residual_factor),
		Steps: [2]uint64{uint64(memory.steps[0]), uint64(memory.steps[1])}, Seed: uint64(memory.seed), Bases: lease,
	}, device, err
}

func (p *planned) step(index int, memory *C.mxcomm_memory) error {
	m, device, err := p.memory(memory)
	for i := 0; i < len(p.Steps[index].Ops) && err == nil; i++ {
		if op := &p.Steps[index].Ops[i]; device != nil && op.Changes != nil {
			err = value[*groupBases](memory.bases).onGPU(op, memory)
		} else if device != nil {
			err = m.OnGPU(op, (*gpucodec.Device)(device), uintptr(memory.stream), uintptr(memory.workspace))
		} else {
			err = m.OnHost(op, unsafe.Slice((*byte)(memory.workspace), p.Workspace))
		}
	}
	return err
}

// account is what statistics and errors need of a plan.
type account struct {
	Codec string `json:"codec"`
	// Pieces of the source are encoded for other ranks, or in a group of one for this.
	Pieces [][4]int `json:"pieces"`
	// These are by rank.
	Sends   []string `json:"sends"`
	Expects []string `json:"expects"`
}

func (p *planned) account(legs bool) account {
	a := account{Codec: p.Codec.String(), Pieces: [][4]int{}}
	if p.Changes != nil {
		a.Codec = delta.Name
	}
	exchanges := p.collective <= C.MXCOMM_POOLED
	for rank := range p.ranks {
		if exchanges && rank == p.rank && p.ranks > 1 {
			continue
		}
		for _, piece := range p.Send.Of(rank) {
			if !p.IsUnrounded(piece) {
				a.Pieces = append(a.Pieces, [4]int{piece.Offset, piece.Rows, piece.Cols, piece.Stride})
			}
		}
	}
	if !legs {
		return a
	}
	for rank := range p.ranks {
		sends := fmt.Sprintf("a share of %d values as %s (layout %08x)", max(p.Send.Values, p.Recv.Values), a.Codec, uint32(p.Shards))
		expects := sends
		if exchanges {
			sends, expects = p.Send.Describe(rank), p.Recv.Describe(rank)
		}
		a.Sends, a.Expects = append(a.Sends, sends), append(a.Expects, expects)
	}
	return a
}
