package gpu

import (
	"bytes"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unsafe"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/gpu/driver/drivertest"
)

func must[T any](v T, err error) T {
	check(err)
	return v
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func standIn(t *testing.T) *Device {
	drivertest.Use(t)
	return drivertest.Open(t, Open, "cuda")
}

// everywhere runs a test on the stand-in's waves of 32 and 64 lanes, and on any real GPU.
func everywhere(t *testing.T, test func(*testing.T, *Device)) {
	for _, platform := range []string{"cuda", "hip"} {
		t.Run("stand-in/"+platform, func(t *testing.T) {
			drivertest.Use(t)
			test(t, drivertest.Open(t, Open, platform))
		})
		t.Run("hardware/"+platform, func(t *testing.T) { test(t, drivertest.Open(t, Open, platform)) })
	}
}

func alloc(t *testing.T, d *Device, size int) Buffer {
	b := must(d.Alloc(size))
	t.Cleanup(func() { check(d.Free(b)) })
	return b
}

func upload(t *testing.T, d *Device, data []byte) Buffer {
	b := alloc(t, d, len(data))
	check(d.Upload(0, b, data))
	return b
}

func download(d *Device, b Buffer) []byte {
	data := make([]byte, b.Len)
	check(d.Download(0, data, b))
	return data
}

func bytesOf[T any](s []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(&s[0])), len(s)*int(unsafe.Sizeof(s[0])))
}

func row(n int) []compress.Piece { return []compress.Piece{{Rows: 1, Cols: n}} }

func TestVectors(t *testing.T) {
	files := must(filepath.Glob("../testdata/*.g*.mx4"))
	if len(files) != 48 {
		t.Fatalf("found %d vectors, want 48", len(files))
	}
	everywhere(t, func(t *testing.T, d *Device) {
		for _, file := range files {
			parts := strings.Split(filepath.Base(file), ".")
			codec := compress.MustParse("mx4:" + parts[1][1:] + ":" + parts[2])
			values := upload(t, d, must(os.ReadFile("../testdata/"+parts[0]+".f32")))
			tensor, want := Tensor{Ptr: values.Ptr, Len: values.Len / 4}, must(os.ReadFile(file))
			encoded := alloc(t, d, len(want))
			check(d.Encode(0, codec, encoded, tensor, row(tensor.Len), EncodeOptions{}))
			if !bytes.Equal(download(d, encoded), want) {
				t.Errorf("%s: other bytes", file)
			}
			if parts[2] == "even" {
				check(d.Decode(0, codec, tensor, encoded, row(tensor.Len), compress.DecodeOptions{}))
				if !bytes.Equal(download(d, values), must(os.ReadFile(strings.TrimSuffix(file, "mx4")+"decoded.f32"))) {
					t.Errorf("%s: other values", file)
				}
			}
		}
	})
}

