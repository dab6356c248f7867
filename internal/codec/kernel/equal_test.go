//go:build unix

package kernel

import (
	"bytes"
	"flag"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

var (
	seed    = flag.Uint64("seed", 1, "seed of the random tests")
	layouts = flag.Int("layouts", 150, "random layouts for each codec; -short takes a fifth")
)

// rounds is how many layouts to try. The rotated codecs share their routines, and so their turns.
func rounds(s format.Spec) int {
	n := *layouts
	if s.Kind().Rotated() {
		n /= 5
	}
	if testing.Short() {
		n /= 5
	}
	return n
}

func randomBytes(r *rand.Rand, n int) []byte {
	b := make([]byte, n)
	for i := range b {
		b[i] = byte(r.Uint32())
	}
	return b
}

func sizeOf(s format.Spec, pieces []format.Piece) (size int) {
	for _, p := range pieces {
		size += s.Size(p.Rows, p.Cols)
	}
	return size
}

// scattered places the pieces' bytes in reverse order, with gaps.
func scattered(r *rand.Rand, s format.Spec, pieces []format.Piece) (offsets []int, size int) {
	offsets = make([]int, len(pieces))
	for i, p := range slices.Backward(pieces) {
		offsets[i] = size + r.IntN(9)
		size = offsets[i] + s.Size(p.Rows, p.Cols)
	}
	return offsets, size
}

// roundTrip checks an encoding and a decoding of pieces, with random options if asked.
func (ch *checker) roundTrip(r *rand.Rand, s format.Spec, dtype format.DType, pieces []format.Piece, options bool) {
	ch.t.Helper()
	maybe := func() bool { return options && r.IntN(3) == 0 }
	values, size := extent(pieces), sizeOf(s, pieces)
	var offsets []int
	if maybe() {
		offsets, size = scattered(r, s, pieces)
	}
	factor := func() float32 {
		return []float32{1, 0.125, 1. / 3, -7, 0x1p-130, 0x1p100, float32(math.Inf(1)), -nan}[r.IntN(8)]
	}
	tensor := func(dtype format.DType) []byte {
		b := make([]byte, values*dtype.Size())
		randomValues(r, b, dtype)
		return b
	}
	c := Job{Spec: s, Data: randomBytes(r, size), Tensor: tensor(dtype), DType: dtype, Factor: 1, Terms: 1, Key: r.Uint64(), Offsets: offsets}
	if maybe() {
		c.Residual, c.Factor = floatsOf(tensor(format.Float32)), factor()
	}
	ch.check(&c, pieces)

	if maybe() {
		sum := c
		sum.Tensor, sum.Sum = nil, format.Sum{Spec: s, Terms: 1 + r.IntN(3), Factor: 1}
		if r.IntN(2) == 0 {
			sum.Sum.Spec = format.Exact(format.DType(r.IntN(3)))
		}
		if maybe() {
			sum.Sum.Factor = factor()
		}
		if maybe() {
			sum.Sum.Limit = []float32{2, 65520}[r.IntN(2)]
		}
		termBytes := sizeOf(sum.Sum.Spec, pieces)
		if maybe() {
			sum.SummandOffsets, termBytes = scattered(r, sum.Sum.Spec, pieces)
		}
		for range sum.Sum.Terms {
			term := Job{Spec: sum.Sum.Spec, Data: randomBytes(r, termBytes), Offsets: sum.SummandOffsets, Tensor: tensor(format.Float32), Factor: 1, Terms: 1}
			if r.IntN(4) > 0 { // Else even the fill is noise.
				specified(&term, pieces)
			}
			sum.Summands = append(sum.Summands, term.Data...)
		}
		ch.check(&sum, pieces)
	}

	c.Decode, c.Residual, c.Factor, c.Add, c.Saturate = true, nil, 1, maybe(), maybe()
	if maybe() {
		c.Factor = factor()
	}
	if maybe() {
		c.Terms = 2 + r.IntN(2)
		c.Data = bytes.Repeat(c.Data, c.Terms)
	}
	if r.IntN(3) == 0 {
		copy(c.Data[size*r.IntN(c.Terms):], randomBytes(r, size)) // Bytes that no encoder writes.
	}
	ch.check(&c, pieces)
}

func TestEveryTailLength(t *testing.T) {
	eachCodec(t, func(t *testing.T, s format.Spec, r *rand.Rand) {
		ch := newChecker(t, 1<<16)
		for n := range 2*8*maxLanes + 2 {
			if s.Kind().Rotated() && n%5 != int(s.Kind())%5 && n%16 != 0 {
				continue // They take turns.
			}
			ch.roundTrip(r, s, format.Float32, []format.Piece{{Rows: 1, Cols: n}}, false)
			ch.roundTrip(r, s, format.DType(n%3), []format.Piece{{Rows: 2, Cols: n, Stride: n + 1}}, true)
		}
	})
}

var widths = []int{0, 1, 4, 7, 8, 12, 16, 20, 32, 48, 64, 100, 128, 256, 384, 2048, 2049, 4096, 4097, 4104, 6144}

// randomPieces lays pieces of about that many values side by side, or one below the other.
func randomPieces(r *rand.Rand, s format.Spec, values int) []format.Piece {
	pieces, offset, sideBySide := make([]format.Piece, 1+r.IntN(3)), r.IntN(2)*r.IntN(20), r.IntN(2) == 0
	for i := range pieces {
		cols := widths[r.IntN(len(widths))]
		if r.IntN(4) == 0 {
			cols = r.IntN(300)
		}
		p := format.Piece{Offset: offset, Rows: r.IntN(values/max(cols, s.Group(), 16) + 3), Cols: cols, Stride: cols}
		if offset += cols; !sideBySide {
			offset += p.Rows * cols
		}
		pieces[i] = p
	}
	for i := range pieces {
		if sideBySide {
			pieces[i].Stride, pieces[i].Rows = offset, min(pieces[i].Rows, 4*values/max(offset, 1)+2)
		}
	}
	if len(pieces) > 1 && sideBySide && r.IntN(2) == 0 { // A band.
		pieces[0].Rows = min(pieces[0].Rows, pieces[1].Rows)
		pieces[1].Rows = pieces[0].Rows
	}
	return pieces
}

func TestRandomLayouts(t *testing.T) {
	eachCodec(t, func(t *testing.T, s format.Spec, r *rand.Rand) {
		ch := newChecker(t, 1<<22)
		for i := range rounds(s) {
			dtype := format.DType(max(r.IntN(4)-1, 0))
			ch.roundTrip(r, s, dtype, randomPieces(r, s, 3*tileValues), i%3 > 0)
		}
	})
}

// Pieces of a large tensor take the routines that bypass the cache.
func TestStreamedStores(t *testing.T) {
	defer func(n int) { streamBytes = n }(streamBytes)
	streamBytes = 1
	eachCodec(t, func(t *testing.T, s format.Spec, r *rand.Rand) {
		if k := s.Kind(); k.Rotated() && (k != format.Rot4 && k != format.Rot5 || runtime.GOARCH != "amd64") {
			return // Those two take all the streamed routines that there are.
		}
		ch := newChecker(t, 1<<21)
		for dtype := range dtypes {
			for _, p := range []format.Piece{
				{Rows: 1, Cols: 8192}, {Rows: 2, Cols: 40000, Stride: 40016}, {Rows: 300, Cols: 128, Stride: 144},
				{Offset: 3, Rows: 1, Cols: 5000}, {Rows: 40, Cols: 128, Stride: 256},
				{Rows: 9, Cols: 16, Stride: 32}, {Offset: 4, Rows: 9, Cols: 512, Stride: 1024}, {Rows: 9, Cols: 512, Stride: 513},
			} {
				ch.roundTrip(r, s, dtype, []format.Piece{p}, false)
			}
		}
		for range rounds(s) / 5 {
			ch.roundTrip(r, s, format.DType(r.IntN(3)), randomPieces(r, s, 3*tileValues), true)
		}
	})
}

func TestSeveralCores(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(4))
	r := rand.New(rand.NewPCG(*seed, 0))
	ch := newChecker(t, 1<<25)
	ch.kernels = ch.kernels[:1]
	const long = 2*spanValues + 13
	pieces := []format.Piece{
		{Rows: 2, Cols: long, Stride: long + 1}, {},
		{Offset: 2*long + 1, Rows: 30000, Cols: 20, Stride: 32}, {Offset: 2*long + 21, Rows: 30000, Cols: 12, Stride: 32},
		{Offset: 2*long + 1 + 30000*32, Rows: 1, Cols: spanValues},
	}
	for _, name := range []string{"mx4:16:stochastic", "e4m3fn:row", "bf16"} {
		ch.roundTrip(r, mustParse(name), format.Float32, pieces, true)
	}
	if len(teams.free) == 0 || helping.Load() != 0 {
		t.Errorf("%d teams were formed, and %d helpers are left", len(teams.free), helping.Load())
	}
}

