package kernels

import (
	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/raw"
)

// Buffer is a tensor in host or device memory.
type Buffer struct {
	Addr  uintptr
	Len   int // in values
	DType format.DType
	host  []byte
}

// Host describes a tensor in host memory.
func Host(t format.Tensor) Buffer {
	return Buffer{raw.Address(t.Bytes()), t.Len(), t.DType(), t.Bytes()}
}

// Float32s describes values in host memory.
func Float32s(values []float32) Buffer { return Host(format.View(raw.Bytes(values), format.Float32)) }

// Bytes is the memory of a tensor on the host.
func (b Buffer) Bytes() []byte { return b.host }

// At is the address of a value.
func (b Buffer) At(index int) uintptr { return b.Addr + uintptr(index*b.DType.Size()) }

// Slice returns a part of b, in values.
func (b Buffer) Slice(offset, length int) Buffer {
	part := Buffer{Addr: b.At(offset), Len: length, DType: b.DType}
	if b.host != nil {
		part.host = b.host[offset*b.DType.Size():][:length*b.DType.Size()]
	}
	return part
}

// Overlaps reports whether two buffers share memory.
func (b Buffer) Overlaps(other Buffer) bool {
	return b.Len > 0 && other.Len > 0 && b.Addr < other.At(other.Len) && other.Addr < b.At(b.Len)
}
