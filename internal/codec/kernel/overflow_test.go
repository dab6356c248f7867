//go:build unix

package kernel

import (
	"encoding/binary"
	"math"
	"slices"
	"testing"

	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/raw"
)

// finiteValues is every finite 16-bit value, or the largest float32 ones and a sweep of the two top binades.
func finiteValues(dtype format.DType) (tensor []byte) {
	for i := range uint32(1 << 16) {
		if dtype == format.Float32 {
			tensor = binary.LittleEndian.AppendUint32(tensor, i<<31|(infBits-1-[...]uint32{i / 4, 255 * i}[i/2%2]))
		} else if value := binary.LittleEndian.AppendUint16(nil, uint16(i)); magnitude(load(value, dtype, 0)) < infBits {
			tensor = append(tensor, value...)
		}
	}
	return tensor
}

func TestOneRoundTripNeverOverflows(t *testing.T) {
	names := []string{"mx4:8:even", "mx4:8:floor", "mx4:8:ceil", "mx4:8:nearest", "mx4:8:stochastic", "mx4:16", "mx4:32:stochastic"}
	for _, kind := range []string{"e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "int8"} {
		names = append(names, kind+":8", kind+":row")
	}
	eachKernel(t, func(t *testing.T, k kernel) {
		for dtype := range dtypes {
			values := finiteValues(dtype)
			n := len(values) / dtype.Size()
			for _, name := range names {
				// Each value is a group's largest, and then lies among its neighbours.
				for _, p := range []format.Piece{{Rows: n, Cols: 1, Stride: 1}, {Rows: 1, Cols: n}} {
					s, pieces := mustParse(name), []format.Piece{p}
					c := Job{Spec: s, Data: make([]byte, sizeOf(s, pieces)), Tensor: values, DType: dtype, Factor: 1, Terms: 1, Key: *seed}
					k.run(&c, pieces)
					c.Decode, c.Tensor = true, make([]byte, len(values))
					k.run(&c, pieces)
					for i := range n {
						if got := load(c.Tensor, dtype, i); magnitude(got) >= infBits {
							t.Fatalf("%s takes the %v %g to %g, in rows of %d", name, dtype, load(values, dtype, i), got, p.Cols)
						}
					}
				}
			}
		}
	})
}

func TestOnlyRealOverflowsReachInfinityInFloat16(t *testing.T) {
	const n = 48
	s, pieces, inf := mustParse("mx4:16"), []format.Piece{{Rows: 1, Cols: n}}, float32(math.Inf(1))
	eachKernel(t, func(t *testing.T, k kernel) {
		terms := func(values ...float32) (data []byte) {
			for _, x := range values {
				data = append(data, k.encodeRow(s, slices.Repeat([]float32{x}, n), 0)...)
			}
			return data
		}
		for _, c := range []struct {
			terms    []float32
			dtype    format.DType
			factor   float32
			saturate bool
			want     float32
		}{
			{[]float32{65504}, format.Float16, 1, false, 65504},
			{[]float32{-65504}, format.Float16, 1, false, -65504},
			{[]float32{65504}, format.Float32, 1, false, 65536},
			{[]float32{65504}, format.BFloat16, 1, false, 65536},
			{[]float32{65504}, format.Float16, 0.5, false, 32752},
			{[]float32{65504}, format.Float16, 2, false, inf},
			{[]float32{0, 65504, -32768}, format.Float16, 1, false, 32736},
			{[]float32{65504, 65504}, format.Float16, 0.5, false, 65504},
			{[]float32{40000, 40000}, format.Float16, 1, false, inf},
			{[]float32{98304}, format.Float16, 1, false, inf},
			{[]float32{-98304}, format.Float16, 1, true, -65504},
		} {
			got := make([]byte, n*c.dtype.Size())
			k.run(&Job{
				Spec: s, Decode: true, Data: terms(c.terms...), Tensor: got, DType: c.dtype,
				Factor: c.factor, Terms: len(c.terms), Saturate: c.saturate,
			}, pieces)
			if first, last := load(got, c.dtype, 0), load(got, c.dtype, n-1); first != c.want || last != c.want {
				t.Errorf("%+v: got %g and %g", c, first, last)
			}
		}
		for _, c := range []struct {
			terms []float32
			want  float32
		}{{[]float32{65504, 0}, 65536}, {[]float32{40000, 40000}, nan}} {
			sum := Job{
				Spec: s, Data: make([]byte, s.Size(1, n)), DType: format.Float16, Factor: 1, Terms: 1,
				Sum: format.Sum{Spec: s, Terms: 2, Factor: 1, Limit: 65520}, Summands: terms(c.terms...),
			}
			k.run(&sum, pieces)
			if d := firstDifference(raw.Bytes(k.decodeRow(s, sum.Data, n)), raw.Bytes(slices.Repeat([]float32{c.want}, n))); d != "" {
				t.Errorf("the sum of %v differs %s", c.terms, d)
			}
		}
	})
}
