package tensorfile

import (
	"archive/zip"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"sync"

	"github.com/x448/float16"
)

// Tensor is one array of a File.
type Tensor struct {
	Name  string // for .npy and .f32, the file's name without its suffix
	Shape []int  // empty for a scalar
	DType string // as stored: "float16", "bfloat16", "float32", "float64", "int64"...
	Bytes int64  // of the values as stored, before any zip compression
	// Unreadable says why ReadAt fails, as for integers; it is nil for floats.
	Unreadable error
	// Nameless is set for .npy and .f32, where Name says nothing of the tensor.
	Nameless bool

	file    *File
	index   int
	element element
	start   int64     // of the values, in the file or the member
	member  *zip.File // set inside a .npz
	fortran bool
}

// Len is the number of values.
func (t Tensor) Len() int64 {
	n, _ := count(t.Shape)
	return n
}

// ReadAt fills dst with the values from offset on, counted in C order. float64
// is rounded to float32, and a value beyond its range is an error.
//
// The first read of a compressed or Fortran-order tensor unpacks it into the
// temporary directory. A File keeps one such copy, so finish with one tensor
// before reading the next.
func (t Tensor) ReadAt(dst []float32, offset int64) error {
	return t.read(len(dst), offset, func(v values) error { return v.read(dst, offset) })
}

// ReadBitsAt is ReadAt for a float16, bfloat16 or float32 tensor in its own type.
// It fills dst with little-endian values, and keeps every bit, those of NaN too.
func (t Tensor) ReadBitsAt(dst []byte, offset int64) error {
	size := t.element.size()
	if t.Unreadable == nil && (t.element.kind == float64Kind || len(dst)%size != 0) {
		return t.wrap(fmt.Errorf("cannot read %d bytes of %s as stored", len(dst), t.DType))
	}
	return t.read(len(dst)/size, offset, func(v values) error { return v.readBits(dst, offset) })
}

// read checks a range of values, and hands take the run in which they lie in C order.
func (t Tensor) read(count int, offset int64, take func(values) error) error {
	switch {
	case t.Unreadable != nil:
		return t.wrap(t.Unreadable)
	case offset < 0 || offset > t.Len()-int64(count):
		return t.wrap(fmt.Errorf("cannot read %d values at %d of %d", count, offset, t.Len()))
	case count == 0:
		return nil
	case t.member != nil || t.fortran:
		return t.wrap(t.file.stage.read(t, take))
	}
	return t.wrap(take(values{t.file.file, t.start, t.element}))
}

func (t Tensor) wrap(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: tensor %q: %w", t.file.path, t.Name, err)
}

func notFloat(dtype string) error {
	return fmt.Errorf("its type is %s, not float16, bfloat16, float32 or float64", dtype)
}

const (
	maxDims   = 64      // NumPy's limit
	maxValues = 1 << 56 // so that no count of bytes or bits overflows
)

// count multiplies out a shape.
func count(shape []int) (int64, error) {
	if len(shape) > maxDims {
		return 0, fmt.Errorf("the shape has %d dimensions; the limit is %d", len(shape), maxDims)
	}
	n := int64(1)
	for _, d := range shape {
		if d < 0 {
			return 0, fmt.Errorf("the shape %v has a negative dimension", shape)
		}
		if int64(d) > maxValues/n {
			return 0, fmt.Errorf("the shape %v claims more values than a file can hold", shape)
		}
		n *= int64(max(d, 1))
	}
	if slices.Contains(shape, 0) {
		return 0, nil
	}
	return n, nil
}

type kind uint8

const (
	float32Kind kind = iota
	float64Kind
	float16Kind
	bfloat16Kind
)

var kinds = map[string]kind{"float32": float32Kind, "float64": float64Kind, "float16": float16Kind, "bfloat16": bfloat16Kind}

// element is how one value is stored. The zero element is little-endian float32.
type element struct {
	kind      kind
	bigEndian bool
}

func (e element) size() int {
	return [...]int{float32Kind: 4, float64Kind: 8, float16Kind: 2, bfloat16Kind: 2}[e.kind]
}

// convert takes little-endian values.
func (e element) convert(dst []float32, src []byte) error {
	switch e.kind {
	case float32Kind:
		for i := range dst {
			dst[i] = math.Float32frombits(binary.LittleEndian.Uint32(src[4*i:]))
		}
	case bfloat16Kind:
		for i := range dst {
			dst[i] = math.Float32frombits(uint32(binary.LittleEndian.Uint16(src[2*i:])) << 16)
		}
	case float16Kind:
		for i := range dst {
			dst[i] = float16.Frombits(binary.LittleEndian.Uint16(src[2*i:])).Float32()
		}
	case float64Kind:
		for i := range dst {
			v := math.Float64frombits(binary.LittleEndian.Uint64(src[8*i:]))
			dst[i] = float32(v)
			if math.IsInf(float64(dst[i]), 0) && !math.IsInf(v, 0) {
				return fmt.Errorf("the value %g is beyond the range of float32, which the codecs take", v)
			}
		}
	}
	return nil
}

// values is a run of stored values.
type values struct {
	r       io.ReaderAt
	start   int64
	element element
}

const scratchBytes = 256 << 10 // stays in a core's cache

var scratch = sync.Pool{New: func() any { return new([scratchBytes]byte) }}

func (v values) read(dst []float32, offset int64) error {
	buf := scratch.Get().(*[scratchBytes]byte)
	defer scratch.Put(buf)
	size := v.element.size()
	for part := range slices.Chunk(dst, scratchBytes/size) {
		raw := buf[:len(part)*size]
		if err := v.readBits(raw, offset); err != nil {
			return err
		}
		if err := v.element.convert(part, raw); err != nil {
			return err
		}
		offset += int64(len(part))
	}
	return nil
}

// readBits fills dst with little-endian values.
func (v values) readBits(dst []byte, offset int64) error {
	size := v.element.size()
	if n, err := v.r.ReadAt(dst, v.start+offset*int64(size)); n < len(dst) {
		if errors.Is(err, io.EOF) {
			return errors.New("the file was truncated while it was being read")
		}
		return err
	}
	if v.element.bigEndian {
		for value := range slices.Chunk(dst, size) {
			slices.Reverse(value)
		}
	}
	return nil
}

// writeFloats stores src as little-endian float32 at a position in bytes.
func writeFloats(w io.WriterAt, src []float32, position int64) error {
	buf := scratch.Get().(*[scratchBytes]byte)
	defer scratch.Put(buf)
	for part := range slices.Chunk(src, scratchBytes/4) {
		for i, v := range part {
			binary.LittleEndian.PutUint32(buf[4*i:], math.Float32bits(v))
		}
		if _, err := w.WriteAt(buf[:4*len(part)], position); err != nil {
			return err
		}
		position += 4 * int64(len(part))
	}
	return nil
}
