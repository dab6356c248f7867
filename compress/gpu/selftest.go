package gpu

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"unsafe"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/codec/gpukernel"
)

// selfTestBytes is enough device memory for each trial of selfTest.
const selfTestBytes = 256 << 10

// selfTest compares each kernel of a module with the CPU, on each type of
// tensor, with wide and narrow accesses.
func (d *Device) selfTest(id gpukernel.Module, m *module) error {
	random := rand.New(rand.NewPCG(1, 1))
	pieces := []compress.Piece{
		{Offset: 0, Rows: 3, Cols: 600, Stride: 704},
		{Offset: 604, Rows: 3, Cols: 36, Stride: 704},
		{Offset: 641, Rows: 3, Cols: 13, Stride: 704},
	}
	// Those are decoded as one wide row, and these are not. The last is longer
	// than a block holds at once.
	long := append(slices.Clip(pieces), compress.Piece{Offset: 2112, Rows: 1, Cols: 4104})
	for i, name := range id.Samples() {
		for j, dtype := range []compress.DType{compress.Float32, compress.BFloat16, compress.Float16} {
			t := trial{codec: compress.MustParse(name), dtype: dtype, pieces: pieces, values: 2112}
			if j != i%3 {
				t.pieces, t.values = long, 2112+4104
			}
			if j == (i+1)%3 {
				t.feedback, t.skew = 0.5, [3]int{0, 0, 3}
				t.decode = compress.DecodeOptions{Factor: 0.3, Add: true, Terms: 2}
			}
			if err := t.run(d, m, Buffer{d.scratch, selfTestBytes}, random); err != nil {
				return fmt.Errorf("the self-test of %s on %v failed, so this GPU or driver cannot be trusted with it: %w", name, dtype, err)
			}
		}
	}
	return nil
}

// trial encodes and decodes random values on the device and on the CPU.
type trial struct {
	codec    compress.Codec
	dtype    compress.DType
	pieces   []compress.Piece
	values   int     // in the tensor
	feedback float32 // the residual's factor, or 0 for no residual
	decode   compress.DecodeOptions
	skew     [3]int // bytes off alignment: the tensor, the residual and the encoded bytes
}

// run lays everything out in one image of the scratch memory, so that one
// comparison also finds bytes that should not have been written.
func (t trial) run(d *Device, m *module, scratch Buffer, random *rand.Rand) error {
	size := 0
	for _, p := range t.pieces {
		size += t.codec.Size(p.Rows, p.Cols)
	}
	terms := max(t.decode.Terms, 1)
	end := 0
	place := func(length, skew int) (offset int) {
		offset = end&^15 + 32 + skew
		end = offset + length
		return offset
	}
	tensorAt, residualAt := place(t.values*t.dtype.Size(), t.skew[0]), place(t.values*4, t.skew[1])
	bytesAt := place(terms*size, t.skew[2])
	if scratch.Len < end+32 {
		return fmt.Errorf("the trial needs %d bytes, and has %d", end+32, scratch.Len)
	}
	scratch.Len = end + 32

	// The bytes start as noise, which the later terms keep: it has every code and scale.
	want := make([]byte, scratch.Len)
	for i := range want {
		want[i] = byte(random.Uint32())
	}
	host := hostTensor(want[tensorAt:], t.values, t.dtype)
	residual := unsafe.Slice((*float32)(unsafe.Pointer(&want[residualAt])), t.values)
	fillAwkward(residual, random)
	whole := []compress.Piece{{Rows: 1, Cols: t.values}}
	if err := (compress.Codec{}).DecodePieces(host, want[residualAt:][:4*t.values], whole, compress.DecodeOptions{}); err != nil {
		return err
	}
	fillAwkward(residual, random)

	s := Stream(d.stream)
	if err := d.Upload(s, scratch, want); err != nil {
		return err
	}
	got := make([]byte, len(want))
	compare := func(pass string, onCPU error, call gpukernel.Call) error {
		if err := errors.Join(onCPU, m.run(s, call, t.pieces), d.Download(s, got, scratch)); err != nil || bytes.Equal(got, want) {
			return err
		}
		i := 0
		for got[i] == want[i] {
			i++
		}
		return fmt.Errorf("%s gave %#02x where the CPU gives %#02x, at byte %d (values start at %d, residuals at %d, codes at %d)",
			pass, got[i], want[i], i, tensorAt, residualAt, bytesAt)
	}

	tensor := Tensor{scratch.Ptr + uintptr(tensorAt), t.values, t.dtype}
	encoded := Buffer{scratch.Ptr + uintptr(bytesAt), terms * size}
	cpu := compress.EncodeOptions{Step: random.Uint64(), ResidualFactor: t.feedback}
	gpu := EncodeOptions{Step: cpu.Step, ResidualFactor: t.feedback}
	if t.feedback != 0 {
		cpu.Residual, gpu.Residual = residual, scratch.Ptr+uintptr(residualAt)
	}
	err := t.codec.EncodePieces(want[bytesAt:][:size], host, t.pieces, cpu)
	if err := compare("encoding", err, encodeCall(t.codec, encoded, tensor, gpu)); err != nil {
		return err
	}
	err = t.codec.DecodePieces(host, want[bytesAt:][:terms*size], t.pieces, t.decode)
	return compare("decoding", err, decodeCall(t.codec, tensor, encoded, t.decode))
}

func hostTensor(memory []byte, values int, dtype compress.DType) compress.Tensor {
	first := unsafe.Pointer(unsafe.SliceData(memory))
	switch dtype {
	case compress.BFloat16:
		return compress.BFloat16s(unsafe.Slice((*uint16)(first), values))
	case compress.Float16:
		return compress.Float16s(unsafe.Slice((*uint16)(first), values))
	default:
		return compress.Float32s(unsafe.Slice((*float32)(first), values))
	}
}

// fillAwkward writes runs of values that share a range: ordinary, subnormal or
// near the largest, with ties and their neighbours, zeros, and a rare NaN or infinity.
func fillAwkward(values []float32, random *rand.Rand) {
	for len(values) > 0 {
		run := values[:min(len(values), 1+random.IntN(1<<random.IntN(11)))]
		values = values[len(run):]
		top := [...]int{127, 127, 127, 120, 135, 2, 10, 254, random.IntN(255)}[random.IntN(9)]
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
