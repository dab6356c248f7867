package tensorfile

import (
	"archive/zip"
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func sample(name string) []byte { return must(os.ReadFile(filepath.Join("testdata", name))) }

func save(t *testing.T, name string, data []byte) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	if err := os.WriteFile(path, data, 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func open(t *testing.T, path string) *File {
	t.Helper()
	f, err := Open(path)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { f.Close() })
	return f
}

func wantError(t *testing.T, err error, words string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), words) {
		t.Errorf("got error %v, want one with %q", err, words)
	}
}

// ramp is what testdata/generate.py puts in every tensor.
func ramp(n int64) []float32 {
	values := make([]float32, n)
	for i := range values {
		values[i] = float32(i%31-15) / 4
	}
	return values
}

func npy(dict string, data []byte) []byte {
	return slices.Concat(binary.LittleEndian.AppendUint16([]byte(npyMagic+"\x01\x00"), uint16(len(dict))), []byte(dict), data)
}

func safetensors(header string, dataBytes int) []byte {
	return slices.Concat(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), []byte(header), make([]byte, dataBytes))
}

func TestReadsWhatTheLibrariesWrite(t *testing.T) {
	npz := `half float16 [5 7]; ids int64 [3] skipped; größe/fortran float32 [6 5]; records record [2] skipped; ` +
		`words "<U2" [2] skipped; objects object [1] skipped; scalar float64 []; empty float32 [4 0 3]`
	for name, want := range map[string]string{
		"float16_little.npy": "float16_little float16 [5 7]",
		"float16_big.npy":    "float16_big float16 [5 7]",
		"float32_little.npy": "float32_little float32 [5 7]",
		"float32_big.npy":    "float32_big float32 [5 7]",
		"float64_little.npy": "float64_little float64 [5 7]",
		"float64_big.npy":    "float64_big float64 [5 7]",
		"bfloat16.npy":       "bfloat16 bfloat16 [5 7]",
		"fortran.npy":        "fortran float64 [3 1 4 5]",
		"scalar.npy":         "scalar float32 []",
		"empty.npy":          "empty float32 [0 7]",
		"version2.npy":       "version2 float32 [5 7]",
		"version3.npy":       "version3 float32 [5 7]",
		"int32.npy":          "int32 int32 [5 7] skipped",
		"raw.f32":            "raw float32 [35]",
		"stored.npz":         npz,
		"compressed.npz":     npz,
		"model.safetensors": `ids int64 [3] skipped; f64 float64 [5 7]; empty float32 [0 7]; f32 float32 [5 7]; scalar float32 []; ` +
			`bf16 bfloat16 [5 7]; f16 float16 [5 7]; fp8 "F8_E4M3" [5 7] skipped; mask bool [5 7] skipped`,
	} {
		t.Run(name, func(t *testing.T) {
			var list []string
			for _, tensor := range open(t, filepath.Join("testdata", name)).Tensors() {
				entry := fmt.Sprint(tensor.Name, " ", tensor.DType, " ", tensor.Shape)
				if tensor.Unreadable != nil {
					list = append(list, entry+" skipped")
					wantError(t, tensor.ReadAt(make([]float32, 1), 0), tensor.Unreadable.Error())
					continue
				}
				list = append(list, entry)
				values := ramp(tensor.Len())
				for offset := len(values); offset >= 0; offset-- {
					got := make([]float32, len(values)-offset)
					if err := tensor.ReadAt(got, int64(offset)); err != nil || !slices.Equal(got, values[offset:]) {
						t.Fatalf("%s from %d: got %v, %v", tensor.Name, offset, got, err)
					}
				}
				wantError(t, tensor.ReadAt(make([]float32, 1), tensor.Len()), "cannot read")
			}
			if got := strings.Join(list, "; "); got != want {
				t.Errorf("got  %s\nwant %s", got, want)
			}
		})
	}
}

