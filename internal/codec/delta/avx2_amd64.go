package delta

import (
	"math/bits"

	"golang.org/x/sys/cpu"

	"github.com/mxcomm/mxcomm/internal/codec/kernel"
)

// newKernel follows the other codecs' choice. A setting that names no kernel is
// theirs to report, and takes the portable code here.
func newKernel() blockKernel {
	name, _ := kernel.Name()
	if (name == "avx2" || name == "avx512") && cpu.X86.HasBMI2 && cpu.X86.HasPOPCNT {
		return new(avx2)
	}
	return portable{}
}

// avx2 is the kernel for AVX2 and BMI2. Its fields pass a block from one loop of
// assembly to the next. Most have a byte for each value, so that one PEXT or PDEP
// moves the bits of eight codes.
//
// The assembly never sees a message. A body is built in this memory and copied out,
// or copied in and then read, so its loops may overshoot, and another process
// cannot change what has been checked.
type avx2 struct {
	codes      block
	widths     [blockValues]byte
	low        [blockValues]byte
	lowMasks   [blockValues]byte
	unaryMasks [blockValues]byte
	high       [blockValues + slack]byte // In unary when encoding, and as numbers when decoding.
	body       [blockBytes + slack]byte
	marks      [blockValues / 64]uint64 // A bit for each value that has changed, or later for each escape.
	list       [mostListed]listedCode
}

// slack covers the furthest that a loop overshoots, which is readUnary's last turn of four 8-byte stores.
const slack = 64

func (*avx2) name() string { return "avx2" }

func (k *avx2) encode(out []byte, values, base *block, count int, shift uint) (length int, checksum uint64) {
	raceRead(values.bytes())
	raceRead(base.bytes())
	changes, checksum := markChanges(k, values, base)
	if changes == 0 {
		le.PutUint32(out, 0)
		return 4, checksum
	}
	raw := ceilDiv(count, 2)
	var listed, scale, words int
	if changes <= mostListed {
		listed = changes
		scale, words = k.encodeListed(values, base, shift)
	} else {
		scale, words = k.encodeAll(values, base, raw, shift)
	}
	if words >= raw {
		le.PutUint32(out, uint32(raw<<16|rawBlock))
		return 4 + copy(out[4:][:4*raw], values.bytes()), checksum
	}
	le.PutUint32(out, uint32(words<<16|scale<<8|listed))
	return 4 + copy(out[4:][:4*words], k.body[:]), checksum
}

// encodeAll gives every value a code, and updates the base. It builds no body of raw words or more.
func (k *avx2) encodeAll(values, base *block, raw int, shift uint) (scale, words int) {
	scale = scaleOf(makeCodes(k, values, base, shift))
	lowBits := makeWidths(k, base, scale, shift)
	zeros, escapes := makeUnary(k)
	if words = ceilDiv(lowBits+zeros+blockValues+16*escapes, 32); words < raw {
		packBits(k, 0, &k.low[0], &k.lowMasks[0], values)
		packBits(k, lowBits, &k.high[0], &k.unaryMasks[0], base)
		escapeAt := 4 * words
		for word, marks := range &k.marks {
			for ; marks != 0; marks &= marks - 1 {
				i := 64*word + bits.TrailingZeros64(marks)
				escapeAt -= 2
				le.PutUint16(k.body[escapeAt:], k.codes[i]>>(k.widths[i]&mostWidth))
			}
		}
	}
	copy(base[:], values[:])
	return scale, words
}

func (k *avx2) decode(values *block, data []byte, count int, shift uint) (rest []byte, ok bool) {
	listed, scale, body, rest, ok := cutBlock(data, count)
	switch {
	case !ok || len(body) == 0:
		return rest, ok
	case listed == rawBlock:
		copy(values.bytes(), body)
	case listed == 0:
		size := copy(k.body[:], body)
		le.PutUint64(k.body[size:], 0) // The bits beyond a body's end are zeros.
		ok = k.decodeAll(values, size, scale, shift)
	default:
		ok = listed <= mostListed && applyCodes(values, body, listed, scale, shift)
	}
	clear(values[count:])
	return rest, ok
}

