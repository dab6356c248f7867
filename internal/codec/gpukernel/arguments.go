package gpukernel

// These mirror src/arguments.h, which describes the fields.

const maxPieces = 80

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

type arguments struct {
	values, bytes, residual uint64
	termBytes               uint64
	terms, dtype            uint32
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
