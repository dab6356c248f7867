package compress_test

import (
	"fmt"
	"testing"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/codec/sample"
)

// BenchmarkPieces times the options that `mxcomm bench codec` leaves out, in
// and out of cache. Run it with -cpu 1 for one core; MB/s count float32 values.
func BenchmarkPieces(b *testing.B) {
	for _, values := range []int{1 << 15, 1 << 25} {
		src, dst := sample.Gaussian(values), sample.Gaussian(values)
		run := func(name string, bytes int, f func() error) {
			b.Run(fmt.Sprintf("%d/%s", values, name), func(b *testing.B) {
				b.SetBytes(int64(bytes))
				for b.Loop() {
					if err := f(); err != nil {
						b.Fatal(err)
					}
				}
			})
		}
		run("copy", 4*values, func() error { copy(dst, src); return nil })
		for _, name := range []string{"mx4:16", "e4m3fn:32", "bf16"} {
			c := compress.MustParse(name)
			const terms = 4
			all, part := []compress.Piece{{Rows: 1, Cols: values}}, []compress.Piece{{Rows: 1, Cols: values / terms}}
			data := make([]byte, c.Size(1, values))
			encode := func(o compress.EncodeOptions) func() error {
				return func() error { return c.EncodePieces(data, compress.Float32s(src), all, o) }
			}
			decode := func(p []compress.Piece, o compress.DecodeOptions) func() error {
				return func() error { return c.DecodePieces(compress.Float32s(dst), data, p, o) }
			}
			run(name+"/encode", 4*values, encode(compress.EncodeOptions{}))
			run(name+"/feedback", 4*values, encode(compress.EncodeOptions{Residual: dst}))
			run(name+"/decode", 4*values, decode(all, compress.DecodeOptions{}))
			run(name+"/factor", 4*values, decode(all, compress.DecodeOptions{Factor: 0.125}))
			run(name+"/add", 4*values, decode(all, compress.DecodeOptions{Add: true}))
			run(name+"/terms", 4*values, decode(part, compress.DecodeOptions{Terms: terms}))
		}
	}
}
