package exchange

import (
	"errors"
	"fmt"
	"hash/fnv"
	"unsafe"

	"github.com/mxcomm/mxcomm/compress"
)

var errOverlap = errors.New("the source and the destination overlap")

// Leg is what travels one way between this rank and one other, or itself.
type Leg struct {
	Codec compress.Codec
	Piece compress.Piece
}

func (l Leg) values() int { return l.Piece.Rows * l.Piece.Cols }

// Bytes is the encoded size of the leg.
func (l Leg) Bytes() int { return l.Codec.Size(l.Piece.Rows, l.Piece.Cols) }

// Pattern says how an Op's legs relate.
type Pattern int

const (
	// Permute: every leg has a piece of its own.
	Permute Pattern = iota
	// Sum: all Recv legs are one piece, which gets their sum in rank order.
	Sum
	// Spread: all Send legs are one piece, which is encoded once.
	Spread
)

// Op is this rank's part in one collective.
type Op struct {
	// Send holds pieces of the source and Recv pieces of the destination, by rank.
	Send, Recv []Leg
	Pattern    Pattern
	// Factor multiplies what is decoded; 0 means 1.
	Factor float32

	name string
	// text holds all that ranks must agree on, and digest stands for it.
	text   string
	digest uint64
	// balance adds up to zero over the ranks if each expects what it is sent.
	balance        uint64
	dstLen, srcLen int
}

// newOp returns an op with no legs; terms, if any, follow its name in the text.
func newOp(name, terms string) *Op {
	text := name
	if terms != "" {
		text += " (" + terms + ")"
	}
	digest := fnv.New64a()
	digest.Write([]byte(text))
	return &Op{name: name, text: text, digest: digest.Sum64()}
}

// Name is the operation, such as "pooled forward".
func (op *Op) Name() string { return op.name }

// Buffer is a tensor in host or device memory.
type Buffer struct {
	Host  []float32 // nil on a device
	Addr  uintptr
	Len   int // in values
	DType compress.DType
}

// HostBuffer describes values.
func HostBuffer(values []float32) Buffer {
	return Buffer{Host: values, Addr: uintptr(unsafe.Pointer(unsafe.SliceData(values))), Len: len(values)}
}

// Slice returns a part of b, in values.
func (b Buffer) Slice(offset, length int) Buffer {
	if b.Host != nil {
		return HostBuffer(b.Host[offset : offset+length])
	}
	return Buffer{Addr: b.at(offset), Len: length, DType: b.DType}
}

func (b Buffer) at(offset int) uintptr {
	if b.DType == compress.Float32 {
		return b.Addr + 4*uintptr(offset)
	}
	return b.Addr + 2*uintptr(offset)
}

// Transfer is an Op with the memory that it works on.
type Transfer struct {
	*Op
	Dst, Src Buffer
	// Residual, when not empty, is float32 error feedback, indexed like Src.
	Residual       Buffer
	ResidualFactor float32
}

// check refuses buffers of the wrong size, and those in which decoding would
// overwrite values that are yet to be encoded.
func (t Transfer) check(rank int) error {
	if t.Src.Len != t.srcLen {
		return fmt.Errorf("the source has %d values, and %s needs %d", t.Src.Len, excerpt(t.text, 0), t.srcLen)
	}
	if t.Dst.Len != t.dstLen {
		return fmt.Errorf("the destination has %d values, and %s needs %d", t.Dst.Len, excerpt(t.text, 0), t.dstLen)
	}
	if !overlap(t.Dst, t.Src) {
		return nil
	}
	if t.Pattern != Permute && t.Dst.DType == t.Src.DType &&
		t.Dst.at(t.Recv[rank].Piece.Offset) == t.Src.at(t.Send[rank].Piece.Offset) {
		return nil
	}
	return errOverlap
}

func overlap(a, b Buffer) bool {
	return a.Len > 0 && b.Len > 0 && a.Addr < b.at(b.Len) && b.Addr < a.at(a.Len)
}