// decodeAll applies a body of size bytes in which every value has a code.
func (k *avx2) decodeAll(values *block, size, scale int, shift uint) bool {
	raceWrite(values.bytes())
	lowBits := makeWidths(k, values, scale, shift)
	if lowBits >= 8*size {
		return false
	}
	// The high bits start inside a byte, and the assembly takes whole ones.
	first := k.body[lowBits/8] >> (lowBits % 8)
	le.PutUint64(k.high[:], unary.runs[first])
	if readUnary(k, lowBits/8+1, size, bits.OnesCount8(first), 8-lowBits%8-bits.Len8(first)) < blockValues {
		return false
	}
	unpackLow(k, values)
	if !joinCodes(k) {
		return false
	}
	escapeAt := size
	for word, marks := range &k.marks {
		for ; marks != 0; marks &= marks - 1 {
			if escapeAt -= 2; escapeAt < 0 {
				return false
			}
			i := 64*word + bits.TrailingZeros64(marks)
			k.codes[i] = le.Uint16(k.body[escapeAt:])<<(k.widths[i]&mostWidth) + uint16(k.low[i])
		}
	}
	addCodes(k, values)
	return true
}

// unaryTable is what each byte of unary codes stands for.
type unaryTable struct {
	runs [256]uint64 // The zeros before each of its ones, in a byte for each.
	rest [256]byte   // The zeros after its last one.
}

var unary = func() (table unaryTable) {
	for b := range table.runs {
		for left, i := uint(b), 0; left != 0; i++ {
			zeros := bits.TrailingZeros(left)
			table.runs[b] |= uint64(zeros) << (8 * i)
			left >>= zeros + 1
		}
		table.rest[b] = byte(bits.LeadingZeros8(uint8(b)))
	}
	return table
}()

func (*avx2) deliver(to, values *block) (checksum uint64) {
	raceRead(values.bytes())
	raceWrite(to.bytes())
	return copyAndSum(to, values)
}

func (*avx2) split(high, low *block, values *wideBlock) {
	raceRead(values[:])
	splitPlanes(high, low, values)
}

func (*avx2) join(values *wideBlock, high, low *block) {
	raceWrite(values[:])
	joinPlanes(values, high, low)
}

// markChanges fills marks, and returns their number and the values' checksum.
//
//go:noescape
func markChanges(k *avx2, values, base *block) (changes int, checksum uint64)

// makeCodes fills codes, and low with their low bytes. It returns what scaleOf takes.
//
//go:noescape
func makeCodes(k *avx2, values, base *block, shift uint) (steps, sum int)

// makeWidths fills widths and lowMasks, and returns the sum of the widths.
//
//go:noescape
func makeWidths(k *avx2, base *block, scale int, shift uint) (lowBits int)

// makeUnary fills high, unaryMasks and marks from codes and widths. It counts the unary codes' zeros, and the escapes.
//
//go:noescape
func makeUnary(k *avx2) (zeros, escapes int)

// packBits writes the masked bits of a block of bytes to body from bit at on, and then at
// least 56 zeros. Meanwhile it prefetches the memory that lies ahead of the block near.
//
//go:noescape
func packBits(k *avx2, at int, fields, masks *byte, near *block)

// readUnary adds to high the codes in body from byte at on, until it has a block of them or
// reaches size. High has found codes already, after which came so many zeros. It returns the new count.
//
//go:noescape
func readUnary(k *avx2, at, size, found, zeros int) int

// unpackLow fills low from the start of body, as lowMasks says. It prefetches as packBits does.
//
//go:noescape
func unpackLow(k *avx2, near *block)

// joinCodes fills codes from high and low, and marks the escapes. It reports whether no run of zeros was too long.
//
//go:noescape
func joinCodes(k *avx2) bool

// addCodes moves each value by its code.
//
//go:noescape
func addCodes(k *avx2, values *block)

//go:noescape
func copyAndSum(to, values *block) uint64

//go:noescape
func splitPlanes(high, low *block, values *wideBlock)

//go:noescape
func joinPlanes(values *wideBlock, high, low *block)
