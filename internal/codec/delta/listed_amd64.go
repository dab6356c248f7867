package delta

import "math/bits"

// listedCode is a changed value of a block that lists its changes. Those are too
// few to fill vectors, so the avx2 kernel takes them one at a time.
type listedCode struct {
	position, code uint16
	exponent       uint8
}

// encodeListed builds the body for the marked values. It updates only those in the
// base, so that the other cache lines need not be written back to memory.
func (k *avx2) encodeListed(values, base *block, shift uint) (scale, words int) {
	list, steps, sum := k.list[:0], 0, 0
	for word, marks := range &k.marks {
		for ; marks != 0; marks &= marks - 1 {
			i := 64*word + bits.TrailingZeros64(marks)
			code, e := zigzag(values[i], base[i]), exponent(base[i], shift)
			if code > 2 && e > 0 {
				steps, sum = steps+1, sum+bits.Len16(min(code, 255))+e
			}
			list = append(list, listedCode{position: uint16(i), code: code - 1, exponent: uint8(e)})
			base[i] = values[i]
		}
	}
	scale = scaleOf(steps, sum)

	var w bitWriter
	for _, c := range list {
		w = w.put(k.body[:], uint(c.position), positionBits)
	}
	for i, c := range list {
		width := widthAt(scale, int(c.exponent))
		list[i].code = c.code >> width
		w = w.put(k.body[:], uint(c.code)&(1<<width-1), uint(width))
	}
	escapes := 0
	for _, c := range list {
		zeros := uint(min(c.code, escape))
		if w = w.put(k.body[:], 1<<zeros, zeros+1); zeros == escape {
			k.codes[escapes] = c.code
			escapes++
		}
	}
	words = ceilDiv(int(w.at)+16*escapes, 32)
	for i, high := range k.codes[:escapes] {
		le.PutUint16(k.body[4*words-2*(i+1):], high)
	}
	return scale, words
}
