package gpucodec

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"unsafe"

	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/codec/gpukernel"
	"github.com/mxcomm/mxcomm/internal/codec/kernel"
)

// trial encodes and decodes random values on the device and on the CPU.
type trial struct {
	spec   format.Spec
	dtype  format.DType
	pieces []format.Piece
	values int    // in the tensor
	skew   [4]int // bytes off alignment: the tensor, the residual, the encoded bytes and the summands
	gap    int    // if not 0, the pieces' bytes lie in reverse order, this far apart

	// multiprocessors, if not 0, replaces the device's number. With 1, small
	// pieces get the kernels that large ones do.
	multiprocessors int

	feedback float32    // the residual's factor, or 0 for no residual
	sum      format.Sum // what to encode instead of the tensor

	// Of decoding. With a gap there is one term.
	factor        float32 // 0 means 1
	terms         int     // 0 means 1
	add, saturate bool
}

// region is a buffer's place in a trial's memory.
type region struct{ at, size int }

func (r region) in(memory []byte) []byte { return memory[r.at:][:r.size] }

// layout puts all of a trial's buffers in one memory, so that one comparison
// also finds bytes that should not have been written.
type layout struct {
	tensor, residual, data, summands, scratch region
	offsets                                   []int
	compared, size                            int // the scratch memory lies beyond what is compared
}

func (t trial) layout() (l layout) {
	values, size, summed := 0, 0, 0
	for _, p := range t.pieces {
		values += p.Rows * p.Cols
		size += t.spec.Size(p.Rows, p.Cols) + t.gap
		summed += t.sum.Spec.Size(p.Rows, p.Cols)
	}
	if t.gap != 0 {
		at := size
		for _, p := range t.pieces {
			at -= t.spec.Size(p.Rows, p.Cols) + t.gap
			l.offsets = append(l.offsets, at)
		}
	}
	place := func(size, skew int) region {
		r := region{l.size&^15 + 32 + skew, size}
		l.size = r.at + size
		return r
	}
	l.tensor, l.residual = place(t.values*t.dtype.Size(), t.skew[0]), place(t.values*4, t.skew[1])
	l.data, l.summands = place(max(t.terms, 1)*size, t.skew[2]), place(t.sum.Terms*summed, t.skew[3])
	l.compared = place(0, 0).at
	if t.sum.Terms > 0 {
		l.scratch = place(gpukernel.ScratchBytes(t.spec, t.sum.Spec, values), t.skew[1])
	}
	return l
}

// fill makes the memory that a trial starts with. Its encoded bytes are noise,
// which later terms keep: it has every code and scale.
func (t trial) fill(l layout, random *rand.Rand) ([]byte, error) {
	memory := make([]byte, l.compared)
	for i := range memory {
		memory[i] = byte(random.Uint32())
	}
	floats := floatsOf(l.residual.in(memory))
	convert := func(c kernel.Job, pieces []format.Piece) error {
		c.Factor, c.Terms = 1, 1
		return kernel.Run(c, pieces)
	}
	fillAwkward(floats, random)
	err := convert(kernel.Job{Decode: true, Data: l.residual.in(memory), Tensor: l.tensor.in(memory), DType: t.dtype},
		[]format.Piece{{Rows: 1, Cols: t.values}})
	// A sum of many awkward terms would nearly always be NaN, or one term alone.
	fillTerms := func(spec format.Spec, data []byte, terms int) {
		for term := range terms {
			if fillOrdinary(floats, random); term == terms/2 {
				fillAwkward(floats[:len(floats)/2], random)
			}
			size := len(data) / terms
			err = errors.Join(err, convert(kernel.Job{Spec: spec, Data: data[term*size:][:size], Tensor: l.residual.in(memory)}, t.pieces))
		}
	}
	fillTerms(t.sum.Spec, l.summands.in(memory), t.sum.Terms)
	if t.terms > 3 {
		fillTerms(t.spec, l.data.in(memory), t.terms)
	}
	fillAwkward(floats, random)
	return memory, err
}

