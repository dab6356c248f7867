package savings

import (
	"bytes"
	"context"
	"fmt"
	"slices"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/codec/delta"
	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/codec/stream"
	"github.com/mxcomm/mxcomm/internal/tool/tensorfile"
)

// Change is what some values cost under the codec delta, for a receiver that has their old ones.
type Change struct {
	Values       int64 `json:"values"`
	Compared     int64 `json:"compared_values"` // The others are sent whole.
	Changed      int64 `json:"changed_values"`  // These are among the compared ones.
	RawBytes     int64 `json:"raw_bytes"`
	EncodedBytes int64 `json:"encoded_bytes"`
}

// Add makes c cover other's values too.
func (c *Change) Add(other Change) {
	c.Values += other.Values
	c.Compared += other.Compared
	c.Changed += other.Changed
	c.RawBytes += other.RawBytes
	c.EncodedBytes += other.EncodedBytes
}

var deltaTypes = map[string]format.DType{"float32": format.Float32, "bfloat16": format.BFloat16, "float16": format.Float16}

// ChangeMeter runs pairs of tensors through delta, in memory that does not depend on them.
type ChangeMeter struct {
	cast     bool
	progress func(values int64)

	floats                                     []float32
	values, sender, receiver, decoded, message []byte
}

// NewChangeMeter returns a ChangeMeter that reports to progress each time it has done
// some values. With cast, it first rounds every floating-point tensor to bfloat16.
func NewChangeMeter(cast bool, progress func(values int64)) *ChangeMeter {
	part := func() []byte { return make([]byte, 4*stream.Part) }
	return &ChangeMeter{
		cast: cast, progress: progress, floats: make([]float32, stream.Part),
		values: part(), sender: part(), receiver: part(), decoded: part(), message: make([]byte, delta.Bound(stream.Part, format.Float32)),
	}
}

// SentType is the type in which a tensor is measured.
func (m *ChangeMeter) SentType(t tensorfile.Tensor) string {
	if m.cast && t.Unreadable == nil {
		return format.BFloat16.String()
	}
	return t.DType
}

// Measure returns the cost of going from old, which may be nil, to t. If t has to be sent whole, it says why.
func (m *ChangeMeter) Measure(ctx context.Context, old *tensorfile.Tensor, t tensorfile.Tensor) (c Change, whole string, err error) {
	c = Change{Values: t.Len(), RawBytes: t.Bytes}
	dtype, readable := deltaTypes[m.SentType(t)]
	if readable {
		c.RawBytes = c.Values * int64(dtype.Size())
	}
	switch {
	case !readable:
		whole = "delta does not read " + t.DType
	case old == nil:
		whole = "it is new"
	case m.SentType(*old) != m.SentType(t):
		whole = "its type was " + old.DType
	case !slices.Equal(old.Shape, t.Shape):
		whole = fmt.Sprintf("its shape was %v", old.Shape)
	}
	if whole != "" {
		c.EncodedBytes = c.RawBytes
		m.progress(c.Values)
		return c, whole, nil
	}

	// A part is whole tiles, so the parts' bytes are those of the longest messages, but for their heads.
	head := int64(delta.Unchanged(0))
	c.Compared, c.EncodedBytes = c.Values, head*((c.Values+delta.MaxValues-1)/delta.MaxValues)
	err = stream.Parts(ctx, c.Values, stream.Part, func(start int64, count int) error {
		size := count * dtype.Size()
		if err := m.read(m.sender[:size], *old, start); err != nil {
			return err
		}
		if err := m.read(m.values[:size], t, start); err != nil {
			return err
		}
		c.Changed += countChanges(m.values[:size], m.sender[:size], dtype)
		length, err := m.roundTrip(size, dtype)
		if err != nil {
			return fmt.Errorf("tensor %q, from value %d on: %w", t.Name, start, err)
		}
		c.EncodedBytes += int64(length) - head
		m.progress(int64(count))
		return nil
	})
	return c, "", err
}

func (m *ChangeMeter) read(dst []byte, t tensorfile.Tensor, offset int64) error {
	if m.SentType(t) == t.DType {
		return t.ReadBitsAt(dst, offset)
	}
	floats := m.floats[:len(dst)/2]
	if err := t.ReadAt(floats, offset); err != nil {
		return err
	}
	return compress.MustParse("bf16").Encode(dst, floats)
}

// roundTrip sends the first size bytes of the values, checks what arrives, and returns the message's length.
func (m *ChangeMeter) roundTrip(size int, dtype format.DType) (length int, err error) {
	values, sender, receiver, decoded := m.values[:size], m.sender[:size], m.receiver[:size], m.decoded[:size]
	copy(receiver, sender)
	length = delta.Encode(m.message, values, sender, dtype)
	if err := delta.Decode(decoded, receiver, m.message[:length], dtype); err != nil {
		return 0, fmt.Errorf("delta refuses its own message: %w", err)
	}
	if !bytes.Equal(decoded, values) {
		return 0, fmt.Errorf("delta's %s kernel gave back other values", delta.Kernel())
	}
	return length, nil
}

// countChanges compares bits, so a NaN can be unchanged, and a zero changes with its sign.
func countChanges(values, base []byte, dtype format.DType) (changes int64) {
	wide := dtype.Size() == 4
	for i := 0; i < len(values); i += dtype.Size() {
		difference := uint32(values[i]^base[i]) | uint32(values[i+1]^base[i+1])
		if wide {
			difference |= uint32(values[i+2]^base[i+2]) | uint32(values[i+3]^base[i+3])
		}
		changes += int64(-difference >> 31) // A branch here would be taken at random.
	}
	return changes
}
