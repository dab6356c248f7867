package savings

import (
	"bytes"
	"context"
	"encoding/xml"
	"errors"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/codec/sample"
	"github.com/mxcomm/mxcomm/internal/codec/stream"
)

type memory []float32

func (m memory) ReadAt(dst []float32, offset int64) error {
	copy(dst, m[offset:])
	return nil
}

func measure(t *testing.T, values memory, rows int, names ...string) []Result {
	t.Helper()
	return measureAs(t, compress.Float32, values, rows, names...)
}

func measureAs(t *testing.T, dtype compress.DType, values memory, rows int, names ...string) []Result {
	t.Helper()
	var codecs []compress.Codec
	for _, name := range names {
		codecs = append(codecs, compress.MustParse(name))
	}
	var done int64
	n := int64(len(values))
	results, err := NewMeter(codecs, func(values int64) { done += values }).Measure(t.Context(), Matrix{values, int64(rows), n / int64(rows), 4 * n, dtype})
	if err != nil || done != n {
		t.Fatalf("progress reached %d of %d: %v", done, n, err)
	}
	return results
}

func TestKnownValues(t *testing.T) {
	// The scale is 1: 5 rounds to 6, and 0.125 and -0.125 to 0.
	got := measure(t, memory{6, 5, 0.125, -0.125, 0, 1, -2, float32(math.Copysign(0, -1))}, 1, "mx4:8")[0]
	if got.EncodedBytes != 5 || got.RawBytes != 32 || got.MaxError != 1 || got.Flushed != 2 || got.RelError != math.Sqrt(1.03125/66.03125) {
		t.Errorf("got %+v", got)
	}
	if zeros := measure(t, make(memory, 8), 1, "mx4:8")[0]; zeros.RelError != 0 || zeros.Flushed != 0 {
		t.Errorf("zeros: got %+v", zeros)
	}
}

func TestNonFiniteValuesAreCountedApart(t *testing.T) {
	values := slices.Repeat(memory{1}, 16)
	values[0], values[1], values[2] = float32(math.NaN()), float32(math.Inf(-1)), 1<<20
	for i, r := range measure(t, values, 1, "none", "fp16", "mx4:8") {
		if r.NonFinite != 2 || r.Lost != []int64{0, 1, 6}[i] || r.RelError != 0 || r.MaxError != 0 {
			t.Errorf("got %+v", r)
		}
	}
}

func TestValuesComeBackInTheirOwnType(t *testing.T) {
	// bf16 rounds the largest float16 up to 65536, which only a wider type holds.
	largest := slices.Repeat(memory{65504}, 8)
	if r := measureAs(t, compress.Float16, largest, 1, "bf16")[0]; r.Lost != 8 {
		t.Errorf("as float16: %+v", r)
	}
	if r := measureAs(t, compress.Float32, largest, 1, "bf16")[0]; r.Lost != 0 || r.MaxError != 32 {
		t.Errorf("as float32: %+v", r)
	}
	// int8 gives 0.75 back as 95/127, which bfloat16 rounds to 0.74609375.
	row := append(slices.Repeat(memory{0.75}, stream.Part+6), 1)
	wide, narrow := measure(t, row, 1, "int8:row")[0], measureAs(t, compress.BFloat16, row, 1, "int8:row")[0]
	if math.Abs(wide.MaxError-(0.75-95.0/127)) > 1e-6 || narrow.MaxError != 0.75-0.74609375 {
		t.Errorf("as float32 %+v, and as bfloat16 %+v", wide, narrow)
	}
}