// run uses size bytes of device memory from an address on.
func (t trial) run(d *Device, m *module, address uintptr, size int, random *rand.Rand) error {
	l := t.layout()
	if size < l.size {
		return fmt.Errorf("the trial needs %d bytes, and has %d", l.size, size)
	}
	want, err := t.fill(l, random)
	if err != nil {
		return err
	}
	got := bytes.Clone(want)
	defer runtime.KeepAlive(got)
	if err := d.context.Upload(d.stream, address, got); err != nil {
		return err
	}
	for _, c := range t.calls(l, want, random.Uint64()) {
		call := l.onDevice(c, address)
		call.Multiprocessors = t.multiprocessors
		err := errors.Join(kernel.Run(c, t.pieces), m.run(uintptr(d.stream), call, t.pieces),
			d.context.Download(d.stream, got, address), d.context.Synchronize(d.stream))
		if err != nil {
			return err
		}
		if !bytes.Equal(got, want) {
			i := 0
			for got[i] == want[i] {
				i++
			}
			return fmt.Errorf("%s gave %#02x where the CPU gives %#02x, at byte %d (values start at %d, residuals at %d, codes at %d)",
				map[bool]string{false: "encoding", true: "decoding"}[c.Decode], got[i], want[i], i, l.tensor.at, l.residual.at, l.data.at)
		}
	}
	return nil
}

// calls is the trial's encoding and decoding, on the CPU.
func (t trial) calls(l layout, memory []byte, key uint64) [2]kernel.Job {
	encode := kernel.Job{
		Spec: t.spec, Data: l.data.in(memory), Tensor: l.tensor.in(memory), DType: t.dtype, Factor: 1, Terms: 1, Offsets: l.offsets,
	}
	decode := encode
	decode.Decode, decode.Terms, decode.Add, decode.Saturate = true, max(t.terms, 1), t.add, t.saturate
	if math.Float32bits(t.factor) != 0 {
		decode.Factor = t.factor
	}
	encode.Key = key
	if t.feedback != 0 {
		encode.Residual, encode.Factor = floatsOf(l.residual.in(memory)), t.feedback
	}
	if t.sum.Terms > 0 {
		encode.Tensor, encode.Sum, encode.Summands = nil, t.sum, l.summands.in(memory)
	}
	return [...]kernel.Job{encode, decode}
}

// onDevice is the same call on the memory at a device address.
func (l layout) onDevice(c kernel.Job, address uintptr) gpukernel.Job {
	at := func(r region, used bool) uintptr {
		if !used {
			return 0
		}
		return address + uintptr(r.at)
	}
	return gpukernel.Job{
		Spec: c.Spec, Decode: c.Decode, DType: c.DType, Factor: c.Factor, Terms: c.Terms, TermBytes: len(c.Data) / c.Terms,
		Add: c.Add, Saturate: c.Saturate, Key: c.Key, Offsets: c.Offsets, Sum: c.Sum,
		Bytes: at(l.data, true), Values: at(l.tensor, c.Tensor != nil), Residual: at(l.residual, c.Residual != nil),
		Summands: at(l.summands, c.Summands != nil), Scratch: at(l.scratch, l.scratch.size > 0),
	}
}

func floatsOf(b []byte) []float32 {
	return unsafe.Slice((*float32)(unsafe.Pointer(unsafe.SliceData(b))), len(b)/4)
}

// fillOrdinary writes values from 2^-8 to 2^8 in magnitude, whose sums depend on their order.
func fillOrdinary(values []float32, random *rand.Rand) {
	for i := range values {
		values[i] = math.Float32frombits(random.Uint32()&0x87FFFFFF + 119<<23)
	}
}

// fillAwkward writes runs of values that share a range: ordinary, subnormal or
// near the largest, with ties and their neighbours, zeros, and a rare NaN or infinity.
func fillAwkward(values []float32, random *rand.Rand) {
	for len(values) > 0 {
		run := values[:min(len(values), 1+random.IntN(1<<random.IntN(11)))]
		values = values[len(run):]
		top := [...]int{127, 127, 127, 120, 135, 142, 2, 10, 254, random.IntN(255)}[random.IntN(10)]
		spread := 1 << random.IntN(6)
		coarse := random.IntN(3) == 0
		for i := range run {
			bits := random.Uint32()&0x807FFFFF | uint32(max(top-random.IntN(spread), 0))<<23
			if coarse {
				bits = bits&0xFFF80000 + [...]uint32{0, 0, 1, 0x7FFFF}[random.IntN(4)]
			}
			if random.IntN(32) == 0 {
				bits &= 1 << 31
			}
			run[i] = math.Float32frombits(bits)
		}
		if random.IntN(40) == 0 {
			run[0] = math.Float32frombits([...]uint32{0x7F800000, 0xFF800000, 0x7FC00000, 0xFF800001}[random.IntN(4)])
		}
	}
}
