package gpu

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/gpu/driver/drivertest"
)

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got error %v, want one with %q", err, text)
	}
}

func TestOpenChoosesKernelsByArchitecture(t *testing.T) {
	for _, c := range []struct {
		platform, setting string
		value             int64
		kernel, refusal   string
	}{
		{"cuda", "capability", 80, "cuda sm_80", ""},
		{" CUDA ", "capability", 103, "cuda sm_103", ""},
		{"cuda", "capability", 75, "", "no kernels for sm_75"},
		{"hip", "gfx", 942, "hip gfx942", ""},
		{"hip", "gfx", 950, "hip gfx950", ""},
		{"hip", "gfx", 1100, "", "no kernels for gfx1100"},
		{"metal", "gfx", 942, "", "want cuda or hip"},
	} {
		drivertest.Setting(t, c.setting).Store(c.value)
		d, err := Open(c.platform, 3)
		if c.refusal != "" {
			wantError(t, err, c.refusal)
			continue
		}
		check(err)
		if d.Kernel() != c.kernel || d.Index() != 3 {
			t.Errorf("got %s on device %d, want %s on 3", d.Kernel(), d.Index(), c.kernel)
		}
		check(errors.Join(d.Prepare(compress.MustParse("fp8")), d.Close()))
	}
}

func TestSelfTestRefusesAFaultyDevice(t *testing.T) {
	d := standIn(t)
	modules, allocations := drivertest.Setting(t, "modules"), drivertest.Setting(t, "allocations")
	held := modules.Load() + allocations.Load()
	drivertest.Setting(t, "corrupt").Store(1)
	_, err := Open("hip", 0)
	wantError(t, err, "self-test of mx4:8")
	wantError(t, d.Prepare(compress.MustParse("int8")), "self-test of int8:32")
	if now := modules.Load() + allocations.Load(); now != held {
		t.Errorf("%d modules and allocations are left over", now-held)
	}
}

func TestFirstUseDuringCapture(t *testing.T) {
	d := standIn(t)
	values, encoded := alloc(t, d, 4*32), alloc(t, d, 36)
	capturing := drivertest.Setting(t, "capturing")
	capturing.Store(1)
	defer capturing.Store(0)
	check(d.Encode(0, compress.MustParse("fp8"), encoded, Tensor{Ptr: values.Ptr, Len: 32}, row(32), EncodeOptions{}))
	drivertest.Open(t, Open, "hip")
	wantError(t, d.Synchronize(0), "during a capture")
}

func TestOneLaunchAndNoAllocation(t *testing.T) {
	d := standIn(t)
	codec, size := compress.MustParse("mx4:16"), 0
	var pieces []compress.Piece
	for i := range 80 {
		pieces = append(pieces, compress.Piece{Offset: 100 * i, Rows: 1 + i%3, Cols: 1 + i, Stride: 8000}, compress.Piece{})
		size += codec.Size(1+i%3, 1+i)
	}
	tensor, encoded := Tensor{Ptr: alloc(t, d, 4*24000).Ptr, Len: 24000}, alloc(t, d, size)
	launches := drivertest.Setting(t, "launches")
	before := launches.Load()
	const runs = 3
	allocations := testing.AllocsPerRun(runs, func() {
		check(d.Encode(0, codec, encoded, tensor, pieces, EncodeOptions{}))
		check(d.Decode(0, codec, tensor, encoded, pieces, compress.DecodeOptions{}))
		check(d.Encode(0, codec, Buffer{}, Tensor{}, []compress.Piece{{Cols: 5}}, EncodeOptions{}))
	})
	if n := launches.Load() - before; n != 2*(runs+1) {
		t.Errorf("%d launches, want %d", n, 2*(runs+1))
	}
	// The race detector makes pools drop what they are given.
	info, _ := debug.ReadBuildInfo()
	if allocations > 0 && !slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		t.Errorf("%v allocations a run", allocations)
	}
}

func TestBadArguments(t *testing.T) {
	d := standIn(t)
	codec := compress.MustParse("mx4:8")
	memory, encoded := alloc(t, d, 64), alloc(t, d, 5)
	tensor := Tensor{Ptr: memory.Ptr, Len: 8}
	encode := func(dst Buffer, src Tensor, o EncodeOptions) error { return d.Encode(0, codec, dst, src, row(8), o) }
	rows := compress.MustParse("int8:row")
	check(d.Prepare(rows))
	launches := drivertest.Setting(t, "launches")
	before := launches.Load()

	wantError(t, encode(Buffer{encoded.Ptr, 4}, tensor, EncodeOptions{}), "take 5 bytes, but the buffer has 4")
	wantError(t, encode(encoded, Tensor{Ptr: memory.Ptr, Len: 7}, EncodeOptions{}), "runs past its end")
	wantError(t, encode(encoded, Tensor{Len: 8}, EncodeOptions{}), "address is 0")
	wantError(t, encode(encoded, Tensor{Ptr: memory.Ptr + 2, Len: 8}, EncodeOptions{}), "not aligned for float32")
	wantError(t, encode(encoded, Tensor{memory.Ptr, 8, 3}, EncodeOptions{}), "type is unknown")
	wantError(t, encode(encoded, tensor, EncodeOptions{Residual: memory.Ptr + 1}), "residual's address")
	wantError(t, d.Decode(0, codec, tensor, encoded, row(8), compress.DecodeOptions{Terms: -1}), "negative")
	const long = 1<<29 + 1
	wantError(t, d.Encode(0, rows, Buffer{encoded.Ptr, long + 4}, Tensor{Ptr: memory.Ptr, Len: long}, row(long), EncodeOptions{}), "at most 536870912")
	wantError(t, d.Upload(0, encoded, make([]byte, 6)), "has 5 bytes, but the host buffer has 6")
	_, err := d.Alloc(1 << 50)
	wantError(t, err, "out of memory")
	if launches.Load() != before {
		t.Error("a refused call launched a kernel")
	}
}

func TestClosedDevice(t *testing.T) {
	d := standIn(t)
	check(d.Close())
	_, allocating := d.Alloc(1)
	for _, err := range []error{allocating, d.Synchronize(0), d.Encode(0, compress.MustParse("mx4"), Buffer{}, Tensor{}, nil, EncodeOptions{})} {
		wantError(t, err, "has been closed")
	}
}

func TestGoroutinesShareADevice(t *testing.T) {
	everywhere(t, func(t *testing.T, d *Device) {
		var group sync.WaitGroup
		for i := range 6 {
			codec, values := compress.MustParse([]string{"bf16", "int8", "mx4"}[i%3]), make([]float32, 999)
			r := rand.New(rand.NewPCG(5, uint64(i)))
			for j := range values {
				values[j] = float32(r.NormFloat64())
			}
			want := make([]byte, codec.Size(1, len(values)))
			check(codec.Encode(want, values))
			tensor, encoded := Tensor{Ptr: upload(t, d, bytesOf(values)).Ptr, Len: len(values)}, alloc(t, d, len(want))
			group.Go(func() {
				s, got := must(d.NewStream()), make([]byte, len(want))
				check(errors.Join(d.Encode(s, codec, encoded, tensor, row(len(values)), EncodeOptions{}), d.Download(s, got, encoded), d.DestroyStream(s)))
				if !bytes.Equal(got, want) {
					t.Errorf("%v: other bytes", codec)
				}
			})
		}
		group.Wait()
	})
}
