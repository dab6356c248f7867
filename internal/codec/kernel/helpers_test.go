//go:build unix

package kernel

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"runtime"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/raw"
)

// codecNames has every routine, and both ends of each range of groups.
var codecNames = []string{
	"none", "bf16", "fp16",
	"mx4:8", "mx4:16", "mx4:32", "mx4:8:floor", "mx4:16:ceil", "mx4:32:nearest",
	"mx4:8:stochastic", "mx4:16:stochastic", "mx4:32:stochastic",
	"e4m3fn:8", "e4m3fn:32", "e4m3fn:row", "e5m2:16", "e5m2:4096", "e4m3fnuz:8", "e4m3fnuz:256",
	"e5m2fnuz:64", "e5m2fnuz:row", "int8:8", "int8:128", "int8:row", "rot2", "rot3", "rot4", "rot5", "rot6", "rot8",
}

func mustParse(name string) format.Spec {
	s, err := format.Parse(name)
	if err != nil {
		panic(err)
	}
	return s
}

func floatsOf(b []byte) []float32 {
	return unsafe.Slice((*float32)(unsafe.Pointer(unsafe.SliceData(b))), len(b)/4)
}

func eachKernel(t *testing.T, test func(t *testing.T, k kernel)) {
	for _, k := range available() {
		t.Run(k.name, func(t *testing.T) { test(t, k) })
	}
}

func eachCodec(t *testing.T, test func(t *testing.T, s format.Spec, r *rand.Rand)) {
	for i, name := range codecNames {
		t.Run(name, func(t *testing.T) { test(t, mustParse(name), rand.New(rand.NewPCG(uint64(i), *seed))) })
	}
}

func (k kernel) encodeRow(s format.Spec, values []float32, key uint64) []byte {
	c := Job{Spec: s, Data: make([]byte, s.Size(1, len(values))), Tensor: raw.Bytes(values), Factor: 1, Terms: 1, Key: key}
	k.run(&c, []format.Piece{{Rows: 1, Cols: len(values)}})
	return c.Data
}

func (k kernel) decodeRow(s format.Spec, data []byte, n int) []float32 {
	values := make([]float32, n)
	k.run(&Job{Spec: s, Decode: true, Data: data, Tensor: raw.Bytes(values), Factor: 1, Terms: 1},
		[]format.Piece{{Rows: 1, Cols: n}})
	return values
}

// firstDifference is "" for equal bytes.
func firstDifference(got, want []byte) string {
	if bytes.Equal(got, want) {
		return ""
	}
	i := 0
	for i < min(len(got), len(want)) && got[i] == want[i] {
		i++
	}
	i &^= 3
	return fmt.Sprintf("from byte %d of %d: got % x, want % x", i, len(want), got[i:min(i+24, len(got))], want[i:min(i+24, len(want))])
}

var edges = []uint32{
	0, 1, 0x3FFFFF, 0x400000, 0x7FFFFF, 0x800000, 0x33000000, 0x33000001, 0x387FE000, 0x3F808000, 0x3F818000,
	0x3FB504F3, 0x3FB504F4, 0x3FC00000, 0x3FC00001, 0x3FE00000, 0x3FE00001, 0x477FEFFF, 0x477FF000, 0x7F7F8000, 0x7F7FFFFF,
}

// randomValues fills a buffer with runs of different kinds, so that groups
// meet ties, subnormals, overflow and NaN as well as ordinary values.
func randomValues(r *rand.Rand, b []byte, dtype format.DType) {
	n := len(b) / dtype.Size()
	finite := r.IntN(3) > 0 // Else few long groups would be free of NaN.
	for i := 0; i < n; {
		kind, exponent := r.IntN(8), uint32(r.IntN(250))
		for end := min(n, i+1+r.IntN(1<<r.IntN(12))); i < end; i++ {
			bits := r.Uint32()
			switch kind {
			case 0: // Any bits.
			case 1: // Near each other, with few bits of mantissa: ties.
				bits = bits&0x81F80000 + exponent<<23 + uint32(r.IntN(3)-1)*(bits&1)
			case 2: // Subnormal, or nearly.
				bits = bits&signBit | bits&0x03FFFFFF>>(exponent%8)
			case 3:
				bits = bits&signBit | edges[r.IntN(len(edges))]
			case 4: // Zero, and seldom infinite.
				if bits &= signBit; r.IntN(64) == 0 {
					bits |= infBits
				}
			case 5: // As wide as FP8 reaches.
				bits = bits&0x8FFFFFFF + exponent%224<<23
			default:
				bits = math.Float32bits(float32(r.NormFloat64()))
			}
			if finite && bits&infBits == infBits {
				bits &^= 1 << 23
			}
			switch x := math.Float32frombits(bits); {
			case dtype == format.Float32:
				floatsOf(b)[i] = x
			case kind == 0 && !finite:
				b[2*i], b[2*i+1] = byte(bits), byte(bits>>8)
			case dtype == format.Float16 && finite:
				store(b, dtype, i, max(min(x, 65504), -65504))
			default:
				store(b, dtype, i, x)
			}
		}
	}
}

// arena is memory between two pages that fault when touched.
type arena []byte

