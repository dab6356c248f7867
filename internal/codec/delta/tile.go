package delta

import (
	"sync"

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

// coder takes tiles apart into blocks, and holds the memory for that.
type coder struct {
	dtype        format.DType
	values, base block
}

var coders = sync.Pool{New: func() any { return new(coder) }}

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

// encodeTile writes a tile's body, and returns its length and the checksum of its values.
func (c *coder) encodeTile(body, values, base []byte) (length int, checksum uint64) {
	blocks := 0
	for i := 0; len(c.part(values, i, blockValues)) > 0; i++ {
		from, kept := c.part(values, i, blockValues), c.part(base, i, blockValues)
		for plane := range planes(c.dtype) {
			c.load(&c.values, from, plane)
			c.load(&c.base, kept, plane)
			checksum = checksum*golden + blockChecksum(&c.values)
			length += encodeBlock(body[length:], &c.values, &c.base, len(from)/c.dtype.Size(), exponentShift(c.dtype))
			blocks++
		}
		copy(kept, from)
	}
	if length == 4*blocks { // Every block is only its header.
		length = 0
	}
	return length, checksum
}

// decodeTile returns the checksum of the values that it has written, and whether the body was well formed.
func (c *coder) decodeTile(values, base, body []byte) (checksum uint64, ok bool) {
	changed := len(body) > 0
	for i := 0; len(c.part(values, i, blockValues)) > 0; i++ {
		to, kept := c.part(values, i, blockValues), c.part(base, i, blockValues)
		for plane := range planes(c.dtype) {
			if c.load(&c.values, kept, plane); changed {
				if body, ok = decodeBlock(&c.values, body, len(to)/c.dtype.Size(), exponentShift(c.dtype)); !ok {
					return 0, false
				}
			}
			checksum = checksum*golden + blockChecksum(&c.values)
			c.store(to, &c.values, plane)
		}
		copy(kept, to)
	}
	return checksum, len(body) == 0
}

// load fills a block with one plane of some values, and then with zeros.
func (c *coder) load(b *block, values []byte, plane int) {
	size := c.dtype.Size()
	for i := range len(values) / size {
		b[i] = le.Uint16(values[(i+1)*size-2*(plane+1):])
	}
	clear(b[len(values)/size:])
}

func (c *coder) store(values []byte, b *block, plane int) {
	size := c.dtype.Size()
	for i := range len(values) / size {
		le.PutUint16(values[(i+1)*size-2*(plane+1):], b[i])
	}
}
