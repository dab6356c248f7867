package gpu

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unsafe"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/gpu/driver"
	"github.com/mxcomm/mxcomm/internal/gpu/driver/drivertest"
)

var trials = flag.Int("trials", 150, "random trials on each device")

func must[T any](v T, err error) T {
	check(err)
	return v
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func open(t *testing.T, platform string) *Device {
	t.Helper()
	d, err := Open(platform, 0)
	if errors.Is(err, driver.ErrUnavailable) {
		t.Skipf("not run on hardware: %v", err)
	} else if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { check(d.Close()) })
	return d
}

func standIn(t *testing.T) *Device {
	drivertest.Use(t)
	return open(t, "cuda")
}

// everywhere runs a test on the stand-in's waves of 32 and 64 lanes, and on any real GPU.
func everywhere(t *testing.T, test func(*testing.T, *Device)) {
	for _, platform := range []string{"cuda", "hip"} {
		t.Run("stand-in/"+platform, func(t *testing.T) {
			drivertest.Use(t)
			test(t, open(t, platform))
		})
		t.Run("hardware/"+platform, func(t *testing.T) { test(t, open(t, platform)) })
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

var (
	scaledFormats = []string{"e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "int8"}
	eachLayout    = []string{"mx4:8", "mx4:16:stochastic=3", "mx4:32", "e4m3fn:16", "e5m2fnuz:row", "int8:512", "bf16", "none"}
)

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

func randomCodec(r *rand.Rand) compress.Codec {
	return compress.MustParse(pick(r,
		pick(r, "none", "bf16", "fp16"),
		fmt.Sprintf("mx4:%d:%s", 8<<r.IntN(3), pick(r, "even", "floor", "ceil", "nearest", "stochastic=7")),
		fmt.Sprintf("%s:%d", pick(r, scaledFormats...), 8<<r.IntN(10)),
		pick(r, scaledFormats...)+":row"))
}

func randomTrial(r *rand.Rand) trial {
	t := trial{codec: randomCodec(r), dtype: compress.DType(r.IntN(3)), values: 1}
	unit := pick(r, 1, 4, 8)
	if r.IntN(3) == 0 {
		t.skew = [3]int{t.dtype.Size() * r.IntN(4), 4 * r.IntN(4), r.IntN(16)}
	}
	for range 1 + r.IntN(4) {
		p := compress.Piece{Offset: (t.values/unit + 1) * unit, Cols: unit * r.IntN(pick(r, 6, 40, 400, 3000, 20000)/unit+2)}
		p.Stride = p.Cols + unit*r.IntN(3)
		p.Rows = r.IntN(3 + 12000/max(p.Stride, 8, format.Spec(t.codec).Group()))
		t.pieces, t.values = append(t.pieces, p), p.Offset+p.Rows*p.Stride
	}
	if r.IntN(3) == 0 { // Side by side instead, which the decoder weaves.
		t.pieces = nil
		rows, stride := 2+r.IntN(max(pick(r, 9, 3000)/max(format.Spec(t.codec).Group(), 8), 1)), 0
		for range 2 + r.IntN(9) {
			t.pieces = append(t.pieces, compress.Piece{Offset: stride, Rows: rows, Cols: unit * r.IntN(pick(r, 20, 300)/unit)})
			stride += t.pieces[len(t.pieces)-1].Cols + unit*r.IntN(2)
		}
		for i := range t.pieces {
			t.pieces[i].Stride = stride
		}
		t.values = rows*stride + 1
	}
	t.feedback = pick[float32](r, 0, 0, 0, 1, -0.3)
	t.decode = compress.DecodeOptions{Factor: pick[float32](r, 0, 0, 0.3, -1e-40), Add: r.IntN(4) == 0, Terms: pick(r, 0, 1, 1, 3)}
	return t
}

// trier returns a function that fails the test unless the device agrees with the CPU.
func trier(t *testing.T, d *Device) func(trial) {
	scratch, random := alloc(t, d, (16+2*d.context.Multiprocessors)<<20), rand.New(rand.NewPCG(2, 2))
	return func(tr trial) {
		t.Helper()
		if err := tr.run(d, must(d.module(tr.codec)), scratch, random); err != nil {
			t.Fatalf("%v, %v, %+v: %v", tr.codec, tr.dtype, tr, err)
		}
	}
}

func TestRandomCallsMatchTheCPU(t *testing.T) {
	everywhere(t, func(t *testing.T, d *Device) {
		try, r := trier(t, d), rand.New(rand.NewPCG(3, uint64(len(d.Platform()))))
		for range *trials {
			try(randomTrial(r))
		}
	})
}

// More pieces than one launch takes, too.
func TestEveryTail(t *testing.T) {
	everywhere(t, func(t *testing.T, d *Device) {
		try := trier(t, d)
		for i, name := range eachLayout {
			tr := trial{codec: compress.MustParse(name), dtype: compress.DType(i % 3)}
			for cols := range 90 {
				tr.pieces = append(tr.pieces, compress.Piece{Offset: 96 * cols, Rows: 2, Cols: cols, Stride: 96 * 90})
			}
			tr.values = 2 * 96 * 90
			try(tr)
		}
	})
}

// Each buffer is an allocation of its own, so the stand-in and compute-sanitizer see stray loads too.
func TestBuffersWithNoSlack(t *testing.T) {
	everywhere(t, func(t *testing.T, d *Device) {
		r := rand.New(rand.NewPCG(6, 6))
		for i := range 12 * len(eachLayout) {
			codec, dtype := compress.MustParse(eachLayout[i/12]), compress.DType(i%3)
			rows, cols := 3, []int{1, 36, 101, 4104}[i%4]
			pieces := []compress.Piece{{Rows: rows, Cols: cols, Stride: 2 * cols}, {Offset: cols, Rows: rows, Cols: cols, Stride: 2 * cols}}
			values := make([]float32, 2*rows*cols)
			fillAwkward(values, r)
			host := bytesOf(values)[:len(values)*dtype.Size()]
			want := make([]byte, 2*codec.Size(rows, cols))
			memory, encoded := upload(t, d, host), alloc(t, d, len(want))
			tensor, view := Tensor{memory.Ptr, len(values), dtype}, hostTensor(host, len(values), dtype)
			var cpu compress.EncodeOptions
			var gpu EncodeOptions
			decode := compress.DecodeOptions{Add: r.IntN(2) == 0}
			if decode.Add {
				cpu.Residual = make([]float32, len(values))
				gpu.Residual = upload(t, d, bytesOf(cpu.Residual)).Ptr
			}
			check(errors.Join(
				codec.EncodePieces(want, view, pieces, cpu), codec.DecodePieces(view, want, pieces, decode),
				d.Encode(0, codec, encoded, tensor, pieces, gpu), d.Decode(0, codec, tensor, encoded, pieces, decode)))
			if !bytes.Equal(download(d, encoded), want) || !bytes.Equal(download(d, memory), host) {
				t.Errorf("%v, %v, width %d: other bytes or values", codec, dtype, cols)
			}
		}
	})
}

func TestTheStandInSeesStrayLoads(t *testing.T) {
	d := standIn(t)
	short := Buffer{alloc(t, d, 4).Ptr, 5}
	err := d.Decode(0, compress.MustParse("mx4:8"), Tensor{Ptr: alloc(t, d, 32).Ptr, Len: 8}, short, row(8), compress.DecodeOptions{})
	wantError(t, err, "stray")
}

func TestLongRowWithRaggedEnd(t *testing.T) {
	everywhere(t, func(t *testing.T, d *Device) {
		try := trier(t, d)
		const n = 1<<18 + 4099
		for _, name := range []string{"mx4:32:stochastic=1", "e4m3fn:4096", "int8:row"} {
			try(trial{codec: compress.MustParse(name), pieces: row(n), values: n})
		}
	})
}

// Enough tiles for several bands and rounds, from pieces with unequal shares.
func TestLargeLaunches(t *testing.T) {
	everywhere(t, func(t *testing.T, d *Device) {
		try := trier(t, d)
		rows, stride := 401*d.context.Multiprocessors, 512
		// The decoder weaves the pieces unless their rows differ.
		for fewer, dtype := range []compress.DType{compress.BFloat16, compress.Float32} {
			tr := trial{codec: compress.MustParse("mx4:16"), dtype: dtype, values: rows * stride}
			for i, span := range [][2]int{{0, 1}, {1, 36}, {37, 100}, {144, 368}} {
				tr.pieces = append(tr.pieces, compress.Piece{Offset: span[0], Rows: rows - i*fewer, Cols: span[1], Stride: stride})
			}
			try(tr)
		}
	})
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
			check(codec.EncodePieces(want, hostTensor(bytesOf(all), len(all), dtype), row(len(all)), compress.EncodeOptions{}))
			check(d.Encode(0, codec, encoded, Tensor{patterns.Ptr, len(all), dtype}, row(len(all)), EncodeOptions{}))
			if !bytes.Equal(download(d, encoded), want) {
				t.Errorf("%s encodes %v differently", name, dtype)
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
