// Package run tests the commands run and bench exchange, and the Go examples,
// with real processes.
package run

import (
	"encoding/binary"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/mxcomm/mxcomm/internal/gpu/nccl/nccltest"
	"github.com/mxcomm/mxcomm/internal/testutil/clitest"
	"github.com/mxcomm/mxcomm/internal/testutil/grouptest"
)

func TestMain(m *testing.M) { clitest.Main(m) }

type report struct {
	Rank          *int
	Size          int
	Kernel, Route string
	ForwardCodec  string `json:"forward_codec"`
	Raw           int64  `json:"raw_bytes"`
	Encoded       int64  `json:"encoded_bytes"`
	Wire          int64  `json:"wire_bytes"`
	Domains       int
	Between       int64   `json:"between_bytes"`
	Inside        int64   `json:"inside_bytes"`
	Stock         int64   `json:"stock_between_bytes"`
	ForwardError  float64 `json:"forward_rel_error"`
	BackwardError float64 `json:"backward_rel_error"`
	NonFinite     int     `json:"non_finite_values"`
	Wrong         int     `json:"wrong_values"`
	Step          float64 `json:"step_seconds"`
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func save(t *testing.T, values []float32) string {
	path := filepath.Join(t.TempDir(), "in.f32")
	if err := os.WriteFile(path, must(binary.Append(nil, binary.LittleEndian, values)), 0o644); err != nil {
		t.Fatal(err)
	}
	return path
}

func load(path string) []float32 {
	data := must(os.ReadFile(path))
	values := make([]float32, len(data)/4)
	must(binary.Decode(data, binary.LittleEndian, values))
	return values
}

func TestBytesAndErrorOfGaussianValues(t *testing.T) {
	for flag, route := range map[string]string{"": "shared memory", "network": "network"} {
		r := clitest.JSON[report](t, "run", "--local", "2", "--batch", "2048,2048", "--dims", "1024,1024", "--steps", "2", "--json", "--route", flag)
		const sent = 2 * 2 * 2048 * 1024 // values of all steps and ranks, one way
		if r.Raw != 2*4*sent || r.Encoded != sent/8*5+sent/16*9 || r.Wire <= r.Encoded || r.Wire > r.Encoded*101/100 {
			t.Errorf("bytes: %+v", r)
		}
		if math.Abs(r.ForwardError-0.108) > 0.001 || math.Abs(r.BackwardError-0.110) > 0.001 || r.Wrong != 0 || r.Step <= 0 || r.Kernel == "" || r.Route != route {
			t.Errorf("got %+v", r)
		}
	}
}

func TestTableNamesWhatUsersAskFor(t *testing.T) {
	out, _ := clitest.Run(t, "run", "--local", "4", "--batch", "[64, 64, 64, 64]", "--forward", " MX4:8 ")
	for _, word := range []string{"4 ranks, 256 x 4096", "kernel ", "over shared memory", "as float32", "as bf16", "mx4:8   0.1", "mx4:16  0.1", "median time"} {
		if !strings.Contains(out, word) {
			t.Errorf("no %q in\n%s", word, out)
		}
	}
}

func TestOutputIsTheRoundTripOfEachPiece(t *testing.T) {
	values := grouptest.Gaussian(1, 8*39)
	values[50] = float32(math.Inf(1))
	var want []float32
	for row := range slices.Chunk(values, 39) {
		for _, cell := range [][]float32{row[:12], row[12:32], row[32:]} {
			want = append(want, grouptest.RoundTrip("mx4:8", cell)...)
		}
	}
	input := save(t, values)
	nccltest.Use(t)
	for kernel, flags := range map[string][]string{
		"": nil, "cuda sm_90": {"--device", "cuda"}, "hip gfx942": {"--device", "HIP", "--transport", "nccl"},
		"cuda": {"--device", "cuda", "--route", "peer"},
	} {
		output := filepath.Join(t.TempDir(), "out.f32")
		r := clitest.JSON[report](t, append(flags, "run", "--local", "3", "--input", input, "--dims", "12,20,7", "--batch", "3,0,5", "--output", output, "--json")...)
		grouptest.Equal(t, kernel, load(output), want)
		// The infinity spoils columns 8 to 11 forward, and 0 to 11 backward.
		if r.NonFinite != 4+12 || !strings.HasPrefix(r.Kernel, kernel) || r.Wire < r.Encoded || (kernel == "cuda") != (r.Route == "peer memory") {
			t.Errorf("%s: got %+v", kernel, r)
		}
	}
}

func TestBadCommandLinesLeaveNoOutput(t *testing.T) {
	input, folder := save(t, make([]float32, 24)), t.TempDir()
	truncated := filepath.Join(t.TempDir(), "cut.npy")
	clitest.Run(t, "run", "--local", "1", "--batch", "4", "--dims", "8", "--output", truncated)
	if err := os.Truncate(truncated, 200); err != nil {
		t.Fatal(err)
	}
	for words, args := range map[string][]string{
		"--dims has 3 entries for 2 ranks":   {"--dims", "1,2,3"},
		`"-3" is not a whole number`:         {"--batch", "4,-3"},
		`"12 20" is not`:                     {"--dims", "12 20"},
		"say how wide a row is":              {"--input", input},
		"do not fill rows of 7":              {"--input", input, "--dims", "3,4"},
		"adds up to 2, and the matrix has 3": {"--input", input, "--dims", "4,4", "--batch", "1,1"},
		"cut.npy":                            {"--input", truncated},
		"e4m3fnuz":                           {"--forward", "mx3"},
		"add --device cuda":                  {"--transport", "nccl"},
		`--device "tpu"`:                     {"--device", "tpu"},
		"--steps is 0":                       {"--steps", "0"},
		"--tensor needs --input":             {"--tensor", "w"},
		"takes 1 to 256 ranks":               {"--local", "0"},
		"and this host has":                  {"--batch", "1000000000,0", "--dims", "1000000,0"},
	} {
		clitest.Fail(t, words, append([]string{"run", "--local", "2", "--output", filepath.Join(folder, "out.npy")}, args...)...)
	}
	clitest.Fail(t, "or add --local N", "run")
	if left := must(os.ReadDir(folder)); len(left) > 0 {
		t.Errorf("left behind: %v", left)
	}
}

func TestBenchExchangeSweeps(t *testing.T) {
	var got []string
	for _, line := range clitest.JSON[[]report](t, "bench", "exchange", "--local", "2", "--min", "4k", "--max", "16 KiB", "--steps", "2",
		"--codec", "bf16,mx4:8/none,mx4:16:stochastic", "--json") {
		got = append(got, fmt.Sprint(line.Size, " ", line.ForwardCodec, " ", line.Raw*100/line.Encoded, " ", line.Wrong))
	}
	want := []string{"4096 bf16 200 0", "4096 mx4:8 172 0", "4096 mx4:16:stochastic 711 0", "16384 bf16 200 0", "16384 mx4:8 172 0", "16384 mx4:16:stochastic 711 0"}
	if !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
	if table, _ := clitest.Run(t, "bench", "exchange", "--local", "2", "--max", "1K", "--steps", "2"); !strings.Contains(table, "#wrong") || strings.Count(table, "\n") != 6 {
		t.Errorf("got\n%s", table)
	}
}