func TestReadsHeadersOfOtherWriters(t *testing.T) {
	for _, dict := range []string{
		`{'descr': '<f4', 'fortran_order': False, 'shape': (5L, 7L), }`,
		`{"shape":(5,7,),"fortran_order":False,"descr":"=f4"}`,
	} {
		tensor := must(open(t, save(t, "no suffix", npy(dict, sample("raw.f32")))).Pick(""))
		got := make([]float32, 35)
		if err := tensor.ReadAt(got, 0); err != nil || !slices.Equal(got, ramp(35)) || !slices.Equal(tensor.Shape, []int{5, 7}) {
			t.Errorf("%s: got %v %v, %v", dict, tensor.Shape, got, err)
		}
	}
}

func TestEveryTruncationIsRefused(t *testing.T) {
	for _, name := range []string{"fortran.npy", "version3.npy", "int32.npy", "stored.npz", "compressed.npz", "model.safetensors"} {
		data := sample(name)
		for n := 1; n < len(data); n++ {
			_, err := parse(bytes.NewReader(data[:n]), int64(n), name)
			wantError(t, err, "truncated")
		}
	}
}

func TestBadFilesAreRefused(t *testing.T) {
	shaped := func(shape string) []byte {
		return npy("{'descr': '<f4', 'fortran_order': False, 'shape': "+shape+"}", make([]byte, 8))
	}
	entry := func(name string, n, from, to int) string {
		return fmt.Sprintf(`"%s":{"dtype":"F32","shape":[%d],"data_offsets":[%d,%d]}`, name, n, from, to)
	}
	var bomb bytes.Buffer
	archive := zip.NewWriter(&bomb)
	must(must(archive.CreateRaw(&zip.FileHeader{Name: "x.npy", Method: zip.Deflate, CompressedSize64: 3, UncompressedSize64: 1 << 40})).Write([]byte("abc")))
	archive.Close()

	for _, c := range []struct {
		name string
		data []byte
		want string
	}{
		{"a.pt", sample("zip.pt"), "safetensors.torch.save_file"},
		{"a.bin", sample("legacy.pt"), "safetensors.torch.save_file"},
		{"a.npy", sample("list.pkl"), "pickle"},
		{"a.npy", sample("objects.npy"), "allow_pickle=True"},
		{"a.npy", nil, "empty"},
		{"a.npy", sample("raw.f32"), "not a .npy file"},
		{"a.csv", []byte("1,2,3\n"), "unknown format"},
		{"a.f32", sample("vector.npy"), "rename it"},
		{"a.f32", sample("raw.f32")[:7], "4-byte values"},
		{"a.safetensors", []byte("version https://git-lfs.example/spec/v1\n"), "git lfs pull"},
		{"a.npy", shaped("(1000000000000,)"), "claims 4000000000000 bytes"},
		{"a.npy", shaped("(4294967296, 4294967296)"), "more values than"},
		{"a.npy", shaped("(99999999999999999999,)"), "more values than"},
		{"a.npy", shaped("(-2,)"), "lacks a valid"},
		{"a.npy", shaped("(1,)"), "but 8 follow"},
		{"a.npy", []byte(npyMagic + "\x04\x00\x00\x00\x00\x00"), "version 4.0"},
		{"a.npy", []byte(npyMagic + "\x02\x00\xff\xff\xff\xff"), "claims to be 4294967295"},
		{"a.npz", bomb.Bytes(), "more than the file holds"},
		{"a.safetensors", bytes.Repeat([]byte{0xff}, 16), "the file holds 16"},
		{"a.safetensors", safetensors("[]", 0), "not a JSON object"},
		{"a.safetensors", safetensors("{} x", 0), "follows"},
		{"a.safetensors", safetensors("{"+entry("x", 3, 0, 8)+"}", 8), "claims 12 bytes"},
		{"a.safetensors", safetensors("{"+entry("x", -2, 0, 8)+"}", 8), "negative"},
		{"a.safetensors", safetensors("{"+entry("x", 2, 0, 8)+"}", 9), "1 bytes follow"},
		{"a.safetensors", safetensors("{"+entry("x", 2, 0, 8)+","+entry("y", 2, 4, 12)+"}", 12), "where 8 was expected"},
		{"a.safetensors", safetensors("{"+entry("x", 2, 0, 8)+","+entry("x", 2, 8, 16)+"}", 16), "two tensors"},
	} {
		path := save(t, c.name, c.data)
		_, err := Open(path)
		wantError(t, err, c.want)
		wantError(t, err, path)
	}
	_, err := Open(t.TempDir())
	wantError(t, err, "not a regular file")
}

