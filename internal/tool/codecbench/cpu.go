package codecbench

import (
	"context"
	"errors"
	"runtime"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/codec/sample"
	"github.com/mxcomm/mxcomm/internal/raw"
)

// CPU times a codec on one thread. It sets GOMAXPROCS while it runs.
func CPU(ctx context.Context, c compress.Codec, s Shape) (Result, error) {
	kernel, err := compress.Kernel()
	if err != nil {
		return Result{}, err
	}
	pieces, n, size, err := s.Pieces(c)
	if err != nil {
		return Result{}, err
	}
	runtime.GC() // The last codec's buffers.
	want, got, data := sample.Gaussian(n), make([]float32, n), make([]byte, size)
	srcBytes, dstBytes := raw.Bytes(want), raw.Bytes(got)
	src, dst := compress.Float32s(want), compress.Float32s(got)
	var cast compress.Codec
	if s.DType != compress.Float32 {
		view := compress.BFloat16s
		if cast = compress.MustParse("bf16"); s.DType == compress.Float16 {
			view, cast = compress.Float16s, compress.MustParse("fp16")
		}
		srcBits, dstBits := make([]uint16, n), make([]uint16, n)
		src, dst, srcBytes, dstBytes = view(srcBits), view(dstBits), raw.Bytes(srcBits), raw.Bytes(dstBits)
		if err := errors.Join(cast.Encode(srcBytes, want), cast.Decode(want, srcBytes)); err != nil {
			return Result{}, err
		}
	}

	procs := runtime.GOMAXPROCS(1)
	seconds, err := Fastest(ctx,
		func() error { copy(dstBytes, srcBytes); return nil },
		func() error { return c.EncodePieces(data, src, pieces, compress.EncodeOptions{}) },
		func() error { return c.DecodePieces(dst, data, pieces, compress.DecodeOptions{}) })
	runtime.GOMAXPROCS(procs)
	if err != nil {
		return Result{}, err
	}

	// Decode once more, so that what the copy left cannot pass for a result.
	clear(dstBytes)
	err = c.DecodePieces(dst, data, pieces, compress.DecodeOptions{})
	if s.DType != compress.Float32 {
		err = errors.Join(err, cast.Decode(got, dstBytes))
	}
	gb := float64(len(srcBytes)) / 1e9
	return Result{
		Codec: c.String(), Kernel: kernel, Values: n, RelError: sample.RelError(got, want),
		CopyGBps: gb / seconds[0], EncodeGBps: gb / seconds[1], DecodeGBps: gb / seconds[2],
	}, err
}
