package delta

// bitWriter is the end of a string of bits. It is passed by value, so that it stays in registers.
type bitWriter struct {
	at   uint
	last uint // The bits of the unfinished byte.
}

// put appends up to 16 bits, and at least 32 zeros that the next call overwrites.
func (w bitWriter) put(data []byte, number, count uint) bitWriter {
	word := w.last | number<<(w.at%8)
	le.PutUint64(data[w.at/8:], uint64(word))
	return bitWriter{w.at + count, word >> ((w.at%8 + count) & 24)}
}

// bitsAt returns at least 25 bits of a string, from one of them on. Those beyond its end are zeros.
func bitsAt(data []byte, at uint) (number uint) {
	if at/8+4 <= uint(len(data)) {
		return uint(le.Uint32(data[at/8:])) >> (at % 8)
	}
	for i := uint(len(data)); i > at/8; i-- {
		number = number<<8 | uint(data[i-1])
	}
	return number >> (at % 8)
}
