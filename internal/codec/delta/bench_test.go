package delta

import (
	"bytes"
	"testing"
	"time"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// benchBytes is the size of each buffer, which is beyond the last-level cache.
const benchBytes = 64 << 20

// BenchmarkCodec reports GB/s of weights on one thread, beside a copy of them. Each
// figure is that of the quickest turn, since other work on the machine only adds time.
func BenchmarkCodec(b *testing.B) {
	for _, dtype := range dtypes {
		step := func(rate float64) func() (before, after []byte) {
			return func() (before, after []byte) {
				const copies = 8 // Drawing every weight would take longer than the benchmark.
				before, after = weights(benchBytes/copies/dtype.Size(), dtype, rate, 1)
				return bytes.Repeat(before, copies), bytes.Repeat(after, copies)
			}
		}
		for _, c := range []struct {
			name string
			data func() (before, after []byte)
		}{
			{"6e-4", step(6e-4)}, {"1e-4", step(1e-4)}, {"1e-6", step(1e-6)}, {"unchanged", step(0)},
			{"random", func() (before, after []byte) { return randomBits(benchBytes, 1), randomBits(benchBytes, 2) }},
			{"zero-base", func() (before, after []byte) { _, after = step(0)(); return make([]byte, benchBytes), after }},
			{"no-base", func() (before, after []byte) { _, after = step(0)(); return nil, after }},
		} {
			b.Run(Kernel()+"/"+dtype.String()+"/"+c.name, func(b *testing.B) {
				before, after := c.data()
				benchmark(b, before, after, dtype)
			})
		}
	}
}

func benchmark(b *testing.B, before, after []byte, dtype format.DType) {
	count := len(after) / dtype.Size()
	sender, receiver := make([]byte, len(before)), make([]byte, len(before))
	message, got := make([]byte, Bound(count, dtype)), make([]byte, len(after))
	speeds, length := map[string]float64{}, 0
	timed := func(unit string, work func()) {
		start := time.Now()
		work()
		speeds[unit] = max(speeds[unit], float64(len(after))/1e9/time.Since(start).Seconds())
	}
	for b.Loop() {
		copy(sender, before)
		copy(receiver, before)
		timed("copy-GB/s", func() { copy(got, after) })
		clear(got)
		var err error
		timed("encode-GB/s", func() { length = Encode(message, after, sender, dtype) })
		timed("decode-GB/s", func() { err = Decode(got, receiver, message[:length], dtype) })
		if err != nil || !bytes.Equal(got, after) || !bytes.HasPrefix(after, sender) || !bytes.HasPrefix(after, receiver) {
			b.Fatal("the values or a base differ:", err)
		}
	}
	for unit, speed := range speeds {
		b.ReportMetric(speed, unit)
	}
	b.ReportMetric(8*float64(length)/float64(count), "bits/weight")
	b.ReportMetric(0, "ns/op")
}