func TestStreamingEqualsOneCall(t *testing.T) {
	names := []string{"mx4:32", "mx4:8:stochastic=3", "int8:row", "e4m3fn:64"}
	for _, shape := range [][2]int{{30_000, 12}, {2, stream.Part + 77}} {
		rows, cols := shape[0], shape[1]
		values := sample.Gaussian(rows * cols)
		for i, got := range measure(t, values, rows, names...) {
			c, pieces := compress.MustParse(names[i]), []compress.Piece{{Rows: rows, Cols: cols, Stride: cols}}
			data, decoded := make([]byte, c.Size(rows, cols)), make([]float32, len(values))
			if err := errors.Join(
				c.EncodePieces(data, compress.Float32s(values), pieces, compress.EncodeOptions{}),
				c.DecodePieces(compress.Float32s(decoded), data, pieces, compress.DecodeOptions{})); err != nil {
				t.Fatal(err)
			}
			want := Result{RelError: sample.RelError(decoded, values)}
			for j, v := range values {
				want.MaxError = max(want.MaxError, math.Abs(float64(decoded[j])-float64(v)))
				if decoded[j] == 0 && v != 0 {
					want.Flushed++
				}
			}
			if math.Abs(got.RelError/want.RelError-1) > 1e-9 || got.MaxError != want.MaxError || got.Flushed != want.Flushed ||
				got.EncodedBytes != int64(len(data)) || got.Values != int64(len(values)) {
				t.Errorf("%v: got %+v, want %+v", shape, got, want)
			}
		}
	}
}

func TestMeasureObeysItsContext(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	_, err := NewMeter([]compress.Codec{{}}, func(int64) { cancel() }).Measure(ctx, Matrix{make(memory, 2*stream.Part), 2, stream.Part, 0, compress.Float32})
	if !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}

func TestPredict(t *testing.T) {
	// Sending takes 3 s encoded, 5 s as bf16 and 10 s as float32, and the work 4 s.
	r, link := Result{Values: 5e9, EncodedBytes: 6e9}, Link{Rate: 8e9, Load: Plain(0.5), Latency: 0.25}
	for work, seconds := range map[Work]float64{KernelWork(10e9, 10e9): 7.5, {Speed: 5e9, Pipelined: true}: 5.5} {
		got := link.Predict(r, work, 2)
		if got.Seconds != seconds || got.BF16Seconds != 5.5 || got.Float32Seconds != 10.5 {
			t.Errorf("%+v: got %+v", work, got)
		}
		bf16, float32 := Link{Rate: got.BF16BreakEven, Load: Plain(0.5)}.Predict(r, work, 1), Link{Rate: got.Float32BreakEven, Load: Plain(0.5)}.Predict(r, work, 1)
		if math.Abs(bf16.Seconds-bf16.BF16Seconds) > 1e-9 || math.Abs(float32.Seconds-float32.Float32Seconds) > 1e-9 {
			t.Errorf("%+v at the break-even speeds: %+v and %+v", work, bf16, float32)
		}
	}
	r.EncodedBytes = 2 * r.Values
	if p := link.Predict(r, Work{Speed: 1e9}, 1); p.BF16BreakEven != 0 || p.Float32BreakEven == 0 {
		t.Errorf("as large as bf16: %+v", p)
	}
}

func TestChart(t *testing.T) {
	results := measure(t, sample.Gaussian(4096), 1, "none", "bf16", "mx4:8")
	var svg struct {
		Texts   []string `xml:"text"`
		Circles []struct {
			X int `xml:"cx,attr"`
			Y int `xml:"cy,attr"`
		} `xml:"circle"`
	}
	if err := xml.NewDecoder(bytes.NewReader(Chart("<script>&\x00", results))).Decode(&svg); err != nil {
		t.Fatal(err)
	}
	if !slices.Contains(svg.Texts, "<script>&\uFFFD") || !strings.Contains(strings.Join(svg.Texts, "|"), "|mx4:8: 6.4× smaller, 10.") {
		t.Errorf("texts are %q", svg.Texts)
	}
	// Each is smaller and less exact than the last: further left, and higher.
	if c := svg.Circles; len(c) != 3 || c[0].X > plotRight || c[1].X >= c[0].X || c[2].X >= c[1].X || c[2].X < plotLeft ||
		c[1].Y >= c[0].Y || c[2].Y >= c[1].Y || c[2].Y < plotTop {
		t.Errorf("points are %v", c)
	}
}
