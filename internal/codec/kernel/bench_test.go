//go:build unix

package kernel

import (
	"testing"
	"time"

	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/codec/sample"
	"github.com/mxcomm/mxcomm/internal/raw"
)

// BenchmarkKernels shows whether the chosen kernel is this CPU's fastest, on one thread
// and out of cache. The tuned kernels take turns, and each reports its best, in GB/s of float32 values.
func BenchmarkKernels(b *testing.B) {
	tensor, kernels := raw.Bytes(sample.Gaussian(1<<26)), available()
	pieces := []format.Piece{{Rows: 1, Cols: len(tensor) / 4}}
	data, decoded := make([]byte, len(tensor)), make([]byte, len(tensor))
	for _, name := range []string{"mx4:8", "mx4:16", "mx4:32", "e4m3fn:32", "int8:32", "bf16", "rot4"} {
		b.Run(name, func(b *testing.B) {
			s, best := mustParse(name), map[string]float64{}
			encode := Job{Spec: s, Data: data[:sizeOf(s, pieces)], Tensor: tensor, Factor: 1, Terms: 1}
			decode := encode
			decode.Decode, decode.Tensor = true, decoded
			timed := func(unit string, job func()) {
				start := time.Now()
				job()
				best[unit] = max(best[unit], float64(len(tensor))/float64(time.Since(start).Nanoseconds()))
			}
			for b.Loop() {
				timed("copy", func() { copy(decoded, tensor) })
				for _, k := range kernels[:len(kernels)-1] {
					timed(k.name+"-encode", func() { k.work(&encode, pieces, nil) })
					timed(k.name+"-decode", func() { k.work(&decode, pieces, nil) })
				}
			}
			b.ReportMetric(0, "ns/op")
			for unit, speed := range best {
				b.ReportMetric(speed, unit)
			}
		})
	}
}
