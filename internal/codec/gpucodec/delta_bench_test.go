package gpucodec

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/mxcomm/mxcomm/internal/codec/delta"
	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/codec/gpukernel"
	"github.com/mxcomm/mxcomm/internal/gpu/driver/drivertest"
)

// benchBytes is the weights of one timed round. They are many times a GPU's cache, so each message comes from memory.
const benchBytes = 256 << 20

// BenchmarkDelta gives the median speeds of a real GPU, in bytes of weights. A round takes
// one message after another, each with a call of its own, and the copy is the driver's.
func BenchmarkDelta(b *testing.B) {
	for _, platform := range []string{"cuda", "hip"} {
		b.Run(platform, func(b *testing.B) {
			d := drivertest.Open(b, Open, platform)
			for _, c := range []struct {
				dtype format.DType
				rate  float64
			}{{format.BFloat16, 1e-4}, {format.BFloat16, 0}, {format.BFloat16, 1e-6}, {format.BFloat16, 6e-4}, {format.BFloat16, 1}, {format.Float32, 1e-4}} {
				before, after := weights(c.dtype, 8<<20/c.dtype.Size(), c.rate, rand.New(rand.NewPCG(1, 1)))
				for _, shape := range []struct{ times, skew int }{{1, 0}, {8, 0}, {8, c.dtype.Size()}} {
					b.Run(fmt.Sprintf("%v/rate=%g/%dMiB/skew=%d", c.dtype, c.rate, 8*shape.times, shape.skew), func(b *testing.B) {
						benchmarkDelta(b, d, c.dtype, bytes.Repeat(before, shape.times), bytes.Repeat(after, shape.times), shape.skew)
					})
				}
			}
		})
	}
}

func benchmarkDelta(b *testing.B, d *Device, dtype format.DType, before, after []byte, skew int) {
	c, size, count := d.context, len(after), len(after)/dtype.Size()
	old, fresh, verdict := upload(b, d, before), upload(b, d, after), newVerdict(b, d)
	scratch := alloc(b, d, gpukernel.DeltaScratchBytes(count, dtype))
	list := make([]gpukernel.DeltaMessage, benchBytes/size)
	for i := range list {
		room := delta.Bound(count, dtype)
		list[i] = gpukernel.DeltaMessage{
			Values: alloc(b, d, size+skew) + uintptr(skew), Base: alloc(b, d, size), Bytes: alloc(b, d, room), Count: count, Based: count, Room: room,
		}
	}
	start, end := must(c.NewTimingEvent()), must(c.NewTimingEvent())
	defer func() { check(errors.Join(c.DestroyEvent(start), c.DestroyEvent(end))) }()
	times := map[string][]time.Duration{}
	// The untimed copies also keep the GPU busy while the host gets ahead with its launches.
	round := func(name string, values uintptr, call func(gpukernel.DeltaMessage) error) {
		for _, m := range list {
			check(errors.Join(c.Copy(d.stream, m.Base, old, size), c.Copy(d.stream, m.Values, values, size)))
		}
		check(c.Record(d.stream, start))
		for _, m := range list {
			check(call(m))
		}
		check(errors.Join(c.Record(d.stream, end), c.Synchronize(d.stream)))
		times[name] = append(times[name], must(c.Elapsed(start, end)))
	}
	stream := uintptr(d.stream)
	check(d.PrepareDelta())
	for b.Loop() {
		round("copy", fresh, func(m gpukernel.DeltaMessage) error { return c.Copy(d.stream, m.Base, m.Values, size) })
		round("encode", fresh, func(m gpukernel.DeltaMessage) error { return d.EncodeDelta(stream, dtype, m, scratch) })
		round("decode", old, func(m gpukernel.DeltaMessage) error {
			return d.DecodeDelta(stream, dtype, []gpukernel.DeltaMessage{m}, verdict)
		})
	}
	want, last := encodeOnCPU(dtype, before, after), list[len(list)-1]
	if _, err := readVerdict(d, verdict); err != nil || !bytes.Equal(download(d, last.Bytes, len(want)), want) ||
		!bytes.Equal(download(d, last.Values, size), after) || !bytes.Equal(download(d, last.Base, size), after) {
		b.Fatalf("the message, the values or the base differ from the CPU's, with the verdict %v", err)
	}
	for name, all := range times {
		slices.Sort(all)
		b.ReportMetric(benchBytes/float64(all[len(all)/2].Nanoseconds()), name+"-GB/s")
	}
	b.ReportMetric(float64(8*len(want))/float64(count), "bits/value")
	b.ReportMetric(0, "ns/op")
}
