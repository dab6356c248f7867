package main

// #include "mxcomm.h"
import "C"

import (
	"unsafe"

	"github.com/mxcomm/mxcomm/compress"
)

// maxValues keeps every size far from overflow.
const maxValues = 1 << 48

// Pieces are passed on without a copy, so this fails to compile if the two types differ in size.
var _ [unsafe.Sizeof(compress.Piece{})]byte = [C.sizeof_mxcomm_piece]byte{}

// call is the checked arguments of one encode or decode.
type call struct {
	codec  compress.Codec
	job    *C.mxcomm_job
	pieces []compress.Piece
}

func (c call) encode() error {
	if c.job.platform != C.MXCOMM_CPU {
		return c.encodeOnGPU()
	}
	o := compress.EncodeOptions{Step: uint64(c.job.step), ResidualFactor: float32(c.job.residual_factor)}
	if c.job.residual != nil {
		o.Residual = unsafe.Slice((*float32)(c.job.residual), c.job.length)
	}
	return c.codec.EncodePieces(c.hostBytes(), c.hostTensor(), c.pieces, o)
}

func (c call) decode() error {
	o := compress.DecodeOptions{Factor: float32(c.job.factor), Add: c.job.add != 0, Terms: int(c.job.terms)}
	if c.job.platform != C.MXCOMM_CPU {
		return c.decodeOnGPU(o)
	}
	return c.codec.DecodePieces(c.hostTensor(), c.hostBytes(), c.pieces, o)
}

func (c call) hostBytes() []byte { return unsafe.Slice((*byte)(c.job.encoded), c.job.size) }

func (c call) hostTensor() compress.Tensor {
	switch c.job.dtype {
	case C.MXCOMM_BFLOAT16:
		return compress.BFloat16s(unsafe.Slice((*uint16)(c.job.values), c.job.length))
	case C.MXCOMM_FLOAT16:
		return compress.Float16s(unsafe.Slice((*uint16)(c.job.values), c.job.length))
	default:
		return compress.Float32s(unsafe.Slice((*float32)(c.job.values), c.job.length))
	}
}
