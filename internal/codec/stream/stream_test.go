package stream

import (
	"bytes"
	"math"
	"slices"
	"testing"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/codec/sample"
)

type memory []float32

func (m memory) ReadAt(dst []float32, offset int64) error {
	copy(dst, m[offset:])
	return nil
}

func (m memory) WriteAt(src []float32, offset int64) error {
	copy(m[offset:], src)
	return nil
}

func TestPartsEqualOneCall(t *testing.T) {
	values := sample.Gaussian(2*Part + 13)
	values[Part+5] = -40 // the peak is in neither the first part nor the last
	poisoned := slices.Clone(values)
	poisoned[Part+9] = float32(math.NaN())
	for _, name := range []string{"none", "bf16", "mx4:8", "mx4:16:stochastic=7", "e4m3fn:4096", "e5m2:row", "int8:row", "rot3"} {
		c := compress.MustParse(name)
		for _, src := range []memory{nil, values[:1], values[:Part], values, poisoned} {
			n := int64(len(src))
			var got bytes.Buffer
			want := make([]byte, c.Size(1, len(src)))
			if err := c.Encode(want, src); err != nil {
				t.Fatal(err)
			}
			if err := Encode(t.Context(), &got, src, n, c); err != nil || !bytes.Equal(got.Bytes(), want) {
				t.Fatalf("%v, %d values: other bytes than Encode's: %v", c, n, err)
			}
			if filled, err := Count(c, int64(len(want))); err != nil || filled < n || c.Size(1, int(filled)) != len(want) || c.Size(1, int(filled)+1) == len(want) {
				t.Errorf("%v, %d values: Count gives %d, %v", c, n, filled, err)
			}

			decoded, whole := make(memory, n), make(memory, n)
			if err := c.Decode(whole, want); err != nil {
				t.Fatal(err)
			}
			err := Decode(t.Context(), decoded, bytes.NewReader(want), n, c)
			if err != nil || !slices.EqualFunc(decoded, whole, func(a, b float32) bool { return math.Float32bits(a) == math.Float32bits(b) }) {
				t.Fatalf("%v, %d values: other values than Decode's: %v", c, n, err)
			}
		}
	}
}
