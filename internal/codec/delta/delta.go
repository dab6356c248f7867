// Package delta is the lossless codec delta: it sends values as their changes
// from a base, which the sender and its receivers both keep. docs/formats.md
// describes the bytes, and reference.go defines those of a block.
//
// A message is little-endian words of 32 bits: its length in bytes, its number
// of values, an entry for each tile, and then the tiles' bodies. An entry has the
// word of the bodies at which its tile ends, and a 64-bit checksum of the tile's
// values. A body is the tile's blocks, or nothing if no value has changed.
package delta

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// Name is the codec's name.
const Name = format.DeltaName

const (
	// TileValues is how many values share a checksum. Messages and bases are cut only between tiles.
	TileValues = format.DeltaTile
	// MaxValues is the most values in one message.
	MaxValues = 1 << 28
	// LengthBytes is the size of the length with which a message starts.
	LengthBytes = 4

	headBytes, entryBytes = format.DeltaHeadBytes, format.DeltaEntryBytes
)

// Why a message is refused.
var (
	ErrDamaged  = errors.New("its lengths are damaged")
	ErrChecksum = errors.New("its values fail their checksum, so the base differs at the two ends, or the bytes were damaged")
)

var le = binary.LittleEndian

func ceilDiv(a, b int) int { return (a + b - 1) / b }

// Unchanged is the length of a message in which no value has changed. None is shorter.
func Unchanged(values int) int { return format.DeltaUnchanged(values) }

// Bound is room for any message of so many values, in a multiple of 16 bytes.
func Bound(values int, t format.DType) int { return format.DeltaBound(values, t) }

// Length is the length that a message claims. It says nothing of damage.
func Length(message []byte) int { return int(le.Uint32(message)) }

// Encode writes the changes from base to values into message, which has room for
// their Bound, and returns its length. Base then holds the values.
//
// A base may be shorter than the values, if it is whole tiles. Zeros stand in for the rest.
func Encode(message, values, base []byte, t format.DType) int {
	c := newCoder(t)
	defer coders.Put(c)
	return c.encode(message, values, base)
}

func (c *coder) encode(message, values, base []byte) int {
	count := len(values) / c.dtype.Size()
	bodies, end := message[Unchanged(count):], 0
	for i := range ceilDiv(count, TileValues) {
		length, checksum := c.encodeTile(bodies[end:], c.tile(values, i), c.tile(base, i))
		end += length
		entry := message[headBytes+i*entryBytes:]
		le.PutUint32(entry, uint32(end/4))
		le.PutUint64(entry[4:], checksum)
	}
	le.PutUint32(message, uint32(Unchanged(count)+end))
	le.PutUint32(message[4:], uint32(count))
	return Unchanged(count) + end
}

// Decode applies a message to the base with which it was encoded, and leaves the result in
// both base and values. Message may go on beyond its length. After an error, both are undefined.
func Decode(values, base, message []byte, t format.DType) error {
	c := newCoder(t)
	defer coders.Put(c)
	return c.decode(values, base, message)
}

// decode reads each length once, since a message in shared memory may change meanwhile.
func (c *coder) decode(values, base, message []byte) error {
	count := len(values) / c.dtype.Size()
	if len(message) < Unchanged(count) {
		return ErrDamaged
	}
	length := Length(message)
	if length < Unchanged(count) || length > len(message) {
		return ErrDamaged
	}
	if claimed := int(le.Uint32(message[4:])); claimed != count {
		return fmt.Errorf("%w: it has %d values, expected %d", ErrDamaged, claimed, count)
	}
	bodies, start := message[Unchanged(count):length], 0
	for i := range ceilDiv(count, TileValues) {
		entry := message[headBytes+i*entryBytes:]
		end := 4 * int(le.Uint32(entry))
		if end < start || end > len(bodies) {
			return ErrDamaged
		}
		checksum, ok := c.decodeTile(c.tile(values, i), c.tile(base, i), bodies[start:end])
		if !ok {
			return ErrDamaged
		}
		if start = end; checksum != le.Uint64(entry[4:]) {
			return ErrChecksum
		}
	}
	if start != len(bodies) {
		return ErrDamaged
	}
	return nil
}
