package kernel

import (
	"unsafe"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// args is the one argument of all the assembly. Its addresses are integers,
// because a prefetch may point anywhere; the worker keeps the buffers alive.
type args struct {
	dst, src           uintptr
	dstAhead, srcAhead int // Bytes from each access to the line to prefetch.
	rows               int

	// For moves, in bytes: from row to row, and from a row to its last vector.
	dstStride, srcStride int
	dstLast, srcLast     int
	second               int // From the source to a second one.

	// For codecs.
	count       int // Blocks or groups in a row.
	gap         int // Bytes of the tensor between rows.
	width       int // Values in a scaled group, in whole vectors.
	groupBytes  int
	aux, scales uintptr

	// For rotated codecs.
	rotated, tables uintptr // A buffer of transformed values, and the format's rotatedTables.
	step, quarter   int     // Bytes of the codes that a routine moves at once, and of 32 codes.

	factor, maxScale          float32
	keyLow, keyHigh           uint32
	scaleAdd, limitLow        uint32 // For MX4's 16-bit keys, in both halves.
	snapLow, snapHigh, snapTo uint32
	sawNaN                    uint32 // Set by the assembly.
}

// routine is a function in assembly. The file of gen that writes it says what it does.
type routine func(*args)

// mode is how a routine stores its results.
type mode uint8

const (
	cached   mode = iota
	streamed      // Past the cache, to whole aligned cache lines.
	added         // To what is there.
	modes
)

const (
	cacheLine = 64
	minLanes  = 8
	maxLanes  = 16
	dtypes    = format.Float16 + 1
)

// simd is the routines of one instruction set.
type simd struct {
	lanes   int   // float32 values in a vector.
	streams bool  // Whether it has the streamed routines.
	narrow  *simd // For rows and groups shorter than a vector, if lanes > minLanes.
	// narrowMX4 is whether narrow is also the quicker to round MX4 to nearest.
	narrowMX4 bool

	// Moves, by the types of destination and source, of which one is float32.
	multiply                [dtypes][dtypes][modes]routine
	copy                    [added]routine
	feedBack, residue, snap routine

	// By group/16.
	encodeMX4, ditherMX4 [3]routine
	decodeMX4            [3][modes]routine

	peaks, scales routine
	quantize      [format.Kinds]routine
	dequantize    [format.Kinds][modes]routine

	groupPeaks, binades, rotate, gains, rotatedScales, packRotated, packRot4 routine
	// The second of each, where there is one, is quicker for codes of up to four bits.
	quantizeRotated [2]routine
	decodeRotated   [2][modes]routine
}

func address[T any](s []T) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(s))) }

func ceilDiv(n, d int) int { return (n + d - 1) / d }

// roundUp rounds to a multiple of a power of two.
func roundUp(n, unit int) int { return (n + unit - 1) &^ (unit - 1) }
