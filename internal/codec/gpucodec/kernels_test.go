package gpucodec

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"runtime/debug"
	"slices"
	"testing"

	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/codec/gpukernel"
	"github.com/mxcomm/mxcomm/internal/codec/kernel"
	"github.com/mxcomm/mxcomm/internal/gpu/driver/drivertest"
	"github.com/mxcomm/mxcomm/internal/raw"
)

var trials = flag.Int("trials", 150, "random trials on each device")

var (
	scaledFormats = []string{"e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "int8"}
	eachLayout    = []string{"mx4:8", "mx4:16:stochastic=3", "mx4:32", "e4m3fn:16", "e5m2fnuz:row", "int8:512", "bf16", "none", "rot5"}
)

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

func randomSpec(r *rand.Rand) format.Spec {
	return parse(pick(r,
		pick(r, "none", "bf16", "fp16"),
		fmt.Sprintf("mx4:%d:%s", 8<<r.IntN(3), pick(r, "even", "floor", "ceil", "nearest", "stochastic=7")),
		fmt.Sprintf("%s:%d", pick(r, scaledFormats...), 8<<r.IntN(10)),
		pick(r, scaledFormats...)+":row",
		pick(r, "rot2", "rot3", "rot4", "rot5", "rot6", "rot8")))
}

func randomSum(r *rand.Rand, to format.Spec, terms int) format.Sum {
	return format.Sum{
		Spec: pick(r, to, format.Exact(format.DType(r.IntN(3)))), Terms: terms,
		Factor: pick[float32](r, 1, 1, 0.3, -1e-40), Limit: pick[float32](r, 0, 0, 300, 65520),
	}
}

func randomTrial(r *rand.Rand) trial {
	t := trial{spec: randomSpec(r), dtype: format.DType(r.IntN(3)), values: 1}
	unit := pick(r, 1, 4, 8)
	if r.IntN(3) == 0 {
		t.skew = [4]int{t.dtype.Size() * r.IntN(4), 4 * r.IntN(4), r.IntN(16), r.IntN(16)}
	}
	for range 1 + r.IntN(4) {
		p := format.Piece{Offset: (t.values/unit + 1) * unit, Cols: unit * r.IntN(pick(r, 6, 40, 400, 3000, 20000)/unit+2)}
		p.Stride = p.Cols + unit*r.IntN(3)
		p.Rows = r.IntN(3 + 12000/max(p.Stride, 8, t.spec.Group()))
		t.pieces, t.values = append(t.pieces, p), p.Offset+p.Rows*p.Stride
	}
	if r.IntN(3) == 0 { // Side by side instead, which the decoder weaves.
		t.pieces = nil
		rows, stride := 2+r.IntN(max(pick(r, 9, 3000)/max(t.spec.Group(), 8), 1)), 0
		for range 2 + r.IntN(9) {
			t.pieces = append(t.pieces, format.Piece{Offset: stride, Rows: rows, Cols: unit * r.IntN(pick(r, 20, 300)/unit)})
			stride += t.pieces[len(t.pieces)-1].Cols + unit*r.IntN(2)
		}
		for i := range t.pieces {
			t.pieces[i].Stride = stride
		}
		t.values = rows*stride + 1
	}
	t.feedback = pick[float32](r, 0, 0, 0, 1, -0.3)
	t.factor, t.add, t.saturate = pick[float32](r, 0, 0, 0.3, 3, -1e-40), r.IntN(4) == 0, r.IntN(4) == 0
	if t.terms = pick(r, 1, 1, 1, 3); t.terms == 1 && r.IntN(3) == 0 {
		t.gap = pick(r, 1, 16, 37)
	}
	t.multiprocessors = r.IntN(2)
	if r.IntN(3) == 0 {
		t.sum = randomSum(r, t.spec, pick(r, 1, 2, 5))
	}
	return t
}

// trier returns a function that fails the test unless the device agrees with the CPU.
func trier(t *testing.T, d *Device) func(trial) {
	size := (32 + 2*d.context.Multiprocessors) << 20
	memory, random := alloc(t, d, size), rand.New(rand.NewPCG(2, 2))
	return func(tr trial) {
		t.Helper()
		if err := tr.run(d, must(d.module(gpukernel.ModuleOf(tr.spec))), memory, size, random); err != nil {
			t.Fatalf("%v, %v, %+v: %v", tr.spec, tr.dtype, tr, err)
		}
	}
}

func TestRandomCallsMatchTheCPU(t *testing.T) {
	everywhere(t, func(t *testing.T, d *Device) {
		try, r := trier(t, d), rand.New(rand.NewPCG(3, uint64(len(d.context.Platform))))
		for range *trials {
			try(randomTrial(r))
		}
	})
}

// Terms pass through shared memory in batches, from any byte.
func TestManyTerms(t *testing.T) {
	everywhere(t, func(t *testing.T, d *Device) {
		try, r := trier(t, d), rand.New(rand.NewPCG(7, uint64(len(d.context.Platform))))
		for i := range *trials / 2 {
			tr := trial{spec: randomSpec(r), dtype: format.DType(r.IntN(3)), multiprocessors: r.IntN(2), factor: 0.125}
			if i%2 == 0 {
				tr.spec = parse(pick(r, "mx4:8", "mx4:16", "mx4:32:stochastic=1"))
			}
			p := format.Piece{Rows: pick(r, 1, 1, 3), Cols: pick(r, 1+r.IntN(40), 1+r.IntN(1500), 16*r.IntN(100), 2800+r.IntN(6000))}
			p.Stride = p.Cols + 8
			tr.pieces, tr.values = []format.Piece{p}, p.Rows*p.Stride
			tr.terms = min(pick(r, 2+r.IntN(70), 72, 256), 300000/(p.Rows*max(p.Cols, tr.spec.Group(), 1)))
			tr.sum = randomSum(r, tr.spec, tr.terms)
			if r.IntN(2) == 0 {
				tr.skew[2], tr.skew[3] = r.IntN(16), r.IntN(16)
			}
			try(tr)
		}
	})
}

// Sums of MX4 take a shortcut that must hold at every scale that it is used for.
func TestSumsAtEveryScale(t *testing.T) {
	everywhere(t, func(t *testing.T, d *Device) {
		const terms, groups = 5, 256 * 4
		r := rand.New(rand.NewPCG(8, 8))
		for dtype := range format.Float16 + 1 {
			tr := trial{spec: parse("mx4:8"), dtype: dtype, pieces: row(8 * groups), values: 8 * groups, terms: terms, factor: 0.25}
			tr.sum = format.Sum{Spec: tr.spec, Terms: terms, Factor: 0.25}
			l := tr.layout()
			memory := must(tr.fill(l, r))
			for _, data := range [][]byte{l.summands.in(memory), l.data.in(memory)} {
				for i := range data {
					data[i] = byte(r.Uint32())
					if group := i / 5 % groups; i%5 == 4 {
						data[i] = byte(max(group/4-r.IntN(1+group%4*9), 0))
					}
				}
			}
			tryApart(t, d, tr, l, memory)
		}
	})
}

func TestOffsetsAndSumsTakeOneLaunchAndNoAllocation(t *testing.T) {
	drivertest.Use(t)
	d, launches := drivertest.Open(t, Open, "cuda"), drivertest.Setting(t, "launches")
	for _, c := range []struct {
		to, from string
		launches int64
	}{{"mx4:16", "", 1}, {"mx4:16", "mx4:16", 1}, {"int8:256", "bf16", 1}, {"int8:512", "int8:512", 2}, {"int8:row", "none", 2}, {"rot4", "rot4", 1}, {"rot4", "bf16", 2}} {
		tr := trial{spec: parse(c.to), gap: 1, feedback: 1, values: 64 * 30}
		for i := range 64 {
			tr.pieces = append(tr.pieces, format.Piece{Offset: 30 * i, Rows: 3, Cols: 9, Stride: 10})
		}
		if c.from != "" {
			tr.sum = format.Sum{Spec: parse(c.from), Terms: 2, Factor: 1}
		}
		l := tr.layout()
		call := l.onDevice(tr.calls(l, make([]byte, l.size), 0)[0], alloc(t, d, l.size))
		check(d.Run(0, call, tr.pieces))
		before := launches.Load()
		allocations := testing.AllocsPerRun(1, func() { check(d.Run(0, call, tr.pieces)) })
		// The race detector makes pools drop what they are given.
		info, _ := debug.ReadBuildInfo()
		race := slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
		if n := (launches.Load() - before) / 2; n != c.launches || allocations > 0 && !race {
			t.Errorf("%+v: %d launches and %v allocations", c, n, allocations)
		}
		if l.scratch.size > 0 {
			call.Scratch = 0
			if err := d.Run(0, call, tr.pieces); err == nil {
				t.Errorf("%+v ran without scratch memory", c)
			}
		}
	}
}

// More pieces than one launch takes, too.
func TestEveryTail(t *testing.T) {
	everywhere(t, func(t *testing.T, d *Device) {
		try := trier(t, d)
		for i, name := range eachLayout {
			tr := trial{spec: parse(name), dtype: format.DType(i % 3)}
			for cols := range 90 {
				tr.pieces = append(tr.pieces, format.Piece{Offset: 96 * cols, Rows: 2, Cols: cols, Stride: 96 * 90})
			}
			tr.values = 2 * 96 * 90
			try(tr)
			tr.sum, tr.feedback, tr.gap = format.Sum{Spec: format.Exact(tr.dtype), Terms: 2, Factor: 1}, 1, 5
			try(tr)
			tr.sum.Spec, tr.gap, tr.terms = tr.spec, 0, 2
			try(tr)
		}
	})
}

func TestLongRowWithRaggedEnd(t *testing.T) {
	everywhere(t, func(t *testing.T, d *Device) {
		try := trier(t, d)
		const n = 1<<18 + 4099
		for _, name := range []string{"mx4:32:stochastic=1", "e4m3fn:4096", "int8:row", "rot6"} {
			try(trial{spec: parse(name), pieces: row(n), values: n})
		}
	})
}

// Rows of one scale that exceed a tile, from every alignment, with the largest value at either edge too.
func TestLongRowsOfOneScale(t *testing.T) {
	everywhere(t, func(t *testing.T, d *Device) {
		r := rand.New(rand.NewPCG(12, 12))
		for i := range 30 {
			p := format.Piece{Offset: i % 8, Rows: 4, Cols: 4097 + r.IntN(pick(r, 16, 5000, 20000))}
			p.Stride = p.Cols + r.IntN(3)
			tr := trial{spec: parse(scaledFormats[i%5] + ":row"), dtype: format.DType(i % 3), pieces: []format.Piece{p}}
			tr.values = p.Offset + (p.Rows-1)*p.Stride + p.Cols
			l := tr.layout()
			memory, values := must(tr.fill(l, r)), make([]float32, tr.values)
			// Awkward values would make nearly every row NaN.
			fillOrdinary(values, r)
			values[p.Offset], values[p.Offset+p.Stride+p.Cols-1] = -1000, 3000
			values[p.Offset+2*p.Stride+r.IntN(p.Cols)] = float32(pick(r, -5000, math.Inf(-1), math.NaN()))
			cast := kernel.Job{Spec: format.Exact(tr.dtype), Data: l.tensor.in(memory), Tensor: raw.Bytes(values), Factor: 1, Terms: 1}
			check(kernel.Run(cast, row(tr.values)))
			tryApart(t, d, tr, l, memory)
		}
	})
}

// Aligned rows with nothing between them take paths of their own, in whole tiles.
func TestPlainTiles(t *testing.T) {
	everywhere(t, func(t *testing.T, d *Device) {
		try, r := trier(t, d), rand.New(rand.NewPCG(9, uint64(len(d.context.Platform))))
		for range *trials / 3 {
			tr := trial{spec: randomSpec(r), dtype: pick(r, format.BFloat16, format.DType(r.IntN(3))), skew: [4]int{2: r.IntN(16)}}
			cols := pick(r, 8<<r.IntN(11), 4096+8*r.IntN(3000))
			for range 1 + r.IntN(2) {
				p := format.Piece{Offset: tr.values, Rows: 1 + (4096+r.IntN(9000))/max(cols, tr.spec.Group()), Cols: cols, Stride: cols}
				tr.pieces, tr.values = append(tr.pieces, p), p.Offset+p.Rows*cols
			}
			try(tr)
		}
		// Blocks take several tiles, of which the last are not plain.
		for _, n := range []int{70*4096 + 200, 70*4096 + 37} {
			try(trial{spec: parse("rot3"), dtype: format.BFloat16, pieces: row(n), values: n, multiprocessors: 1})
		}
		// Each team steps from row to row, unless short groups need a block for each tile.
		pieces := []format.Piece{{Rows: 700, Cols: 384, Stride: 392}, {Offset: 384, Rows: 700, Cols: 8, Stride: 392}}
		for _, pieces := range [][]format.Piece{pieces[:1], pieces} {
			try(trial{spec: parse("rot8"), dtype: format.BFloat16, pieces: pieces, values: 700 * 392, multiprocessors: 1})
		}
	})
}

// Every way to end a rotated row, in pieces of more than a tile.
func TestShortRotatedRows(t *testing.T) {
	everywhere(t, func(t *testing.T, d *Device) {
		try, r := trier(t, d), rand.New(rand.NewPCG(10, uint64(len(d.context.Platform))))
		for i := range *trials / 3 {
			tr := trial{spec: parse(pick(r, "rot2", "rot3", "rot4", "rot5", "rot6", "rot8")), dtype: format.DType(r.IntN(3)), skew: [4]int{2: r.IntN(16)}}
			unit := pick(r, 1, 4, 8)
			p := format.Piece{Cols: 16*(1+i%7) - unit*r.IntN(16/unit)}
			p.Rows, p.Stride = 1+r.IntN(600/(1+i%7)), p.Cols+unit*r.IntN(2)
			tr.pieces, tr.values = []format.Piece{p}, p.Rows*p.Stride
			try(tr)
		}
	})
}

// A transform keeps a zero's sign only through a run of zeros from the group's first value on, which random values never have.
func TestRotatedSignsOfZero(t *testing.T) {
	everywhere(t, func(t *testing.T, d *Device) {
		r := rand.New(rand.NewPCG(11, 11))
		for _, cols := range []int{16, 32, 64, 128} {
			tr := trial{spec: parse("rot4"), dtype: format.BFloat16, pieces: []format.Piece{{Rows: 128, Cols: cols, Stride: cols}}, values: 128 * cols}
			l := tr.layout()
			memory := must(tr.fill(l, r))
			for row := range slices.Chunk(l.tensor.in(memory), 2*cols) {
				// Zeros that the flips all make negative, and two ones that cancel in half the results.
				for i := range cols {
					row[2*i], row[2*i+1] = 0, 0x80
					if (i&3 == 3) != (i&28 == 12) != (i&96 == 96) {
						row[2*i+1] = 0
					}
				}
				for range 2 {
					copy(row[2*r.IntN(cols):], []byte{0x80, 0x3F})
				}
			}
			tryApart(t, d, tr, l, memory)
		}
	})
}

// Enough tiles for several bands and rounds, from pieces with unequal shares.
func TestLargeLaunches(t *testing.T) {
	everywhere(t, func(t *testing.T, d *Device) {
		try := trier(t, d)
		rows, stride := 401*d.context.Multiprocessors, 512
		// The decoder weaves the pieces unless their rows differ.
		for fewer, dtype := range []format.DType{format.BFloat16, format.Float32} {
			tr := trial{spec: parse("mx4:16"), dtype: dtype, values: rows * stride}
			for i, span := range [][2]int{{0, 1}, {1, 36}, {37, 100}, {144, 368}} {
				tr.pieces = append(tr.pieces, format.Piece{Offset: span[0], Rows: rows - i*fewer, Cols: span[1], Stride: stride})
			}
			try(tr)
		}
	})
}

// Each buffer is an allocation of its own, so the stand-in and compute-sanitizer see stray loads too.
func TestBuffersWithNoSlack(t *testing.T) {
	everywhere(t, func(t *testing.T, d *Device) {
		r := rand.New(rand.NewPCG(6, 6))
		for i := range 16 * len(eachLayout) {
			rows, cols := 3, []int{1, 36, 101, 4104}[i%4]
			tr := trial{spec: parse(eachLayout[i/16]), dtype: format.DType(i % 3), values: 2 * rows * cols, add: r.IntN(2) == 0}
			tr.pieces = []format.Piece{{Rows: rows, Cols: cols, Stride: 2 * cols}, {Offset: cols, Rows: rows, Cols: cols, Stride: 2 * cols}}
			if r.IntN(2) == 0 {
				tr.pieces = row(tr.values)
			}
			if tr.add {
				tr.feedback = 1
			}
			if i%16 >= 8 {
				tr.sum, tr.terms = randomSum(r, tr.spec, 3), 3
			}
			l := tr.layout()
			tryApart(t, d, tr, l, must(tr.fill(l, r)))
		}
	})
}

// tryApart runs a trial from this memory, with an allocation for each buffer.
func tryApart(t *testing.T, d *Device, tr trial, l layout, want []byte) {
	apart := map[uintptr]uintptr{}
	compared := []region{l.tensor, l.residual, l.data, l.summands}
	for _, g := range compared {
		apart[uintptr(g.at)] = alloc(t, d, g.size)
		check(errors.Join(d.context.Upload(0, apart[uintptr(g.at)], g.in(want)), d.context.Synchronize(0)))
	}
	for _, c := range tr.calls(l, want, 1) {
		call := l.onDevice(c, 0)
		call.Bytes, call.Values, call.Residual, call.Summands = apart[call.Bytes], apart[call.Values], apart[call.Residual], apart[call.Summands]
		call.Scratch = alloc(t, d, l.scratch.size)
		check(errors.Join(kernel.Run(c, tr.pieces), d.Run(0, call, tr.pieces)))
	}
	for _, g := range compared {
		got := make([]byte, g.size)
		check(errors.Join(d.context.Download(0, got, apart[uintptr(g.at)]), d.context.Synchronize(0)))
		if !bytes.Equal(got, g.in(want)) {
			t.Errorf("%+v: other bytes in %+v of %+v", tr, g, l)
		}
	}
}
