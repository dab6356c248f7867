package compress_test

import (
	"bytes"
	"errors"
	"fmt"
	"hash/crc32"
	"math"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/mxcomm/mxcomm/compress"
)

// ramp is exact on every platform, and spans many scales.
func ramp(n int) []float32 {
	values := make([]float32, n)
	for i := range values {
		values[i] = float32(math.Ldexp(float64(i*7919%2003-1001), i/50%40-30))
	}
	return values
}

func encode(t *testing.T, c compress.Codec, values []float32, pieces []compress.Piece, o compress.EncodeOptions) []byte {
	t.Helper()
	size := 0
	for _, p := range pieces {
		size += c.Size(p.Rows, p.Cols)
	}
	data := make([]byte, size)
	if err := c.EncodePieces(data, compress.Float32s(values), pieces, o); err != nil {
		t.Fatal(err)
	}
	return data
}

// Other bytes would need another codec name.
func TestWireFormatIsPinned(t *testing.T) {
	for name, want := range map[string]string{
		"none":                "8000 9fa40c4a",
		"bf16":                "4000 7b87427d",
		"fp16":                "4000 b32c6ce4",
		"mx4:8":               "1300 40b30fb7",
		"mx4:16:ceil":         "1260 b0b97f12",
		"mx4:32:nearest":      "1360 ee01b75c",
		"mx4:16:stochastic=7": "1260 ea23e12a",
		"e4m3fn:32":           "2880 c1618d27",
		"e5m2:row":            "2080 68c4e756",
		"e4m3fnuz:8":          "3120 343aeb8e",
		"e5m2fnuz:64":         "2720 c2568b6d",
		"int8:16":             "2800 a72af8e6",
	} {
		pieces := []compress.Piece{{Rows: 20, Cols: 100, Stride: 101}}
		data := encode(t, compress.MustParse(name), ramp(2020), pieces, compress.EncodeOptions{Step: 3})
		if got := fmt.Sprintf("%d %08x", len(data), crc32.ChecksumIEEE(data)); got != want {
			t.Errorf("%q: %q, want %s", name, got, want)
		}
	}
}

func TestStochasticDraws(t *testing.T) {
	values, whole := ramp(4096), []compress.Piece{{Rows: 1, Cols: 4096}}
	seeded, unseeded := compress.MustParse("mx4:16:stochastic=1"), compress.MustParse("mx4:16:stochastic")
	var first compress.EncodeOptions
	want := encode(t, seeded, values, whole, first)
	chunks := []compress.Piece{{Rows: 5, Cols: 16, Stride: 16}, {Offset: 80, Rows: 1, Cols: 4016}}
	if !bytes.Equal(encode(t, seeded, values, chunks, first), want) {
		t.Error("cutting the tensor into chunks changed the draws")
	}
	if bytes.Equal(encode(t, seeded, values, whole, compress.EncodeOptions{Step: 1}), want) {
		t.Error("another step gave the same draws")
	}
	if bytes.Equal(encode(t, compress.MustParse("mx4:16:stochastic=2"), values, whole, first), want) {
		t.Error("another seed gave the same draws")
	}
	if a, b := encode(t, unseeded, values, whole, first), encode(t, unseeded, values, whole, first); bytes.Equal(a, b) {
		t.Error("two calls without a seed gave the same draws")
	}
}

func TestErrorFeedbackCancelsTheError(t *testing.T) {
	const n, steps = 64, 200
	c, whole := compress.MustParse("mx4:16"), []compress.Piece{{Rows: 1, Cols: n}}
	values, residual, sum := make([]float32, n), make([]float32, n), make([]float32, n)
	for i := range values {
		values[i] = float32(math.Sin(float64(i)))
	}
	for range steps {
		data := encode(t, c, values, whole, compress.EncodeOptions{Residual: residual})
		if err := c.DecodePieces(compress.Float32s(sum), data, whole, compress.DecodeOptions{Add: true, Factor: 1. / steps}); err != nil {
			t.Fatal(err)
		}
	}
	for i, x := range values {
		if math.Abs(float64(sum[i]-x)) > 0.002 {
			t.Errorf("the mean of %g is %g", x, sum[i])
		}
	}
	values[0] = float32(math.Inf(1))
	encode(t, c, values, whole, compress.EncodeOptions{Residual: residual})
	if !slices.Equal(residual[:16], make([]float32, 16)) {
		t.Errorf("an infinity left the residual %v", residual[:16])
	}
}