func TestSetThreadsCapsACall(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(4))
	defer SetThreads(0)
	values := make([]float32, 8*valuesPerCore)
	k := available()[0]
	for _, c := range []struct{ threads, helpers int }{{1, 0}, {2, 1}, {3, 2}, {64, 3}, {0, 3}} {
		SetThreads(c.threads)
		hired := hire(8)
		helping.Add(int32(-hired))
		teams.free = nil
		k.encodeRow(mustParse("mx4"), values, 0)
		if hired != c.helpers || len(teams.free) != min(c.helpers, 1) {
			t.Errorf("%d threads: %d helpers and %d teams, want %d helpers", c.threads, hired, len(teams.free), c.helpers)
		}
	}
}

// FuzzKernels decodes any bytes, and encodes them as values too.
func FuzzKernels(f *testing.F) {
	r := rand.New(rand.NewPCG(1, 1))
	for i := range codecNames {
		f.Add(uint8(i), uint16(1+7*i), uint8(i), randomBytes(r, 1200))
	}
	ch := newChecker(f, 1<<24)
	f.Fuzz(func(t *testing.T, codec uint8, width uint16, options uint8, input []byte) {
		ch.t, input = t, input[:min(len(input), 1<<15)]
		s, cols := mustParse(codecNames[int(codec)%len(codecNames)]), 1+int(width)%5000
		dtype, terms := format.DType(options%3), 1+int(options>>2&1)
		p := format.Piece{Rows: len(input) / terms / s.Size(1, cols), Cols: cols, Stride: cols + int(options>>3&1)}
		ch.check(&Job{
			Spec: s, Decode: true, Data: bytes.Clone(input[:terms*s.Size(p.Rows, cols)]), DType: dtype,
			Tensor: make([]byte, p.Rows*p.Stride*dtype.Size()), Factor: 1, Terms: terms, Add: options&16 != 0,
		}, []format.Piece{p})

		p.Rows = min(len(input)/dtype.Size()/p.Stride, 1024)
		ch.check(&Job{
			Spec: s, Data: make([]byte, s.Size(p.Rows, cols)), DType: dtype,
			Tensor: bytes.Clone(input[:p.Rows*p.Stride*dtype.Size()]), Factor: 1, Terms: 1, Key: uint64(width),
		}, []format.Piece{p})
	})
}
