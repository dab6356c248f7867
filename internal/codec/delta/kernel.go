package delta

// blockKernel is one implementation of the work on a block. It may hold scratch
// memory, so it serves one call at a time.
type blockKernel interface {
	name() string
	// encode is encodeBlock and the values' checksum. It also turns base into
	// the values, and does not write to a base that equals them.
	encode(out []byte, values, base *block, count int, shift uint) (length int, checksum uint64)
	// decode is decodeBlock, and refuses the same data.
	decode(values *block, data []byte, count int, shift uint) (rest []byte, ok bool)
	// deliver copies a block, and returns its checksum.
	deliver(to, values *block) (checksum uint64)
	split(high, low *block, values *wideBlock)
	join(values *wideBlock, high, low *block)
}

// Kernel names the code that Encode and Decode run: "avx2" or "scalar".
func Kernel() string {
	c := coders.Get().(*coder)
	defer coders.Put(c)
	return c.kernel.name()
}

// portable runs the reference.
type portable struct{}

func (portable) name() string { return "scalar" }

func (portable) encode(out []byte, values, base *block, count int, shift uint) (length int, checksum uint64) {
	if length = encodeBlock(out, values, base, count, shift); length > 4 {
		*base = *values
	}
	return length, blockChecksum(values)
}

func (portable) decode(values *block, data []byte, count int, shift uint) (rest []byte, ok bool) {
	return decodeBlock(values, data, count, shift)
}

func (portable) deliver(to, values *block) (checksum uint64) {
	*to = *values
	return blockChecksum(values)
}

func (portable) split(high, low *block, values *wideBlock) {
	for i := range high {
		value := le.Uint32(values[4*i:])
		high[i], low[i] = uint16(value>>16), uint16(value)
	}
}

func (portable) join(values *wideBlock, high, low *block) {
	for i := range high {
		le.PutUint32(values[4*i:], uint32(high[i])<<16|uint32(low[i]))
	}
}