func TestBadCallsWriteNothing(t *testing.T) {
	c, good := compress.MustParse("mx4:8"), compress.Piece{Rows: 1, Cols: 8}
	for _, test := range []struct {
		piece compress.Piece
		bytes int
		words string
	}{
		{compress.Piece{Offset: 8, Rows: 1, Cols: 8}, 11, "take 10 bytes, but the buffer has 11"},
		{compress.Piece{Offset: 8, Rows: 1, Cols: 9}, 10, "take 15 bytes"},
		{compress.Piece{Offset: 25, Rows: 1, Cols: 8}, 10, "piece 1 (offset 25, 1 rows of 8 at stride 0) of a tensor of 32 values runs past"},
		{compress.Piece{Offset: 8, Rows: 2, Cols: 8, Stride: 17}, 15, "runs past"},
		{compress.Piece{Offset: 8, Rows: 3, Cols: 8, Stride: math.MaxInt}, 20, "runs past"},
		{compress.Piece{Offset: math.MaxInt, Rows: 1, Cols: math.MaxInt}, 10, "runs past"},
		{compress.Piece{Offset: 8, Rows: 2, Cols: 8, Stride: 7}, 15, "overlap"},
		{compress.Piece{Offset: -1, Rows: 1, Cols: 8}, 10, "negative"},
		{compress.Piece{Rows: -1, Cols: -8}, 5, "negative"},
	} {
		values, data := ramp(32), bytes.Repeat([]byte{7}, test.bytes)
		tensor, pieces := compress.Float32s(values), []compress.Piece{good, test.piece}
		for _, err := range []error{
			c.EncodePieces(data, tensor, pieces, compress.EncodeOptions{}),
			c.DecodePieces(tensor, data, pieces, compress.DecodeOptions{}),
		} {
			if err == nil || !strings.Contains(err.Error(), test.words) || !strings.Contains(err.Error(), "mx4:8") {
				t.Errorf("%+v gave %v; want %q", test.piece, err, test.words)
			}
		}
		if !slices.Equal(values, ramp(32)) || bytes.Count(data, []byte{7}) != len(data) {
			t.Errorf("%+v changed a buffer", test.piece)
		}
	}
	tensor, data, pieces := compress.Float32s(ramp(32)), make([]byte, 5), []compress.Piece{good}
	for words, err := range map[string]error{
		"residual has 31 values": c.EncodePieces(data, tensor, pieces, compress.EncodeOptions{Residual: ramp(31)}),
		"negative":               c.DecodePieces(tensor, data, pieces, compress.DecodeOptions{Terms: -1}),
		"take 10 bytes":          c.DecodePieces(tensor, data, pieces, compress.DecodeOptions{Terms: 2}),
		"overflow":               c.DecodePieces(tensor, data, pieces, compress.DecodeOptions{Terms: math.MaxInt}),
	} {
		if err == nil || !strings.Contains(err.Error(), words) {
			t.Errorf("got %v; want %q", err, words)
		}
	}
}

func TestEmptyCalls(t *testing.T) {
	for _, c := range []compress.Codec{{}, compress.MustParse("mx4"), compress.MustParse("fp8:row")} {
		pieces := []compress.Piece{{}, {Offset: 5, Rows: 3}, {Cols: 3}}
		for _, err := range []error{
			c.Encode(nil, nil), c.Decode(nil, nil),
			c.EncodePieces(nil, compress.Tensor{}, pieces, compress.EncodeOptions{}),
			c.DecodePieces(compress.Float16s(nil), nil, pieces, compress.DecodeOptions{Terms: 3}),
		} {
			if err != nil {
				t.Error(c, err)
			}
		}
	}
}

// testing.AllocsPerRun would set GOMAXPROCS to 1, and miss the helpers.
func TestCallsAllocateNothing(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(2))
	const large = 1<<22 + 4 // Takes several cores, and stores that bypass the cache.
	values, residual, halves := ramp(large), make([]float32, large), make([]uint16, large)
	for _, name := range []string{"mx4:8", "mx4:16:stochastic", "e4m3fn:row", "int8:8", "bf16", "none"} {
		c := compress.MustParse(name)
		buffer := make([]byte, 2*c.Size(1, large)+1000)
		for _, n := range []int{5000, large - 4} {
			if kernel, _ := compress.Kernel(); n > 5000 && (kernel == "scalar" || name != "mx4:8") {
				continue
			}
			// The runtime allocates now and then, so one clean round of several will do.
			least := uint64(math.MaxUint64)
			for round := 0; round < 30 && least > 0; round++ {
				var before, after runtime.MemStats
				runtime.ReadMemStats(&before)
				pieces, size := []compress.Piece{{Offset: 1, Rows: n / 50, Cols: 20, Stride: 50}}, c.Size(n/50, 20)
				errs := [...]error{
					c.Encode(buffer[:c.Size(1, n)], values[:n]),
					c.DecodePieces(compress.Float32s(values), buffer[:c.Size(1, n)], []compress.Piece{{Offset: 3, Rows: 1, Cols: n}}, compress.DecodeOptions{}),
					c.EncodePieces(buffer[:size], compress.Float32s(values), pieces, compress.EncodeOptions{Residual: residual}),
					c.DecodePieces(compress.BFloat16s(halves), buffer[:2*size], pieces, compress.DecodeOptions{Add: true, Terms: 2}),
				}
				runtime.ReadMemStats(&after)
				if errs != [4]error{} {
					t.Fatal(errs)
				}
				least = min(least, after.Mallocs-before.Mallocs)
			}
			if least > 0 {
				t.Errorf("%s allocates %d times for %d values", name, least, n)
			}
		}
	}
}

func TestAKernelThatCannotRunIsAnError(t *testing.T) {
	if os.Getenv("MXCOMM_KERNEL") != "mmx" {
		cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run", t.Name())
		cmd.Env = append(os.Environ(), "MXCOMM_KERNEL=mmx")
		if output, err := cmd.CombinedOutput(); errors.Is(err, syscall.ENOEXEC) {
			t.Skip("an emulated test cannot start itself")
		} else if err != nil {
			t.Fatalf("%v\n%s", err, output)
		}
		return
	}
	_, err := compress.Kernel()
	for _, err := range []error{err, compress.Codec{}.Encode(nil, nil), compress.Codec{}.Decode(nil, nil)} {
		if err == nil || !strings.Contains(err.Error(), `MXCOMM_KERNEL="mmx"`) {
			t.Errorf("got %v", err)
		}
	}
}
