package delta

import (
	"math/bits"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// A block is a header word and the words that it counts. The header's bits are
//
//	 0 to  7  how many values are listed: 0 if all have a code, or rawBlock
//	 8 to 15  the scale
//	16 to 31  how many words follow; with none the header is 0, and nothing has changed
//
// A raw block's words are its values. Otherwise they hold, from each word's lowest bit on,
//
//	positions  10 bits for each listed value, in rising order
//	low bits   those of each code that its width covers
//	high bits  of each code in unary: so many zeros and a one, or seven zeros and a one for an escape
//
// then zeros, and the escapes' high bits as 16-bit numbers, of which the first is the block's last.
//
// A value's code is the zigzagged difference of its bits and its base's, less one if
// it is listed. A step of training moves all weights about equally far, which for
// small weights is more units. So a code's width is the scale less its base's exponent.
const (
	blockValues  = format.DeltaBlock
	positionBits = 10
	// mostListed is the number of changes beyond which a code for every value is shorter.
	mostListed = 96
	rawBlock   = 255
	// With these two, a code's low bits and its high bits each fit a byte.
	mostWidth, escape = 7, 7
)

// block is one plane of up to blockValues values, filled with zeros. Those have codes like any other.
type block [blockValues]uint16

const golden = 0x9E3779B97F4A7C15

// keys weigh the words of a block in its checksum. They are odd, so a change in one word always shows.
var keys = func() (keys [blockValues / 2]uint32) {
	for i := range keys {
		x := uint32(i+1) * 0x9E3779B9
		keys[i] = (x^x>>16)*0x85EBCA6B | 1
	}
	return keys
}()

func blockChecksum(b *block) (sum uint64) {
	for i, key := range keys {
		sum += uint64(uint32(b[2*i])|uint32(b[2*i+1])<<16) * uint64(key)
	}
	return sum
}

func zigzag(value, base uint16) uint16 {
	d := int16(value - base)
	return uint16(d<<1 ^ d>>15)
}

func unzigzag(code, base uint16) uint16 { return base + (code>>1 ^ -(code & 1)) }

func exponent(base uint16, shift uint) int { return int(base & 0x7FFF >> (shift % 16)) }

// width is the number of a code's low bits. Zeros are padding or pruned weights, which seldom move.
func width(scale int, base uint16, shift uint) int { return widthAt(scale, exponent(base, shift)) }

func widthAt(scale, exponent int) int {
	if exponent == 0 {
		scale = 0
	}
	return min(max(scale-exponent, 0), mostWidth)
}

// chooseScale takes the mean size of the steps, on a logarithmic scale. A step of
// one unit says little, since a far smaller one can tip a weight over to its neighbour.
func chooseScale(values, base *block, coded []uint16, shift uint) int {
	steps, sum := 0, 0
	for _, i := range coded {
		if code, e := zigzag(values[i], base[i]), exponent(base[i], shift); code > 2 && e > 0 {
			steps, sum = steps+1, sum+bits.Len16(min(code, 255))+e
		}
	}
	return scaleOf(steps, sum)
}

// scaleOf rounds the mean down from five eighths below it, which gave the shortest blocks.
func scaleOf(steps, sum int) int {
	if steps == 0 {
		return 0
	}
	return int(min(uint32(8*sum-5*steps)/uint32(8*steps), 255))
}

// splitCode is a value's code, cut at its width.
type splitCode struct{ position, width, low, high uint16 }

// encodeBlock writes a block of count values, and returns its length in bytes.
func encodeBlock(out []byte, values, base *block, count int, shift uint) int {
	if *values == *base {
		le.PutUint32(out, 0)
		return 4
	}
	var positions [mostListed + 1]uint16
	listed := 0
	for i := 0; i < blockValues && listed <= mostListed; i++ {
		if values[i] != base[i] {
			positions[listed] = uint16(i)
			listed++
		}
	}
	coded := positions[:listed]
	if listed > mostListed {
		coded, listed = everyPosition[:], 0
	}
	scale := chooseScale(values, base, coded, shift)

	var room [blockValues]splitCode
	codes, size := room[:len(coded)], positionBits*listed
	for j, i := range coded {
		code, w := zigzag(values[i], base[i])-uint16(min(listed, 1)), uint16(width(scale, base[i], shift))
		codes[j] = splitCode{i, w, code & (1<<w - 1), code >> w}
		if size += int(w + min(code>>w, escape) + 1); code>>w >= escape {
			size += 16
		}
	}
	words := ceilDiv(size, 32)
	if raw := ceilDiv(count, 2); words >= raw {
		le.PutUint32(out, uint32(raw<<16|rawBlock))
		return 4 + copy(out[4:][:4*raw], values.bytes())
	}
	le.PutUint32(out, uint32(words<<16|scale<<8|listed))
	writeCodes(out[4:][:4*words], codes, listed)
	return 4 + 4*words
}

// writeCodes fills a body of just the right size.
func writeCodes(body []byte, codes []splitCode, listed int) {
	var room [blockBytes + 8]byte // A bitWriter stores beyond its end.
	var w bitWriter
	for _, c := range codes[:listed] {
		w = w.put(room[:], uint(c.position), positionBits)
	}
	for _, c := range codes {
		w = w.put(room[:], uint(c.low), uint(c.width))
	}
	for _, c := range codes {
		zeros := uint(min(c.high, escape))
		w = w.put(room[:], 1<<zeros, zeros+1)
	}
	escapeAt := copy(body, room[:])
	for _, c := range codes {
		if c.high >= escape {
			escapeAt -= 2
			le.PutUint16(body[escapeAt:], c.high)
		}
	}
}

// decodeBlock turns a base into the values of the block with which data starts, and returns the
// rest of data. It refuses what would take it out of bounds, and leaves other damage to the checksum.
func decodeBlock(values *block, data []byte, count int, shift uint) (rest []byte, ok bool) {
	listed, scale, body, rest, ok := cutBlock(data, count)
	switch {
	case !ok || len(body) == 0:
		return rest, ok
	case listed == rawBlock:
		copy(values.bytes(), body)
	default:
		ok = listed <= mostListed && applyCodes(values, body, listed, scale, shift)
	}
	clear(values[count:]) // The checksum then covers just what is stored.
	return rest, ok
}

// cutBlock reads the header with which data starts. It reads it once, since another process may change it.
func cutBlock(data []byte, count int) (listed, scale int, body, rest []byte, ok bool) {
	if len(data) < 4 {
		return 0, 0, nil, nil, false
	}
	header := int(le.Uint32(data))
	words := header >> 16 & 0xFFFF
	if words > ceilDiv(count, 2) || 4*words > len(data)-4 {
		return 0, 0, nil, nil, false
	}
	return header & 0xFF, header >> 8 & 0xFF, data[4:][:4*words], data[4+4*words:], true
}

func applyCodes(values *block, body []byte, listed, scale int, shift uint) bool {
	coded := everyPosition[:]
	if listed > 0 {
		coded = make([]uint16, listed, mostListed)
		for i := range coded {
			coded[i] = uint16(bitsAt(body, uint(positionBits*i)) % blockValues)
		}
	}
	low := uint(positionBits * listed)
	high, escapeAt := low, len(body)
	for _, i := range coded {
		high += uint(width(scale, values[i], shift))
	}
	for _, i := range coded {
		zeros := uint(bits.TrailingZeros(bitsAt(body, high)))
		if high += zeros + 1; zeros > escape || zeros == escape && escapeAt == 0 {
			return false
		}
		if zeros == escape {
			escapeAt -= 2
			zeros = uint(le.Uint16(body[escapeAt:]))
		}
		w := uint(width(scale, values[i], shift))
		code := zeros<<w + bitsAt(body, low)&(1<<w-1) + uint(min(listed, 1))
		values[i], low = unzigzag(uint16(code), values[i]), low+w
	}
	return true
}

var everyPosition = func() (positions block) {
	for i := range positions {
		positions[i] = uint16(i)
	}
	return positions
}()