func newArena(t testing.TB, size int) arena {
	page := os.Getpagesize()
	size = roundUp(size, page)
	b, err := unix.Mmap(-1, 0, size+2*page, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err == nil {
		t.Cleanup(func() { _ = unix.Munmap(b) })
		err = unix.Mprotect(b[page:page+size], unix.PROT_READ|unix.PROT_WRITE)
	}
	if err != nil {
		t.Fatal(err)
	}
	return b[page : page+size]
}

// hold copies b against the arena's start or its end, which leaves b at any alignment.
func (a arena) hold(b []byte, atEnd bool) []byte {
	if atEnd {
		a = a[len(a)-len(b):]
	}
	copy(a, b)
	return a[:len(b):len(a)]
}

// hostileControl flushes subnormals to zero and rounds toward zero.
var hostileControl = map[string]uint32{"amd64": 0x1F80 | 0x8040 | 0x6000, "arm64": 1<<24 | 1<<19 | 3<<22}[runtime.GOARCH]

// withControl runs f with the floating-point control register set, and
// reports whether f left it so.
func withControl(control uint32, f func()) bool {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	defer setControl(getControl())
	setControl(control)
	before := getControl()
	f()
	return (getControl()^before)&controlMask == 0
}

// checker holds every kernel to the reference, between guard pages.
type checker struct {
	t                      testing.TB
	kernels                []kernel
	data, tensor, residual arena
	runs                   int
}

func newChecker(t testing.TB, bytes int) *checker {
	return &checker{t: t, kernels: available(), data: newArena(t, bytes), tensor: newArena(t, bytes), residual: newArena(t, bytes)}
}

// specified runs the reference on one piece after another.
func specified(c *Job, pieces []format.Piece) {
	at := 0
	for i, p := range pieces {
		if c.Offsets != nil {
			at = c.Offsets[i]
		}
		if !p.Empty() {
			c.reference(p, at)
		}
		at += c.Spec.Size(p.Rows, p.Cols)
	}
}

// twoPasses is what a sum must equal: its terms decoded to float32, and those values encoded.
func twoPasses(c *Job, pieces []format.Piece) {
	sums := make([]float32, extent(pieces))
	decode := Job{Spec: c.Sum.Spec, Decode: true, Data: c.Summands, Offsets: c.SummandOffsets, Tensor: raw.Bytes(sums), Factor: c.Sum.Factor, Terms: c.Sum.Terms}
	if c.Sum.Spec.Kind() == format.MX4 && c.DType == format.Float16 {
		decode.Spec, decode.Data, decode.Offsets = format.Spec{}, asFloat16Terms(c, pieces), nil
	}
	specified(&decode, pieces)
	for i, x := range sums {
		if c.Sum.Limit > 0 {
			sums[i] = canonical(x)
			if math.Abs(float64(x)) >= float64(c.Sum.Limit) {
				sums[i] = x * float32(math.Inf(1))
			}
		}
	}
	encode := *c
	encode.Sum, encode.Tensor, encode.DType = format.Sum{}, raw.Bytes(sums), format.Float32
	specified(&encode, pieces)
}

// asFloat16Terms is the call's MX4 summands in float32, with 65504 for 65536.
func asFloat16Terms(c *Job, pieces []format.Piece) (terms []byte) {
	for term := range c.Sum.Terms {
		values, size := make([]float32, extent(pieces)), c.summandBytes()
		specified(&Job{Spec: c.Sum.Spec, Decode: true, Data: c.Summands[term*size:][:size], Offsets: c.SummandOffsets, Tensor: raw.Bytes(values), Factor: 1, Terms: 1}, pieces)
		for i, x := range values {
			if x == 65536 || x == -65536 {
				values[i] = x / 65536 * 65504
			}
		}
		packed := Job{Data: make([]byte, sizeOf(format.Spec{}, pieces)), Tensor: raw.Bytes(values), Factor: 1, Terms: 1}
		specified(&packed, pieces)
		terms = append(terms, packed.Data...)
	}
	return terms
}

// extent is the length of the shortest tensor that holds the pieces.
func extent(pieces []format.Piece) (values int) {
	for _, p := range pieces {
		values = max(values, p.Offset+max(p.Rows-1, 0)*p.Stride+p.Cols)
	}
	return values
}

// check leaves the reference's result in c.
func (ch *checker) check(c *Job, pieces []format.Piece) {
	ch.t.Helper()
	data, tensor, residual := bytes.Clone(c.Data), bytes.Clone(c.Tensor), bytes.Clone(raw.Bytes(c.Residual))
	if c.sums() {
		twoPasses(c, pieces)
	} else {
		specified(c, pieces)
	}
	ch.runs++
	for _, k := range ch.kernels {
		for _, atEnd := range []bool{false, true} {
			if k.simd == nil && (atEnd || ch.runs%4 > 1) {
				continue // It is slow, and Go checks its bounds.
			}
			got := *c
			got.Data, got.Tensor = ch.data.hold(data, atEnd), ch.tensor.hold(tensor, atEnd)
			if c.sums() {
				got.Summands = ch.tensor.hold(c.Summands, atEnd)
			}
			if c.Residual != nil {
				got.Residual = floatsOf(ch.residual.hold(residual, atEnd))
			}
			control := uint32(defaultControl)
			if atEnd == (ch.runs%2 == 0) {
				control = hostileControl
			}
			if !withControl(control, func() { k.run(&got, pieces) }) {
				ch.t.Fatalf("%s changed the control register", k.name)
			}
			for name, pair := range map[string][2][]byte{
				"data": {got.Data, c.Data}, "tensor": {got.Tensor, c.Tensor}, "residual": {raw.Bytes(got.Residual), raw.Bytes(c.Residual)},
			} {
				if d := firstDifference(pair[0], pair[1]); d != "" {
					ch.t.Fatalf("%s %v decode=%t %v factor=%g terms=%d add=%t sum=%+v residual=%t control=%#x pieces=%v: %s differs %s",
						k.name, c.Spec, c.Decode, c.DType, c.Factor, c.Terms, c.Add, c.Sum, c.Residual != nil, control, pieces, name, d)
				}
			}
		}
	}
}
