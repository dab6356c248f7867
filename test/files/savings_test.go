package files

import (
	"bytes"
	"encoding/binary"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/mxcomm/mxcomm/internal/testutil/clitest"
)

type row struct {
	Tensor, Codec string
	RawBytes      int64   `json:"raw_bytes"`
	EncodedBytes  int64   `json:"encoded_bytes"`
	RelError      float64 `json:"rel_error"`
	Seconds       float64
	Float32       float64 `json:"float32_seconds"`
	BreakEven     float64 `json:"float32_break_even_bits_per_second"`
}

func TestSavingsListsEachFloatTensor(t *testing.T) {
	rows := clitest.JSON[[]row](t, "savings", "--json", "--codec", "mx4:16", samples+"model.safetensors")
	want := []row{
		{Tensor: "f64", RawBytes: 280, EncodedBytes: 45}, {Tensor: "empty"}, {Tensor: "f32", RawBytes: 140, EncodedBytes: 45},
		{Tensor: "scalar", RawBytes: 4, EncodedBytes: 9}, {Tensor: "bf16", RawBytes: 70, EncodedBytes: 45}, {Tensor: "f16", RawBytes: 70, EncodedBytes: 45},
	}
	if len(rows) != len(want) {
		t.Fatalf("got %+v", rows)
	}
	for i, w := range want {
		w.Codec, w.RelError = "mx4:16", map[int64]float64{45: rows[0].RelError, 9: 0.25 / 3.75}[w.EncodedBytes]
		if math.Abs(rows[i].RelError-w.RelError) < 1e-12 {
			w.RelError = rows[i].RelError
		}
		if rows[i] != w || rows[0].RelError < 0.05 {
			t.Errorf("got %+v, want %+v", rows[i], w)
		}
	}
	flat := clitest.JSON[[]row](t, "savings", "--json", "--flat", "--codec", "mx4:16,MX4:16", "--tensor", "g*n", samples+"compressed.npz")
	if len(flat) != 1 || flat[0].Tensor != "größe/fortran" || flat[0].EncodedBytes != 18 {
		t.Errorf("got %+v", flat)
	}
}

func TestSavingsNamesTheSmallestCodecWithinAnError(t *testing.T) {
	type choice struct {
		Codec    string
		Smallest bool `json:"smallest_within_max_error"`
	}
	for limit, want := range map[string]string{"40%": "rot2", "0.105": "rot4", "0.03": "rot6", "0.002": "bf16", "0": "as stored"} {
		args := []string{"savings", "--max-error", limit, vectors + "gaussian.f32"}
		for _, c := range clitest.JSON[[]choice](t, append(args, "--json")...) {
			if c.Smallest != (c.Codec == want) {
				t.Errorf("within %s: got %+v, want %s", limit, c, want)
			}
		}
		stdout, _ := clitest.Run(t, args...)
		if _, table, _ := strings.Cut(stdout, "The smallest codec"); !strings.Contains(table, want) {
			t.Errorf("within %s: the report does not name %s:\n%s", limit, want, stdout)
		}
	}
	clitest.Fail(t, "--max-error", "savings", "--max-error", "much", vectors+"gaussian.f32")
}

func TestSavingsTablesAndChart(t *testing.T) {
	chart := filepath.Join(t.TempDir(), "chart.svg")
	odd := write(t, "a\tb\x1b[2J.f32", read(t, vectors+"any_bits.f32"))
	stdout, stderr := clitest.Run(t, "savings", "--chart", chart, vectors+"gaussian.f32", samples+"int32.npy", odd)
	for _, want := range []string{"16,384 bytes as stored", "6.40x", "All 2 tensors", `"a\tb\x1b[2J"`} {
		if !strings.Contains(stdout, want) {
			t.Errorf("the report lacks %s:\n%s", want, stdout)
		}
	}
	if strings.Count(stderr, "\n") != 1 || !strings.Contains(stderr, `skipping tensor "int32"`) {
		t.Errorf("standard error is %q", stderr)
	}
	if n := bytes.Count(read(t, chart), []byte("<circle")); n != 13 {
		t.Errorf("the chart has %d points", n)
	}
}

func TestSavingsShowsWhatComesBackInfinite(t *testing.T) {
	const header = `{"x":{"dtype":"F16","shape":[2],"data_offsets":[0,4]}}`
	oneAndLargest := "\x00\x3c\xff\x7b"
	path := write(t, "a.safetensors", append(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header+oneAndLargest...))
	if stdout, _ := clitest.Run(t, "savings", "--codec", "fp16,bf16", path); strings.Count(stdout, "1 made NaN or infinite") != 1 {
		t.Errorf("got\n%s", stdout)
	}
}

