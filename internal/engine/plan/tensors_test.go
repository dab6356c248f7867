package plan_test

import (
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/codec/gpucodec"
	"github.com/mxcomm/mxcomm/internal/codec/kernel"
	"github.com/mxcomm/mxcomm/internal/engine/kernels"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/internal/raw"
	"github.com/mxcomm/mxcomm/internal/testutil/grouptest"
)

// oldResiduals is what the residuals of so many values hold before a call.
func oldResiduals(values int) []byte { return raw.Bytes(slices.Repeat([]float32{1. / 64}, values)) }

// machine is where a simulated call's memory lies and its kernels run.
type machine struct {
	// gpu is nil for the host, or else the stand-in, whose memory the host can reach too.
	gpu   *gpucodec.Device
	frees []func() error
}

// allocate returns memory outside Go's heap, which lasts until free.
func (m *machine) allocate(t *testing.T, bytes int) []byte {
	if m.gpu != nil {
		address, err := m.gpu.Context().Alloc(max(bytes, 1))
		if err != nil {
			t.Fatal(err)
		}
		m.frees = append(m.frees, func() error { return m.gpu.Context().Free(address) })
		return raw.At(address, bytes)
	}
	memory, err := unix.Mmap(-1, 0, max(bytes, 1), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		t.Fatal(err)
	}
	m.frees = append(m.frees, func() error { return unix.Munmap(memory) })
	return memory[:bytes]
}

// own returns the bytes in memory that the machine's kernels can reach.
func (m *machine) own(t *testing.T, bytes []byte) []byte {
	if m.gpu == nil {
		return bytes
	}
	return append(m.allocate(t, len(bytes))[:0], bytes...)
}

func (m *machine) free(t *testing.T) {
	for _, free := range m.frees {
		if err := free(); err != nil {
			t.Error(err)
		}
	}
}

// tensors are one simulated rank's memory in a call.
type tensors struct {
	kernels.Memory
	gpu                *gpucodec.Device
	src, dst, residual []byte
}

// newTensors rounds the values to the source's type. An all-reduce works in place.
func (m *machine) newTensors(t *testing.T, c plan.Params, p *plan.Plan, values []float32) *tensors {
	x := &tensors{gpu: m.gpu, src: m.own(t, cast(values, c.Source)), residual: m.own(t, oldResiduals(len(values)))}
	x.dst = x.src
	if isAllReduce := p.Shards != 0 && p.Send.Values == p.Recv.Values; !isAllReduce {
		x.dst = m.own(t, cast(grouptest.Poison(p.Recv.Values), c.Target))
	}
	x.Src, x.Dst = kernels.Host(format.View(x.src, c.Source)), kernels.Host(format.View(x.dst, c.Target))
	x.Residual, x.Seed = kernels.Host(format.View(x.residual, format.Float32)), 1
	return x
}

// run carries out an op. If the workspace is nil, the op's spans are addresses.
func (m *tensors) run(op *plan.Op, workspace []byte) error {
	switch {
	case m.gpu != nil:
		return m.OnGPU(op, m.gpu, 0, raw.Address(workspace))
	case workspace == nil:
		return m.OnMapped(op)
	}
	return m.OnHost(op, workspace)
}

// result returns the destination, after checking that unrounded values have kept their residuals.
func (m *tensors) result(t *testing.T, c plan.Params, p *plan.Plan) []float32 {
	for rank := range c.Ranks {
		for _, piece := range p.Send.Of(rank) {
			if p.IsUnrounded(piece) && !slices.Equal(m.residual[4*piece.Offset:][:4*piece.Cols], oldResiduals(piece.Cols)) {
				t.Errorf("the residual of the unrounded piece %+v has changed", piece)
			}
		}
	}
	values := make([]float32, m.Dst.Len)
	convert(kernel.Job{Spec: format.Exact(m.Dst.DType), Decode: true, Data: m.dst}, values)
	return values
}

func cast(values []float32, dtype format.DType) []byte {
	data := make([]byte, len(values)*dtype.Size())
	convert(kernel.Job{Spec: format.Exact(dtype), Data: data}, values)
	return data
}

func convert(job kernel.Job, values []float32) {
	job.Tensor, job.Factor, job.Terms = raw.Bytes(values), 1, 1
	if err := kernel.Run(job, []format.Piece{{Rows: 1, Cols: len(values)}}); err != nil {
		panic(err)
	}
}