var scaledFormats = []string{"e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "int8"}

func TestTheStandInSeesStrayLoads(t *testing.T) {
	d := standIn(t)
	short := Buffer{alloc(t, d, 4).Ptr, 5}
	err := d.Decode(0, compress.MustParse("mx4:8"), Tensor{Ptr: alloc(t, d, 32).Ptr, Len: 8}, short, row(8), compress.DecodeOptions{})
	wantError(t, err, "stray")
}

func TestEveryCodeAndEvery16BitValue(t *testing.T) {
	everywhere(t, func(t *testing.T, d *Device) {
		all := make([]uint16, 1<<16)
		for i := range all {
			all[i] = uint16(i)
		}
		patterns := upload(t, d, bytesOf(all))
		for i, name := range append([]string{"mx4", "fp16", "bf16"}, scaledFormats...) {
			codec, dtype := compress.MustParse(name), compress.BFloat16+compress.DType(i%2)
			want := make([]byte, codec.Size(1, len(all)))
			encoded := alloc(t, d, len(want))
			check(codec.EncodePieces(want, compress.Tensor(format.View(bytesOf(all), dtype)), row(len(all)), compress.EncodeOptions{}))
			check(d.Encode(0, codec, encoded, Tensor{patterns.Ptr, len(all), dtype}, row(len(all)), EncodeOptions{}))
			if !bytes.Equal(download(d, encoded), want) {
				t.Errorf("%s encodes %v differently", name, dtype)
			}
		}
		for _, name := range []string{"mx4:8", "mx4:32:ceil", "e5m2:16", "int8:8"} {
			codec, want := compress.MustParse(name), make([]uint16, len(all))
			data, got := make([]byte, codec.Size(1, len(all))), alloc(t, d, 2*len(all))
			check(codec.EncodePieces(data, compress.Float16s(all), row(len(all)), compress.EncodeOptions{}))
			for terms, o := range []compress.DecodeOptions{{}, {Terms: 2, Factor: 0.5}} {
				data := bytes.Repeat(data, terms+1)
				check(codec.DecodePieces(compress.Float16s(want), data, row(len(all)), o))
				check(d.Decode(0, codec, Tensor{got.Ptr, len(all), compress.Float16}, upload(t, d, data), row(len(all)), o))
				if !bytes.Equal(download(d, got), bytesOf(want)) || want[0x7BFF] != 0x7BFF {
					t.Errorf("%s with %+v decodes float16 differently, or takes 65504 to %#x", name, o, want[0x7BFF])
				}
			}
		}
		codes := make([]byte, 256)
		for i := range codes {
			codes[i] = byte(i)
		}
		codes = append(codes, bytesOf([]float32{1})...)
		for _, name := range scaledFormats {
			codec, want, values := compress.MustParse(name+":256"), make([]float32, 256), alloc(t, d, 4*256)
			check(codec.Decode(want, codes))
			check(d.Decode(0, codec, Tensor{Ptr: values.Ptr, Len: 256}, upload(t, d, codes), row(256), compress.DecodeOptions{}))
			if !bytes.Equal(download(d, values), bytesOf(want)) {
				t.Errorf("%s decodes its codes differently", name)
			}
		}
	})
}

func TestValuesPastIndex2To32(t *testing.T) {
	everywhere(t, func(t *testing.T, d *Device) {
		const cols, values = 64, 1<<32 + 1<<29
		huge, err := d.Alloc(2 * values)
		if err != nil {
			t.Skip(err)
		}
		defer func() { check(d.Free(huge)) }()
		tensor := Tensor{huge.Ptr, values, compress.BFloat16}
		codec, r := compress.MustParse("mx4:16"), rand.New(rand.NewPCG(4, 4))
		for _, p := range []compress.Piece{
			{Offset: 8, Rows: 9, Cols: cols, Stride: 1 << 29},
			{Offset: 1<<32 + 3, Rows: 2, Cols: cols, Stride: 100},
			{Offset: 0, Rows: 2, Cols: cols, Stride: 1<<32 + 1},
		} {
			host := make([]uint16, p.Rows*cols)
			rowAt := func(i int) Buffer { return Buffer{huge.Ptr + uintptr(2*(p.Offset+i*p.Stride)), 2 * cols} }
			for i := range host {
				host[i] = uint16(0x3E00 + r.IntN(0x300))
			}
			for i := range p.Rows {
				check(d.Upload(0, rowAt(i), bytesOf(host[i*cols:][:cols])))
			}
			want := make([]byte, codec.Size(p.Rows, cols))
			encoded := alloc(t, d, len(want))
			check(codec.EncodePieces(want, compress.BFloat16s(host), row(len(host)), compress.EncodeOptions{}))
			check(codec.DecodePieces(compress.BFloat16s(host), want, row(len(host)), compress.DecodeOptions{}))
			check(d.Encode(0, codec, encoded, tensor, []compress.Piece{p}, EncodeOptions{}))
			check(d.Decode(0, codec, tensor, encoded, []compress.Piece{p}, compress.DecodeOptions{}))
			if !bytes.Equal(download(d, encoded), want) {
				t.Errorf("%+v: other bytes", p)
			}
			for i := range p.Rows {
				if !bytes.Equal(download(d, rowAt(i)), bytesOf(host[i*cols:][:cols])) {
					t.Errorf("%+v: other values in row %d", p, i)
				}
			}
		}
	})
}
