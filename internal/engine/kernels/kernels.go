// Package kernels carries out a plan's ops on a call's memory, on the host or on a GPU.
package kernels

import (
	"cmp"
	"unsafe"

	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/codec/gpukernel"
	"github.com/mxcomm/mxcomm/internal/codec/kernel"
	"github.com/mxcomm/mxcomm/internal/engine/bases"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/internal/raw"
)

// Memory is what one call works on. Its tensors have the lengths that the plan was made for.
type Memory struct {
	Dst, Src Buffer
	// Residual is float32 and indexed like Src. ResidualFactor, unless 0, multiplies it.
	Residual       Buffer
	ResidualFactor float32
	// Steps vary a stochastic codec's draws in the call's two roundings. Seed,
	// unless 0, serves a codec that has none.
	Steps [2]uint64
	Seed  uint64
	// Bases serve the ops of the codec delta.
	Bases *bases.Lease
}

// OnHost carries out an op.
func (m *Memory) OnHost(op *plan.Op, workspace []byte) error {
	return m.onHost(op, workspace[op.Encoded.At:][:op.Encoded.Bytes], workspace[op.Summands.At:][:op.Summands.Bytes])
}

// OnMapped carries out an op whose spans are addresses, outside Go's heap.
func (m *Memory) OnMapped(op *plan.Op) error {
	return m.onHost(op, raw.At(uintptr(op.Encoded.At), op.Encoded.Bytes), raw.At(uintptr(op.Summands.At), op.Summands.Bytes))
}

func (m *Memory) onHost(op *plan.Op, encoded, summands []byte) error {
	if op.Changes != nil {
		return m.changesOnHost(op.Changes, encoded)
	}
	tensor := m.tensor(op)
	call := kernel.Job{
		Spec: op.Codec, Decode: op.Decode, Data: encoded, Offsets: op.Offsets,
		Tensor: tensor.host, DType: tensor.DType, Factor: m.factor(op), Terms: max(op.Terms, 1), Saturate: op.Saturate,
		Sum: op.Sum, Summands: summands, SummandOffsets: op.SummandOffsets, Key: m.key(op),
	}
	if op.Feedback {
		call.Residual = unsafe.Slice((*float32)(unsafe.Pointer(unsafe.SliceData(m.Residual.host))), m.Residual.Len)[op.Origin:]
	}
	return kernel.Run(call, op.Pieces)
}

// GPU enqueues kernels.
type GPU interface {
	Run(stream uintptr, call gpukernel.Job, pieces []format.Piece) error
}

// OnGPU enqueues an op. Its plan was made with gpukernel.ScratchBytes.
func (m *Memory) OnGPU(op *plan.Op, gpu GPU, stream, workspace uintptr) error {
	tensor, terms := m.tensor(op), max(op.Terms, 1)
	call := gpukernel.Job{
		Spec: op.Codec, Decode: op.Decode, Bytes: workspace + uintptr(op.Encoded.At), Offsets: op.Offsets,
		Values: tensor.Addr, DType: tensor.DType, Factor: m.factor(op), Terms: terms, TermBytes: op.Encoded.Bytes / terms, Saturate: op.Saturate,
		Sum: op.Sum, Summands: workspace + uintptr(op.Summands.At), SummandBytes: op.Summands.Bytes / max(op.Sum.Terms, 1),
		SummandOffsets: op.SummandOffsets, Scratch: workspace + uintptr(op.Scratch.At), Key: m.key(op),
	}
	if op.Feedback {
		call.Residual = m.Residual.At(op.Origin)
	}
	return gpu.Run(stream, call, op.Pieces)
}

func (m *Memory) tensor(op *plan.Op) Buffer {
	switch {
	case op.Decode:
		return m.Dst
	case op.Sum.Terms > 0:
		return Buffer{DType: m.Dst.DType}
	}
	return m.Src
}

func (m *Memory) factor(op *plan.Op) float32 {
	switch {
	case op.Decode:
		return op.Factor
	case op.Feedback && op.Rescale:
		return cmp.Or(m.ResidualFactor, 1)
	}
	return 1
}

func (m *Memory) key(op *plan.Op) uint64 {
	codec := op.Codec
	if op.Decode || !codec.Stochastic() {
		return 0
	}
	if m.Seed != 0 {
		codec = codec.WithSeed(m.Seed)
	}
	return codec.Key(m.Steps[op.Rounding])
}
