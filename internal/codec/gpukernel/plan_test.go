package gpukernel

import (
	"cmp"
	"testing"
	"unsafe"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// audit checks launches against the kernels' limits, for sizes that no test can run.
type audit struct {
	*testing.T
	launches      int
	values, bytes uint64
	nextValue     uint64
}

func (a *audit) Launch(_ uintptr, _ Module, _ Kernel, blocks, bands int, parameter unsafe.Pointer) error {
	arguments := (*arguments)(parameter)
	a.launches++
	tiles := 0
	for _, p := range arguments.pieces[:arguments.count] {
		rows := uint64(p.slots / p.rowSlots)
		size := rows * uint64(p.rowBytes)
		if p.slots > maxExtent || size > maxExtent || p.cols > maxCols || p.stride > maxCols ||
			p.firstByte != a.bytes || p.firstValue < a.nextValue {
			a.Fatalf("%+v after %d bytes", p, a.bytes)
		}
		a.bytes += size
		a.values += rows * uint64(p.cols)
		a.nextValue = p.firstValue + (rows-1)*uint64(p.stride) + uint64(p.cols)
		if span := cmp.Or(uint32(p.tileSlots)*uint32(arguments.rounds), p.rowSlots); p.blocks != (p.slots-1)/span+1 {
			a.Fatalf("%+v has the wrong number of tiles", p)
		}
		tiles += int(p.blocks)
	}
	if blocks*bands < tiles || blocks*bands*Threads >= 1<<32 || max(blocks, bands) >= 1<<16 {
		a.Fatalf("%d bands of %d blocks for %d tiles", bands, blocks, tiles)
	}
	return nil
}

func TestHugePiecesAreCut(t *testing.T) {
	for _, name := range []string{"none", "bf16", "mx4:8", "mx4:32", "e4m3fn:4096", "int8:row", "rot2", "rot8"} {
		spec, err := format.Parse(name)
		if err != nil {
			t.Fatal(err)
		}
		for _, p := range []format.Piece{
			{Rows: 1, Cols: 2_421_580_288},
			{Offset: 1, Rows: 1, Cols: 1<<37 + 5},
			{Rows: 1 << 33, Cols: 1, Stride: 2},
			{Rows: 1 << 28, Cols: 264, Stride: 264},
			{Rows: 9, Cols: maxCols, Stride: maxCols},
			{Rows: 3, Cols: maxCols + 1, Stride: 1 << 33},
		} {
			calls := []Job{{Terms: 1}, {Terms: 1, DType: format.BFloat16}, {Decode: true, Terms: 1}, {Decode: true, Terms: 1, DType: format.BFloat16}, {Decode: true, Terms: 2}}
			if fuses(spec, format.Spec{}) {
				calls = append(calls, Job{Terms: 1, Sum: format.Sum{Terms: 2}})
			}
			for _, call := range calls {
				a := &audit{T: t}
				call.Spec, call.Multiprocessors = spec, 132
				err := call.Run(a, 0, []format.Piece{p})
				if spec.Group() == 0 && p.Cols > maxCols {
					if err == nil || a.launches > 0 {
						t.Errorf("%s, %+v: %d launches and error %v", name, p, a.launches, err)
					}
				} else if err != nil || a.values != uint64(p.Rows*p.Cols) || a.bytes != uint64(spec.Size(p.Rows, p.Cols)) ||
					a.nextValue != uint64(p.Offset+(p.Rows-1)*p.Stride+p.Cols) {
					t.Errorf("%s, %+v: covered %d values and %d bytes, error %v", name, p, a.values, a.bytes, err)
				}
			}
		}
	}
}
