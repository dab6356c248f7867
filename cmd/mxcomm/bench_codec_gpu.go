package main

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/compress/gpu"
	"github.com/mxcomm/mxcomm/internal/codec/sample"
	"github.com/mxcomm/mxcomm/internal/gpu/driver"
	"github.com/mxcomm/mxcomm/internal/tool/codecbench"
)

func init() {
	for _, platform := range []string{driver.CUDA, driver.HIP} {
		codecBenchDevices[platform] = func(ctx context.Context, c compress.Codec, s codecbench.Shape) (codecbench.Result, error) {
			return benchCodecOnGPU(ctx, platform, c, s)
		}
	}
}

// benchCodecOnGPU times a codec on the first visible device.
func benchCodecOnGPU(ctx context.Context, platform string, c compress.Codec, s codecbench.Shape) (r codecbench.Result, err error) {
	pieces, n, size, err := s.Pieces(c)
	if err != nil {
		return r, err
	}
	device, err := gpu.Open(platform, 0)
	if err != nil {
		return r, err
	}
	defer device.Close()
	raw, err := driver.Open(platform, 0)
	if err != nil {
		return r, err
	}
	defer raw.Close()
	width := s.DType.Size()
	var buffers [3]gpu.Buffer
	for i, length := range []int{n * width, n * width, size} {
		if buffers[i], err = device.Alloc(length); err != nil {
			return r, err
		}
		defer func() { err = errors.Join(err, device.Free(buffers[i])) }()
	}
	src := gpu.Tensor{Ptr: buffers[0].Ptr, Len: n, DType: s.DType}
	dst := gpu.Tensor{Ptr: buffers[1].Ptr, Len: n, DType: s.DType}

	// The tensor is a gaussian over and over, because the host may have less memory than the device.
	cast := compress.MustParse([]string{"none", "bf16", "fp16"}[s.DType])
	want := sample.Gaussian(min(n, 1<<22))
	gaussian := make([]byte, len(want)*width)
	if err := errors.Join(cast.Encode(gaussian, want), cast.Decode(want, gaussian),
		device.Upload(0, gpu.Buffer{Ptr: src.Ptr, Len: len(gaussian)}, gaussian)); err != nil {
		return r, err
	}
	for done := len(gaussian); done < n*width; done *= 2 {
		if err := raw.Copy(0, src.Ptr+uintptr(done), src.Ptr, min(done, n*width-done)); err != nil {
			return r, err
		}
	}

	r = codecbench.Result{Codec: c.String(), Kernel: device.Kernel(), Values: n}
	for _, job := range []struct {
		speed   *float64
		enqueue func() error
	}{
		{&r.CopyGBps, func() error { return raw.Copy(0, dst.Ptr, src.Ptr, n*width) }},
		{&r.EncodeGBps, func() error { return device.Encode(0, c, buffers[2], src, pieces, gpu.EncodeOptions{}) }},
		{&r.DecodeGBps, func() error { return device.Decode(0, c, dst, buffers[2], pieces, compress.DecodeOptions{}) }},
	} {
		took, err := medianOnGPU(ctx, raw, job.enqueue)
		if err != nil {
			return r, err
		}
		*job.speed = float64(n*width) / float64(took.Nanoseconds())
	}

	// Check the last whole gaussian, decoded over zeros so that the copy cannot pass for a result.
	last := gpu.Buffer{Ptr: dst.Ptr + uintptr((n/len(want)-1)*len(gaussian)), Len: len(gaussian)}
	got := make([]float32, len(want))
	clear(gaussian)
	err = errors.Join(device.Upload(0, last, gaussian), device.Decode(0, c, dst, buffers[2], pieces, compress.DecodeOptions{}),
		device.Download(0, gaussian, last), cast.Decode(got, gaussian))
	r.RelError = sample.RelError(got, want)
	return r, err
}

// medianOnGPU is the device's time for what enqueue puts on the default stream.
func medianOnGPU(ctx context.Context, c *driver.Context, enqueue func() error) (_ time.Duration, err error) {
	// Several in a row keep the device busy while the next one is launched.
	const turns, inARow = 7, 8
	var marks [2]driver.Event
	for i := range marks {
		if marks[i], err = c.NewTimingEvent(); err != nil {
			return 0, err
		}
		defer func() { err = errors.Join(err, c.DestroyEvent(marks[i])) }()
	}
	times := make([]time.Duration, turns)
	for i := range times {
		errs := []error{ctx.Err(), enqueue(), c.Record(0, marks[0])}
		for range inARow {
			errs = append(errs, enqueue())
		}
		errs = append(errs, c.Record(0, marks[1]), c.SynchronizeEvent(marks[1]))
		times[i], err = c.Elapsed(marks[0], marks[1])
		if err := cmp.Or(append(errs, err)...); err != nil {
			return 0, err
		}
	}
	slices.Sort(times)
	return max(times[turns/2]/inARow, 1), nil
}
