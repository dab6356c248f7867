// Package stream encodes and decodes a row too long for memory, part by part,
// with the same result as one call of the codec.
package stream

import (
	"context"
	"fmt"
	"io"
	"math"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/codec/kernel"
	"github.com/mxcomm/mxcomm/internal/raw"
)

// Part is the most values held at once. Every group size divides it.
const Part = 1 << 18

// rowScale is the size of the scale that ends a row of a codec such as int8:row.
const rowScale = 4

// Source is a tensor in C order.
type Source interface {
	ReadAt(dst []float32, offset int64) error
}

// Sink is a tensor being written.
type Sink interface {
	WriteAt(values []float32, offset int64) error
}

// WholeRows reports whether all of a row shares one scale. A part of such a row
// is encoded with the row's Peak after it, which gives it the row's scale.
func WholeRows(c compress.Codec) bool { return format.Spec(c).Group() == 0 }

// Peak is the largest magnitude among n values, or NaN if one of them is.
func Peak(ctx context.Context, src Source, offset, n int64) (float32, error) {
	values := make([]float32, min(n, Part))
	var peak uint32
	err := Parts(ctx, n, Part, func(start int64, count int) error {
		if err := src.ReadAt(values[:count], offset+start); err != nil {
			return err
		}
		for _, v := range values[:count] {
			peak = max(peak, math.Float32bits(v)&math.MaxInt32)
		}
		return nil
	})
	return math.Float32frombits(peak), err
}

// Parts calls do for each run of up to size among n things, until it fails or ctx ends.
func Parts(ctx context.Context, n int64, size int, do func(start int64, count int) error) error {
	for start := int64(0); start < n; start += int64(size) {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if err := do(start, int(min(n-start, int64(size)))); err != nil {
			return err
		}
	}
	return nil
}

// EncodePart is EncodePieces for values that start at index base of their
// tensor, on which a stochastic codec's draws depend.
func EncodePart(c compress.Codec, dst []byte, src []float32, pieces []compress.Piece, base int64) error {
	spec := format.Spec(c)
	if !spec.Stochastic() {
		return c.EncodePieces(dst, compress.Float32s(src), pieces, compress.EncodeOptions{})
	}
	if err := spec.Check(pieces, len(src), len(dst), 1); err != nil {
		return err
	}
	// A draw starts from index*DrawStep plus the key's low half.
	key := spec.Key(0)
	key = key>>32<<32 | uint64(uint32(key)+uint32(base)*format.DrawStep)
	tensor := raw.Bytes(src)
	return kernel.Run(kernel.Job{Spec: spec, Data: dst, Tensor: tensor, Factor: 1, Terms: 1, Key: key}, pieces)
}

// Encode writes n values of src as one row.
func Encode(ctx context.Context, dst io.Writer, src Source, n int64, c compress.Codec) (err error) {
	var peak float32
	if WholeRows(c) {
		if peak, err = Peak(ctx, src, 0, n); err != nil {
			return err
		}
	}
	values, buf := make([]float32, Part+1), make([]byte, c.Size(1, Part+1))
	return Parts(ctx, n, Part, func(start int64, count int) error {
		part := values[:count]
		if err := src.ReadAt(part, start); err != nil {
			return err
		}
		if WholeRows(c) {
			part = append(part, peak)
		}
		data, row := buf[:c.Size(1, len(part))], []compress.Piece{{Rows: 1, Cols: len(part)}}
		if err := EncodePart(c, data, part, row, start); err != nil {
			return err
		}
		if WholeRows(c) {
			scale := data[len(data)-rowScale:]
			if data = data[:count]; start+int64(count) == n {
				data = append(data, scale...)
			}
		}
		_, err := dst.Write(data)
		return err
	})
}

// Count is the number of values, fill included, in a row of this many bytes.
func Count(c compress.Codec, size int64) (int64, error) {
	if WholeRows(c) {
		if size > 0 && size <= rowScale {
			return 0, fmt.Errorf("truncated or not %v: %d bytes hold no value and scale", c, size)
		}
		return max(size-rowScale, 0), nil
	}
	group := format.Spec(c).Group()
	groupBytes := int64(c.Size(1, group))
	for tail := group - 1; tail >= 0; tail-- { // A rotated row may end in shorter groups.
		if int64(c.Size(1, tail)) == size%groupBytes {
			return size/groupBytes*int64(group) + int64(tail), nil
		}
	}
	return 0, fmt.Errorf("truncated or not %v: %d bytes are no whole number of %d-byte groups", c, size, groupBytes)
}

// Decode reads one row of n values.
func Decode(ctx context.Context, dst Sink, src io.ReaderAt, n int64, c compress.Codec) error {
	read := func(data []byte, offset int64) error {
		if _, err := io.ReadFull(io.NewSectionReader(src, offset, int64(len(data))), data); err != nil {
			return fmt.Errorf("reading %d bytes at %d: %w", len(data), offset, err)
		}
		return nil
	}
	values, buf := make([]float32, Part), make([]byte, c.Size(1, Part))
	return Parts(ctx, n, Part, func(start int64, count int) (err error) {
		data := buf[:c.Size(1, count)]
		if !WholeRows(c) {
			err = read(data, int64(c.Size(1, int(start))))
		} else if err = read(data[:count], start); err == nil {
			err = read(data[count:], n)
		}
		if err != nil {
			return err
		}
		if err := c.Decode(values[:count], data); err != nil {
			return err
		}
		return dst.WriteAt(values[:count], start)
	})
}
