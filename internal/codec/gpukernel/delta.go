package gpukernel

import (
	"github.com/mxcomm/mxcomm/internal/codec/delta"
	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// Delta is the module of the codec delta. That is no format of package format, so it is not among the ModuleCount.
const Delta = Peer + 1

// DeltaMessage is one message of the codec delta. Values is aligned for its type, and Base and Bytes to 16 bytes.
type DeltaMessage struct {
	Values, Base, Bytes uintptr // The values, their base and the encoded message are all in device memory.
	Count, Based        int     // Of the Count values, Based have a base: whole tiles, or all, or none with Base 0.
	Room                int     // A decode may read so many bytes at Bytes, and refuses a longer message.
	Rank                int     // A decode names this sender in its verdict.
}

// DeltaScratchBytes is the device memory that encoding a message of so many values needs.
func DeltaScratchBytes(values int, t format.DType) int {
	// Scratch memory holds the longest bodies and each tile's length, which takes less than its entry.
	return delta.Bound(values, t)
}

// DeltaVerdictBytes is the size of a verdict: device memory that starts as zeros,
// and whose first word a decode sets if it refuses a message.
const DeltaVerdictBytes = 256

// A verdict's word is the sender's rank above so many bits of cause, as in src/delta/verdict.h.
const causeBits, causeChecksum = 2, 1

// MaxDeltaRank is the greatest rank that a verdict can name.
const MaxDeltaRank = 1<<(32-causeBits) - 1

// DeltaVerdict explains the first word of a verdict. The error is nil if no message was refused.
func DeltaVerdict(word uint32) (rank int, err error) {
	switch {
	case word == 0:
		return 0, nil
	case word%(1<<causeBits) == causeChecksum:
		return int(word >> causeBits), delta.ErrChecksum
	}
	return int(word >> causeBits), delta.ErrDamaged
}