func TestBadValuesAreRefused(t *testing.T) {
	data := sample("stored.npz")
	data[bytes.Index(data, sample("float16_little.npy"))+150] ^= 1
	wantError(t, must(open(t, save(t, "a.npz", data)).Pick("half")).ReadAt(make([]float32, 1), 0), "checksum")

	huge := npy("{'descr': '<f8', 'fortran_order': False, 'shape': ()}", binary.LittleEndian.AppendUint64(nil, math.Float64bits(1e300)))
	wantError(t, must(open(t, save(t, "a.npy", huge)).Pick("")).ReadAt(make([]float32, 1), 0), "1e+300 is beyond")
}

func TestPick(t *testing.T) {
	f := open(t, "testdata/model.safetensors")
	for name, want := range map[string]string{"": `--tensor: "f64", "empty"`, "f33": `no tensor "f33"`, "ids": "int64"} {
		_, err := f.Pick(name)
		wantError(t, err, want)
	}
	_, err := open(t, "testdata/int32.npy").Pick("")
	wantError(t, err, "its type is int32")
}

func TestTransposeMovesEachValueOnceAndInBulk(t *testing.T) {
	check := func(t interface{ Fatalf(string, ...any) }, shape []int) {
		n := int(must(count(shape)))
		got, calls, moved := make([]float32, n), 0, 0
		err := transpose(shape, func(dst []float32, offset int64) error {
			for i := range dst {
				dst[i] = float32(int(offset) + i)
			}
			calls, moved = calls+1, moved+len(dst)
			return nil
		}, func(src []float32, offset int64) error {
			calls, moved = calls+1, moved+copy(got[offset:], src)
			return nil
		})
		if err != nil || moved != 2*n || calls > 2+4*n/tileRun {
			t.Fatalf("%v: moved %d of 2*%d values in %d calls: %v", shape, moved, n, calls, err)
		}
		for i, v := range got {
			want := 0
			for _, d := range slices.Backward(shape) {
				want, i = want*d+i%d, i/d
			}
			if int(v) != want {
				t.Fatalf("%v: got value %v, want %d", shape, v, want)
			}
		}
	}
	for _, shape := range [][]int{{1001, 1003}, {3, 100_000}, {100_000, 3}, {40, 30, 3, 50, 21}, slices.Repeat([]int{2}, 21)} {
		check(t, shape)
	}
	rapid.Check(t, func(t *rapid.T) {
		shape := append(rapid.SliceOfN(rapid.IntRange(1, 6), 1, 3).Draw(t, "small"), rapid.IntRange(2, 1500).Draw(t, "long"))
		check(t, rapid.Permutation(shape).Draw(t, "shape"))
	})
}

// FuzzHeaders holds what parse accepts to what the readers rely on.
func FuzzHeaders(f *testing.F) {
	for _, name := range []string{"fortran.npy", "version3.npy", "bfloat16.npy", "scalar.npy", "empty.npy", "compressed.npz", "stored.npz", "model.safetensors"} {
		f.Add(sample(name))
	}
	f.Add(safetensors(`{"x":{"dtype":"F16","shape":[1,2],"data_offsets":[0,4]}}`, 4))
	f.Fuzz(func(t *testing.T, data []byte) {
		size := int64(len(data))
		tensors, err := parse(bytes.NewReader(data), size, "fuzz.safetensors")
		if err != nil {
			return
		}
		for _, tensor := range tensors {
			room := size
			if tensor.member != nil {
				room = min(int64(tensor.member.UncompressedSize64), maxDeflate*size)
			}
			if tensor.Unreadable == nil && (tensor.Bytes != tensor.Len()*int64(tensor.element.size()) || tensor.start < 0 || tensor.start+tensor.Bytes > room) {
				t.Fatalf("accepted %+v from %d bytes", tensor, size)
			}
		}
	})
}
