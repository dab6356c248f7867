// Package compress encodes tensors in host memory to MX4, FP8 and other small
// number formats, and decodes them, with SIMD kernels chosen at run time.
//
// The caller owns both buffers, and they must not overlap. Calls are safe for
// concurrent use, allocate nothing, and spread large buffers over up to
// GOMAXPROCS cores. Every kernel gives the same bits, whatever the thread's
// flush-to-zero setting. docs/formats.md describes the layouts.
package compress

import (
	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/codec/kernel"
)

// Codec is a number format with its group size and options. Codecs are
// comparable, and the zero Codec is "none".
type Codec format.Spec

// Parse reads a codec's name. Letter case and spaces around the parts do not
// matter. The names are
//
//	none, bf16, fp16
//	mx4[:8|16|32][:even|floor|ceil|nearest|stochastic[=SEED]]
//	e4m3fn|e5m2|e4m3fnuz|e5m2fnuz|int8[:GROUP|:row]
//
// GROUP is a power of two from 8 to 4096, and a group left out is 32. Here
// "fp8" stands for e4m3fn; an exchange picks the job's native form instead.
func Parse(name string) (Codec, error) {
	s, err := format.Parse(name)
	return Codec(s), err
}

// MustParse is Parse for names known to be valid. It panics on any other.
func MustParse(name string) Codec {
	c, err := Parse(name)
	if err != nil {
		panic(err)
	}
	return c
}

// String is the canonical name, which Parse reads back.
func (c Codec) String() string { return format.Spec(c).String() }

// Size is the encoded size in bytes of rows rows of cols values. Groups never
// span rows: each row is filled with zeros to whole groups.
func (c Codec) Size(rows, cols int) int { return format.Spec(c).Size(rows, cols) }

// Encode encodes src as one row. len(dst) must be c.Size(1, len(src)).
func (c Codec) Encode(dst []byte, src []float32) error {
	return c.EncodePieces(dst, Float32s(src), []Piece{{Rows: 1, Cols: len(src)}}, EncodeOptions{})
}

// Decode decodes one row. len(src) must be c.Size(1, len(dst)).
func (c Codec) Decode(dst []float32, src []byte) error {
	return c.DecodePieces(Float32s(dst), src, []Piece{{Rows: 1, Cols: len(dst)}}, DecodeOptions{})
}

// Kernel names the kernel in use: "avx512", "avx2", "neon" or "scalar". It is
// the fastest that this CPU runs, unless MXCOMM_KERNEL names one. If that one
// cannot run, Kernel and every encoding and decoding call return an error.
func Kernel() (string, error) { return kernel.Name() }
