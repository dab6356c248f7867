// Package device has the collectives of package all2all for tensors in GPU
// memory, in float32, bfloat16 or float16. They give the same bits. Tensors are
// encoded and decoded on the GPU, and only compressed bytes leave it.
//
// A call takes its place on the caller's stream and may return before its work
// is done, so keep both tensors until then. Use a result only once [Group.Wait]
// has returned nil: after a failure the stream runs on, over bytes that never
// arrived. Except on the route [Peer], calls wait on the host for every rank to
// make the same call, and so cannot be captured in a graph.
package device

import (
	"context"

	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/compress/gpu"
	"github.com/mxcomm/mxcomm/internal/engine/exchange"
	"github.com/mxcomm/mxcomm/internal/engine/kernels"
	"github.com/mxcomm/mxcomm/internal/engine/ongpu"
)

// Route is the way that compressed bytes take between ranks.
type Route int

const (
	// Staged copies them through pinned host memory and the group's transport.
	// It needs no other library, and peers may use host buffers or another
	// vendor's GPUs. A call holds its goroutine until the last chunk has arrived.
	Staged Route = iota
	// NCCL moves them from GPU to GPU, with RCCL on AMD. A call only enqueues.
	// All ranks must take this route, each with a GPU of its own.
	NCCL
	// Peer encodes them straight into the receiver's GPU, among the ranks that one
	// host or one NVLink clique joins, and takes NCCL between such domains. All
	// ranks must take this route, each in a process of its own. In a group that is
	// one domain a call waits for no rank, and a graph can capture it. After a
	// failure, calls that were already enqueued fill their destinations with NaN.
	//
	// It has only run between processes that share one H100; see docs/gpu.md.
	Peer
)

// Group runs collectives on one GPU. It shares the order of calls, the Stats and
// the failure of the all2all.Group that it was made from, and closing that one
// frees it. Keep the gpu.Device open until then.
type Group ongpu.Group

// NewGroup adds d to g. With the routes NCCL and Peer every rank calls it together.
func NewGroup(ctx context.Context, g *all2all.Group, d *gpu.Device, r Route) (*Group, error) {
	group, err := ongpu.New(ctx, (*exchange.Group)(g), d, ongpu.Route(r))
	if err != nil {
		return nil, err
	}
	return (*Group)(group), nil
}

// Wait returns when every call so far has finished on the GPU, or with the
// error that ended the group. It does not wait for a graph's replays, but
// reports the failure of those that have finished.
func (g *Group) Wait(ctx context.Context) error { return (*ongpu.Group)(g).Wait(ctx) }

func (g *Group) group() *exchange.Group { return (*ongpu.Group)(g).Core() }

func (g *Group) on(s gpu.Stream) exchange.Engine { return (*ongpu.Group)(g).Engine(s) }

func buffer(t gpu.Tensor) kernels.Buffer {
	return kernels.Buffer{Addr: t.Ptr, Len: t.Len, DType: t.DType}
}
