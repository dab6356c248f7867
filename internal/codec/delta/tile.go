package delta

import (
	"sync"
	"unsafe"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// planes is how many blocks of 16-bit values a block of a type makes. The high
// halves of float32 values are bfloat16 values, and the low halves follow them.
func planes(t format.DType) int { return t.Size() / 2 }

// exponentShift is where the exponent starts in a plane's values.
func exponentShift(t format.DType) uint {
	if t == format.Float16 {
		return 10
	}
	return 7
}

const blockBytes = 2 * blockValues

// wideBlock is a block of float32 values, before it is split into planes.
type wideBlock [2 * blockBytes]byte

// asBlock views the start of some memory as a block. The machine is little-endian, as everywhere in this library.
func asBlock(memory []byte) *block { return (*block)(unsafe.Pointer((*[blockBytes]byte)(memory))) }

func (b *block) bytes() []byte { return (*[blockBytes]byte)(unsafe.Pointer(b))[:] }

// coder takes tiles apart into blocks.
type coder struct {
	kernel blockKernel
	dtype  format.DType
	*staging
}

// staging holds the blocks that a kernel cannot work on where they lie: short ones, and the
// planes of float32. It is allocated apart and has no pointers, which aligns it for vectors.
type staging struct {
	values, base [2]block
	wide         wideBlock
}

var coders = sync.Pool{New: func() any { return &coder{kernel: newKernel(), staging: new(staging)} }}

func newCoder(t format.DType) *coder {
	c := coders.Get().(*coder)
	c.dtype = t
	return c
}

// part returns part i of some memory, of which parts have so many values. It is empty beyond the end.
func (c *coder) part(memory []byte, i, values int) []byte {
	size := values * c.dtype.Size()
	return memory[min(i*size, len(memory)):min((i+1)*size, len(memory))]
}

func (c *coder) tile(memory []byte, i int) []byte { return c.part(memory, i, TileValues) }

// isBlock reports whether a block's part of some memory is a block as it lies.
func (c *coder) isBlock(part []byte) bool { return planes(c.dtype) == 1 && len(part) == blockBytes }

// encodeTile writes a tile's body, and returns its length and the checksum of its values.
func (c *coder) encodeTile(body, values, base []byte) (length int, checksum uint64) {
	blocks := ceilDiv(len(values), blockValues*c.dtype.Size())
	for i := range blocks {
		from, kept := c.part(values, i, blockValues), c.part(base, i, blockValues)
		inPlace, start := c.isBlock(from) && c.isBlock(kept), length
		after, before := c.load(&c.values, from, c.isBlock(from)), c.load(&c.base, kept, inPlace)
		for plane := range after {
			n, sum := c.kernel.encode(body[length:], &after[plane], &before[plane], len(from)/c.dtype.Size(), exponentShift(c.dtype))
			length, checksum = length+n, checksum*golden+sum
		}
		if !inPlace && length-start > 4*len(after) {
			copy(kept, from)
		}
	}
	if length == 4*blocks*planes(c.dtype) { // Every block is only its header.
		length = 0
	}
	return length, checksum
}

// decodeTile returns the checksum of the values that it has written, and whether the body was well formed.
func (c *coder) decodeTile(values, base, body []byte) (checksum uint64, ok bool) {
	changed := len(body) > 0
	for i := range ceilDiv(len(values), blockValues*c.dtype.Size()) {
		to, kept := c.part(values, i, blockValues), c.part(base, i, blockValues)
		inPlace, left := c.isBlock(to) && c.isBlock(kept), len(body)
		blocks, results := c.load(&c.base, kept, inPlace), c.values[:planes(c.dtype)]
		if c.isBlock(to) {
			results = unsafe.Slice(asBlock(to), 1)
		}
		for plane := range blocks {
			if changed {
				if body, ok = c.kernel.decode(&blocks[plane], body, len(to)/c.dtype.Size(), exponentShift(c.dtype)); !ok {
					return 0, false
				}
			}
			checksum = checksum*golden + c.kernel.deliver(&results[plane], &blocks[plane])
		}
		if !c.isBlock(to) {
			c.store(to, results)
		}
		if !inPlace && left-len(body) > 4*len(blocks) {
			copy(kept, to)
		}
	}
	return checksum, len(body) == 0
}

// load returns the planes of up to a block of values. Unless they are taken in place,
// they are copied to room and filled with zeros.
func (c *coder) load(room *[2]block, values []byte, inPlace bool) []block {
	switch {
	case inPlace:
		return unsafe.Slice(asBlock(values), 1)
	case planes(c.dtype) == 1:
		fill(room[0].bytes(), values)
		return room[:1]
	case len(values) < len(c.wide):
		fill(c.wide[:], values)
		values = c.wide[:]
	}
	c.kernel.split(&room[0], &room[1], (*wideBlock)(values))
	return room[:]
}

func fill(room, values []byte) { clear(room[copy(room, values):]) }

func (c *coder) store(values []byte, blocks []block) {
	switch {
	case len(blocks) == 1:
		copy(values, blocks[0].bytes())
	case len(values) == len(c.wide):
		c.kernel.join((*wideBlock)(values), &blocks[0], &blocks[1])
	default:
		c.kernel.join(&c.wide, &blocks[0], &blocks[1])
		copy(values, c.wide[:])
	}
}