func TestCommandsTakeAnIndex(t *testing.T) {
	shard := write(t, "shard", read(t, samples+"model.safetensors"))
	index, encoded := shard+".index.json", shard+".bin"
	if err := os.WriteFile(index, []byte(`{"weight_map": {"f32": "shard", "bf16": "shard"}}`), 0o600); err != nil {
		t.Fatal(err)
	}
	got := clitest.JSON[[]row](t, "savings", "--json", index)
	if want := clitest.JSON[[]row](t, "savings", "--json", "--tensor", "f32", "--tensor", "bf16", shard); !slices.Equal(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
	clitest.Run(t, "encode", "--codec", "none", "--tensor", "bf16", index, encoded)
	if !bytes.Equal(read(t, encoded), read(t, samples+"raw.f32")) {
		t.Error("encode gave other values")
	}
	clitest.Fail(t, "it is the input", "encode", "--codec", "none", "--tensor", "bf16", index, shard)
}

func TestSavingsPredicts(t *testing.T) {
	// Two hosts of two ranks: half of a rank's values cross the network.
	topology := write(t, "topology.json", []byte(`{"version": 1, "hosts": [{"name": "a"}, {"name": "b"}],
		"ranks": [{"host": 0}, {"host": 0}, {"host": 1}, {"host": 1}],
		"links": [{"class": "host", "bandwidth": 1e9, "pairs": [["0", "1"], ["2", "3"]]},
			{"class": "network", "bandwidth": 1024, "latency": 0.5, "pairs": [["0-1", "2-3"]]}],
		"codecs": [{"name": "mx4:8", "bytes_per_value": 0.625, "error": 0.11, "encode": 32768, "decode": 32768}]}`))
	for _, c := range []struct {
		args                        []string
		seconds, float32, breakEven float64
	}{
		{nil, 1.5 + 1280.0/1024, 0.5 + 8, 8 * (8192 - 1280)},
		{[]string{"--link", "8192 B/s"}, 1 + 1280.0/8192, 1, 8 * (8192 - 1280)},
		{[]string{"--link", "8192 B/s", "--ranks", "8"}, 1 + 2240.0/8192, 1.75, 8 * (14336 - 2240)},
	} {
		got := clitest.JSON[[]row](t, append([]string{"savings", "--json", "--topology", topology, vectors + "gaussian.f32"}, c.args...)...)
		if len(got) != 1 || got[0].Seconds != c.seconds || got[0].Float32 != c.float32 || got[0].BreakEven != c.breakEven {
			t.Errorf("got %+v, want %+v", got, c)
		}
	}
	stdout, _ := clitest.Run(t, "savings", "--codec", "mx4:8", "--link", "16384bit", vectors+"gaussian.f32")
	if !strings.Contains(stdout, "1.25 s") || !strings.Contains(stdout, "float32 takes 8 s and bf16 4 s") || !strings.Contains(stdout, "loopback here") {
		t.Errorf("got\n%s", stdout)
	}
}

func TestSavingsRefuses(t *testing.T) {
	good, dir := samples+"vector.npy", t.TempDir()
	for want, args := range map[string][]string{
		"save_file":         {good, samples + "zip.pt"},
		"no floating-point": {samples + "int32.npy"},
		"matches no tensor": {"--tensor", "x", good},
		"not a link speed":  {"--link", "100", good},
		"need --link":       {"--ranks", "4", good},
		"at least 2":        {"--link", "1gbit", "--ranks", "1", good},
		"must end in .svg":  {"--chart", filepath.Join(dir, "a.png"), good},
		"tensors are empty": {"--chart", filepath.Join(dir, "a.svg"), samples + "empty.npy"},
	} {
		clitest.Fail(t, want, append([]string{"savings"}, args...)...)
	}
	if left, _ := os.ReadDir(dir); len(left) > 0 {
		t.Errorf("left %v", left)
	}
}

func TestFilesStream(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("only Linux counts peak memory in KiB")
	}
	const size = 256 << 20
	input := write(t, "zeros.f32", nil)
	if err := os.Truncate(input, size); err != nil {
		t.Fatal(err)
	}
	for _, args := range [][]string{{"savings", input, "--codec", "mx4:32"}, {"savings", "--since", input, input}, {"encode", input, input + ".mx4", "--codec", "mx4:32"}} {
		cmd := exec.Command(clitest.Path, args...)
		if err := cmd.Run(); err != nil {
			t.Fatal(err)
		}
		if peak := cmd.ProcessState.SysUsage().(*syscall.Rusage).Maxrss << 10; peak > size/2 {
			t.Errorf("%s took %d bytes of memory for a file of %d", args[0], peak, size)
		}
	}
}
