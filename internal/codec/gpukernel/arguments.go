package gpukernel

import (
	"unsafe"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// These mirror src/arguments.h, which describes the fields.

const (
	maxPieces       = 80
	maxSummedPieces = 64
)

type piece struct {
	firstValue, firstByte uint64
	blocks, slots         uint32
	stride, cols          uint32
	rowBytes, rowSlots    uint32
	reciprocal            uint32
	tileSlots             uint16
	vector                uint8
	alignedBytes          bool
}

type summands struct {
	firstByte [maxSummedPieces]uint64
	factor    float32
	dtype     uint32
}

type rotation struct {
	bits            uint32
	gain            float32
	position, level [4]float32
}

type arguments struct {
	values, bytes, residual uint64
	termBytes               uint64
	terms                   uint32
	dtype, packed           uint16
	groupMask, groupShift   uint32
	factor                  float32
	add, verbatim           bool
	rounds                  uint16
	bandShift, count        uint32
	option                  [4]uint32
	wovenRows               uint32
	wovenSlots, wovenStep   uint16
	snapLow, snapTo         uint32
	starts                  [maxPieces]uint16
	pieces                  [maxPieces]piece
}

func (a *arguments) summands() *summands {
	return (*summands)(unsafe.Pointer(&a.pieces[maxSummedPieces]))
}

func (a *arguments) setRotation(r *format.Rotation) {
	*(*rotation)(unsafe.Pointer(&a.pieces[maxPieces-1])) = rotation{uint32(r.Bits), r.Gain(), r.Position, r.Level}
}
