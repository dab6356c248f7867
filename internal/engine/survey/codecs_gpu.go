package survey

import (
	"context"
	"errors"
	"time"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/compress/gpu"
	"github.com/mxcomm/mxcomm/internal/codec/sample"
	"github.com/mxcomm/mxcomm/topology"
)

// TimeGPU fills in the codecs' speeds on a device. It borrows 128 MiB there.
func TimeGPU(ctx context.Context, device *gpu.Device, codecs []topology.Codec) (err error) {
	const fewest, most, rounds = 1 << 12, 1 << 24, 3
	memory, err := device.Alloc(8 * most)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, device.Free(memory)) }()
	gaussian := make([]byte, 4<<20)
	if err := (compress.Codec{}).Encode(gaussian, sample.Gaussian(len(gaussian)/4)); err != nil {
		return err
	}
	for at := 0; at < 4*most; at += len(gaussian) {
		if err := device.Upload(0, gpu.Buffer{Ptr: memory.Ptr + uintptr(at), Len: len(gaussian)}, gaussian); err != nil {
			return err
		}
	}
	values, launches := fewest, 1
	pass := func(decode bool) func(compress.Codec) error {
		return func(c compress.Codec) (err error) {
			tensor := gpu.Tensor{Ptr: memory.Ptr, Len: values}
			encoded := gpu.Buffer{Ptr: memory.Ptr + 4*most, Len: c.Size(1, values)}
			pieces := []compress.Piece{{Rows: 1, Cols: values, Stride: values}}
			for i := 0; i < launches && err == nil; i++ {
				if decode {
					err = device.Decode(0, c, tensor, encoded, pieces, compress.DecodeOptions{})
				} else {
					err = device.Encode(0, c, encoded, tensor, pieces, gpu.EncodeOptions{})
				}
			}
			return errors.Join(err, device.Synchronize(0))
		}
	}
	// A pass grows until launching and waiting are a small part of it. Each size
	// gets a few tries, since another process may hold the device for a while.
	const longEnough, tries, mostLaunches = time.Millisecond, 3, 16
	for slow := 0; slow < tries && launches < mostLaunches; {
		start := time.Now()
		if err := pass(false)(compress.MustParse("mx4:16")); err != nil {
			return err
		}
		switch {
		case time.Since(start) >= longEnough:
			slow++
		case values < most:
			values, slow = 4*values, 0
		default:
			launches, slow = 4*launches, 0
		}
	}
	return timeCodecs(ctx, codecs, values*launches, rounds, pass(false), pass(true))
}
