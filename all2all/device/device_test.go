package device_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/all2all/device"
	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/compress/gpu"
	"github.com/mxcomm/mxcomm/internal/engine/ongpu"
	"github.com/mxcomm/mxcomm/internal/gpu/driver"
	"github.com/mxcomm/mxcomm/internal/gpu/driver/drivertest"
	"github.com/mxcomm/mxcomm/internal/gpu/nccl/nccltest"
	"github.com/mxcomm/mxcomm/internal/raw"
	"github.com/mxcomm/mxcomm/internal/testutil/grouptest"
	"github.com/mxcomm/mxcomm/transport"
)

func must[T any](v T, err error) T {
	check(err)
	return v
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func open(t *testing.T, platform string) *gpu.Device {
	d, err := gpu.Open(platform, 0)
	if errors.Is(err, driver.ErrUnavailable) {
		t.Skipf("not run on hardware: %v", err)
	}
	check(err)
	t.Cleanup(func() { check(d.Close()) })
	return d
}

// rank runs each collective on the GPU and on the host, and compares the bits.
type rank struct {
	t      *testing.T
	host   *all2all.Group
	group  *device.Group
	d      *gpu.Device
	stream gpu.Stream
	dtype  compress.DType
}

func newRank(t *testing.T, g *all2all.Group, d *gpu.Device, route device.Route) *rank {
	return &rank{t: t, host: g, group: must(device.NewGroup(t.Context(), g, d, route)), d: d, stream: must(d.NewStream())}
}

// stored returns values as the rank's tensors hold them.
func (r *rank) stored(values []float32) []byte {
	c := compress.MustParse([]string{"none", "bf16", "fp16"}[r.dtype])
	data := make([]byte, c.Size(1, len(values)))
	check(c.Encode(data, values))
	return data
}

func (r *rank) upload(values []float32) (gpu.Tensor, gpu.Buffer) {
	data := r.stored(values)
	b := must(r.d.Alloc(len(data)))
	check(r.d.Upload(r.stream, b, data))
	return gpu.Tensor{Ptr: b.Ptr, Len: len(values), DType: r.dtype}, b
}

func (r *rank) compare(what string, dstLen, srcLen int, onHost func(dst, src []float32) error, onGPU func(dst, src gpu.Tensor) error) {
	src := grouptest.RoundTrip([]string{"none", "bf16", "fp16"}[r.dtype], grouptest.Gaussian(srcLen+r.host.Rank(), srcLen))
	if srcLen > 100 {
		src[99] = float32(math.Inf(1))
	}
	want := make([]float32, dstLen)
	check(onHost(want, src))
	dstTensor, dstBuffer := r.upload(slices.Repeat([]float32{777}, dstLen))
	srcTensor, srcBuffer := r.upload(src)
	check(onGPU(dstTensor, srcTensor))
	check(r.group.Wait(r.t.Context()))
	got := make([]byte, dstBuffer.Len)
	check(r.d.Download(r.stream, got, dstBuffer))
	if !slices.Equal(got, r.stored(want)) {
		r.t.Errorf("rank %d of %d, %v, %s: the GPU's result is not the host's", r.host.Rank(), r.host.Size(), r.dtype, what)
	}
	check(errors.Join(r.d.Free(dstBuffer), r.d.Free(srcBuffer)))
}

func (r *rank) pooled(l all2all.Layout, opts ...all2all.Option) {
	ctx, me := r.t.Context(), r.host.Rank()
	onHost, onGPU := must(r.host.Pooled(l, opts...)), must(r.group.Pooled(l, opts...))
	owned, joined := 0, 0
	for peer := range l.Dims {
		owned, joined = owned+l.Batch[peer]*l.Dims[me], joined+l.Batch[me]*l.Dims[peer]
	}
	r.compare(fmt.Sprint("forward ", l), joined, owned,
		func(dst, src []float32) error { return onHost.Forward(ctx, dst, src) },
		func(dst, src gpu.Tensor) error { return onGPU.Forward(ctx, r.stream, dst, src) })
	r.compare(fmt.Sprint("backward ", l), owned, joined,
		func(dst, src []float32) error { return onHost.Backward(ctx, dst, src) },
		func(dst, src gpu.Tensor) error { return onGPU.Backward(ctx, r.stream, dst, src) })
}

func (r *rank) reductions(n int, opts ...all2all.Option) {
	ctx, size := r.t.Context(), r.host.Size()
	type (
		onHost func(context.Context, []float32, []float32, ...all2all.Option) error
		onGPU  func(context.Context, gpu.Stream, gpu.Tensor, gpu.Tensor, ...all2all.Option) error
	)
	both := func(name string, dstLen, srcLen int, h onHost, g onGPU) {
		r.compare(fmt.Sprint(name, " of ", n), dstLen, srcLen,
			func(dst, src []float32) error { return h(ctx, dst, src, opts...) },
			func(dst, src gpu.Tensor) error { return g(ctx, r.stream, dst, src, opts...) })
	}
	both("all-reduce", n, n, r.host.AllReduce, r.group.AllReduce)
	both("reduce-scatter", n, n*size, r.host.ReduceScatter, r.group.ReduceScatter)
	both("all-gather", n*size, n, r.host.AllGather, r.group.AllGather)
}

func (r *rank) flat(n int, opts ...all2all.Option) {
	ctx, size := r.t.Context(), r.host.Size()
	r.reductions(n, opts...)
	r.compare(fmt.Sprint("all-to-all of ", n), n*size, n*size,
		func(dst, src []float32) error { return r.host.AllToAll(ctx, dst, src, all2all.Splits{}, opts...) },
		func(dst, src gpu.Tensor) error {
			return r.group.AllToAll(ctx, r.stream, dst, src, all2all.Splits{}, opts...)
		})
}

// feedback moves the state through a checkpoint, and between the GPU and the host.
func (r *rank) feedback() {
	ctx := r.t.Context()
	var onHost, onGPU all2all.Feedback
	for step := range 4 {
		if step == 2 {
			check(onGPU.UnmarshalBinary(must(onGPU.MarshalBinary())))
		}
		check(errors.Join(onHost.SetLossScale(float32(1+step)), onGPU.SetLossScale(float32(1+step))))
		r.compare(fmt.Sprint("feedback, step ", step), 1003, 1003,
			func(dst, src []float32) error {
				return r.host.AllReduce(ctx, dst, src, all2all.WithFeedback(&onHost, "w"))
			},
			func(dst, src gpu.Tensor) error {
				return r.group.AllReduce(ctx, r.stream, dst, src, all2all.WithFeedback(&onGPU, "w"))
			})
	}
	if !slices.Equal(must(onHost.MarshalBinary()), must(onGPU.MarshalBinary())) {
		r.t.Error("the checkpoints of host and GPU differ")
	}
}

// everything tries each collective and type. With float32 on the wire, large
// values a rank make several chunks.
func (r *rank) everything(large int) {
	size := r.host.Size()
	rng := rand.New(rand.NewPCG(5, uint64(size)))
	for _, r.dtype = range []compress.DType{compress.Float32, compress.BFloat16, compress.Float16} {
		r.pooled(grouptest.Layout(rng, size, false))
		r.pooled(grouptest.Layout(rng, size, false), all2all.WithCodec("e4m3fnuz:row"), all2all.WithMean())
		r.flat(7)
		r.flat(1000, all2all.WithMean())
		r.flat(1000, all2all.WithCodec("rot4"))
		r.feedback()
	}
	r.dtype = compress.Float32
	r.flat(0)
	if large > 0 {
		r.flat(large, all2all.WithCodec("none"))
		r.pooled(all2all.Layout{Batch: slices.Repeat([]int{large / 100}, size), Dims: slices.Repeat([]int{100}, size)}, all2all.WithCodec("none"))
	}
	check(r.d.DestroyStream(r.stream))
}

func inProcess(t *testing.T, d *gpu.Device, route device.Route, size, large int) {
	// Four ranks are in two domains.
	cfg := all2all.Config{Domain: func(rank int) string { return fmt.Sprint(size == 4 && rank%2 == 1) }}
	check(errors.Join(grouptest.Run(transport.InProcess(size), cfg, func(g *all2all.Group) error {
		newRank(t, g, d, route).everything(large)
		return g.Close()
	})...))
}

func TestStandInEqualsHost(t *testing.T) {
	nccltest.Use(t)
	defer func(old int) { ongpu.RoundBytes = old }(ongpu.RoundBytes)
	ongpu.RoundBytes = 16 << 10 // so that small tensors take several rounds
	for _, platform := range []string{"cuda", "hip"} {
		d := open(t, platform)
		live := drivertest.Setting(t, "allocations")
		before := live.Load()
		inProcess(t, d, device.Staged, 1, 0)
		inProcess(t, d, device.Staged, 2, 70_001)
		inProcess(t, d, device.NCCL, 1, 0)
		inProcess(t, d, device.NCCL, 3, 7_001)
		inProcess(t, d, device.Staged, 4, 0)
		inProcess(t, d, device.NCCL, 4, 7_001)
		if leaked := live.Load() - before; leaked != 0 {
			t.Errorf("%d allocations are left after Close", leaked)
		}
	}
}

func TestStagedOnHardwareEqualsHost(t *testing.T) {
	for _, platform := range []string{"cuda", "hip"} {
		t.Run(platform, func(t *testing.T) {
			inProcess(t, open(t, platform), device.Staged, 3, 1_000_003)
			inProcess(t, open(t, platform), device.Staged, 4, 1_000_003)
		})
	}
}

func TestStagedTalksToHostBuffers(t *testing.T) {
	drivertest.Use(t)
	d := open(t, "cuda")
	grouptest.Must(t, 2, func(g *all2all.Group) error {
		src, dst := grouptest.Gaussian(g.Rank(), 64), make([]float32, 64)
		if g.Rank() == 0 {
			check(g.AllReduce(t.Context(), dst, src))
		} else {
			r := newRank(t, g, d, device.Staged)
			values, b := r.upload(src)
			check(r.group.AllReduce(t.Context(), r.stream, values, values))
			check(d.Download(r.stream, raw.Bytes(dst), b))
			check(errors.Join(d.Free(b), d.DestroyStream(r.stream)))
		}
		sum := grouptest.Sum("mx4:16", [][]float32{grouptest.Gaussian(0, 64), grouptest.Gaussian(1, 64)})
		grouptest.Equal(t, "sum", dst, grouptest.RoundTrip("mx4:16", sum))
		return nil
	})
}

func TestClosingAGroupLeavesAnotherItsResiduals(t *testing.T) {
	drivertest.Use(t)
	d, ctx := open(t, "cuda"), t.Context()
	live := drivertest.Setting(t, "allocations")
	alone := func() *rank {
		return newRank(t, all2all.NewGroup(transport.InProcess(1)[0], all2all.Config{}), d, device.Staged)
	}
	var onHost, onGPU all2all.Feedback
	step := func(r *rank) {
		r.compare("feedback", 1003, 1003,
			func(dst, src []float32) error {
				return r.host.AllReduce(ctx, dst, src, all2all.WithFeedback(&onHost, "w"))
			},
			func(dst, src gpu.Tensor) error {
				return r.group.AllReduce(ctx, r.stream, dst, src, all2all.WithFeedback(&onGPU, "w"))
			})
	}
	first, second := alone(), alone()
	step(first)
	step(second)
	before := live.Load()
	check(first.host.Close())
	freed := before - live.Load()
	step(second)
	if taken := live.Load() - (before - freed); taken != 0 {
		t.Errorf("the second group had to place its residual again, in %d allocations", taken)
	}
	check(errors.Join(second.host.Close(), d.DestroyStream(first.stream), d.DestroyStream(second.stream)))
}
