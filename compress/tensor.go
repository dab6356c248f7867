package compress

import (
	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/raw"
)

// DType is the type of a tensor's values. Its Size method gives the bytes of one.
type DType = format.DType

// The types of value that a tensor can hold.
const (
	Float32  DType = format.Float32
	BFloat16 DType = format.BFloat16
	Float16  DType = format.Float16
)

// Tensor is a flat view of the caller's memory. The zero Tensor is empty.
type Tensor format.Tensor

// Float32s views float32 values as a Tensor.
func Float32s(values []float32) Tensor { return view(values, Float32) }

// BFloat16s views the bits of bfloat16 values as a Tensor.
func BFloat16s(bits []uint16) Tensor { return view(bits, BFloat16) }

// Float16s views the bits of IEEE half-precision values as a Tensor.
func Float16s(bits []uint16) Tensor { return view(bits, Float16) }

func view[T float32 | uint16](s []T, dtype DType) Tensor {
	return Tensor(format.View(raw.Bytes(s), dtype))
}

// Len is the number of values.
func (t Tensor) Len() int { return format.Tensor(t).Len() }

// DType is the type of the values.
func (t Tensor) DType() DType { return format.Tensor(t).DType() }

func (t Tensor) bytes() []byte { return format.Tensor(t).Bytes() }
