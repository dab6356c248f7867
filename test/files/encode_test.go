// Package files tests the commands that work on tensor files.
package files

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"github.com/mxcomm/mxcomm/internal/testutil/clitest"
)

const (
	samples = "../../internal/tool/tensorfile/testdata/"
	vectors = "../../compress/testdata/"
)

func TestMain(m *testing.M) { clitest.Main(m) }

func read(t *testing.T, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return data
}

func write(t *testing.T, name string, data []byte) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	if err := os.WriteFile(path, data, 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestEncodeAndDecodeGiveTheVectors(t *testing.T) {
	encoded, decoded := filepath.Join(t.TempDir(), "a.mx4"), filepath.Join(t.TempDir(), "a.f32")
	clitest.Run(t, "encode", "--codec", "mx4:16", vectors+"gaussian.f32", encoded)
	clitest.Run(t, "decode", "--codec", "mx4:16", encoded, decoded)
	if !bytes.Equal(read(t, encoded), read(t, vectors+"gaussian.g16.even.mx4")) || !bytes.Equal(read(t, decoded), read(t, vectors+"gaussian.g16.even.decoded.f32")) {
		t.Error("the output differs from the vectors")
	}
}

func TestEveryFormGivesTheSameBytes(t *testing.T) {
	encoded, decoded := filepath.Join(t.TempDir(), "a.bin"), filepath.Join(t.TempDir(), "a.npy")
	for _, input := range [][2]string{{"raw.f32"}, {"float64_big.npy"}, {"compressed.npz", "half"}, {"model.safetensors", "bf16"}} {
		clitest.Run(t, "encode", "--codec", "bf16", "--tensor", input[1], samples+input[0], encoded)
		clitest.Run(t, "decode", "--codec", "bf16", encoded, decoded)
		if !bytes.Equal(read(t, decoded), read(t, samples+"vector.npy")) {
			t.Errorf("%v came back as other values", input)
		}
	}
}

func TestCountDropsTheFill(t *testing.T) {
	encoded, decoded := filepath.Join(t.TempDir(), "a.mx4"), filepath.Join(t.TempDir(), "a.f32")
	clitest.Run(t, "encode", "--codec", "mx4:8", samples+"vector.npy", encoded)
	clitest.Run(t, "decode", "--codec", "mx4:8", encoded, decoded)
	filled := read(t, decoded)
	clitest.Run(t, "decode", "--codec", "mx4:8", "--count", "35", encoded, decoded)
	if got := read(t, decoded); len(got) != 4*35 || !bytes.Equal(filled, append(got, make([]byte, 4*5)...)) {
		t.Errorf("got %d bytes with --count, and %d without", len(got), len(filled))
	}
}

func TestBadInputLeavesNoOutput(t *testing.T) {
	npy, groups := read(t, samples+"vector.npy"), write(t, "a.mx4", make([]byte, 10))
	damaged := read(t, samples+"stored.npz")
	damaged[bytes.Index(damaged, read(t, samples+"float16_little.npy"))+150] ^= 1
	for _, c := range []struct {
		want, out string
		args      []string
	}{
		{"truncated", "o.mx4", []string{"encode", write(t, "a.npy", npy[:len(npy)-1])}},
		{"int32", "o.mx4", []string{"encode", samples + "int32.npy"}},
		{"pickle", "o.mx4", []string{"encode", samples + "zip.pt"}},
		{"--tensor", "o.mx4", []string{"encode", samples + "model.safetensors"}},
		{"checksum", "o.mx4", []string{"encode", "--tensor", "half", write(t, "a.npz", damaged)}},
		{"no such file", "o.mx4", []string{"encode", "missing.npy"}},
		{"suffix", "o.npy", []string{"encode", samples + "vector.npy"}},
		{"valid codecs", "o.mx4", []string{"encode", "--codec", "mx5", samples + "vector.npy"}},
		{"5-byte groups", "o.npy", []string{"decode", write(t, "a.mx4", make([]byte, 9))}},
		{"hold 16 values", "o.npy", []string{"decode", "--count", "17", groups}},
		{"hold 16 values", "o.npy", []string{"decode", "--count", "8", groups}},
		{"hold 16 values", "o.npy", []string{"decode", "--count", "-1", groups}},
		{"header", "o.npy", []string{"decode", write(t, "a.mx4", npy[:260])}},
		{"named as a tensor file", "o.npy", []string{"decode", samples + "raw.f32"}},
		{".npy or .f32", "o.txt", []string{"decode", groups}},
	} {
		dir := t.TempDir()
		args := append([]string{c.args[0], "--codec", "mx4:8"}, c.args[1:]...)
		clitest.Fail(t, c.want, append(args, filepath.Join(dir, c.out))...)
		if left, _ := os.ReadDir(dir); len(left) > 0 {
			t.Errorf("%q left %v", args, left)
		}
	}
	input := write(t, "a.bin", npy)
	clitest.Fail(t, "it is the input", "encode", "--codec", "mx4:8", input, input)
}
