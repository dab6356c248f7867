package main

// vec is a vector of 32-bit lanes: virtual registers, or a constant. Only NEON
// uses the second register. Shuffles stay within quads, the 128-bit parts of a
// vector, unless they say otherwise.
type vec struct {
	regs     [2]int
	constant string
}

// mask is the result of a comparison.
type mask vec

// reg is a general-purpose register.
type reg string

// mem is an address.
type mem struct {
	base   reg
	offset int
}

// op is an operation on two vectors, a and b. Lanes are 32 bits wide unless the name ends in a width.
type op int

const (
	and op = iota
	or
	xor
	add
	sub
	mul
	maximum // Signed.
	minimum // Signed.
	fadd
	fsub
	fmul
	fdiv
	leftBy  // Shifts each lane of a by that of b.
	rightBy // Unsigned.
	add16
	addSat16 // Unsigned, as are the next five.
	subSat16
	subSat8
	max16
	min16
	min8
	evens   // The even lanes of a, then of b.
	odds    // The odd lanes of a, then of b.
	pack8   // The 16-bit lanes of a, then of b, as bytes, which they must fit.
	signs8  // Like pack8, but keeps only each lane's sign.
	lookup8 // The bytes of a at the indices b, or 0 for the index 0x80.
	greater // For compare: signed.
	equal   // For compare.
	fequal  // For compare.
	left    // For shift.
	right   // For shift: unsigned.
	right16 // For shift: unsigned.
	toInt   // For convert: to nearest, ties to even.
	toFloat // For convert.
)

// cell is how memory holds a lane.
type cell int

const (
	f32  cell = iota // All of it.
	bf16             // The high half, not rounded.
	f16              // The float as an IEEE half.
	i8               // The low byte; loads extend its sign.
)

func (c cell) size() int { return [...]int{4, 2, 2, 1}[c] }

// machine is what an instruction set must provide.
type machine interface {
	scalarMachine

	// loadConstant fills a virtual register from the pool.
	loadConstant(r, offset int)

	load(c cell, from mem) vec
	store(c cell, v vec, to mem, stream bool)
	// loadHighHalves is highHalves of two vectors in memory.
	loadHighHalves(from mem) vec
	// spread gives an equal share of the lanes the 32 bits at each address.
	spread(from ...mem) vec
	// spreadQuad gives every quad the 16 bytes at an address.
	spreadQuad(from mem) vec
	storeQuad(v vec, q int, to mem)
	// storeQuads stores each quad step bytes after the one before.
	storeQuads(v vec, to mem, step int)

	assign(to, from vec)
	do(o op, a, b vec) vec
	shift(o op, a vec, bits int) vec
	convert(o op, a vec) vec
	// fma is a*b + c, rounded once.
	fma(a, b, c vec) vec
	// orAnd is a | b&c.
	orAnd(a, b, c vec) vec
	xor3(a, b, c vec) vec
	// highHalves puts the high 16 bits of each lane of a below those of b.
	highHalves(a, b vec) vec

	compare(o op, a, b vec) mask
	pick(m mask, yes, no vec) vec
	// orWhere sets bits of a in the lanes of the mask.
	orWhere(m mask, a, bits vec) vec
	jumpIfZero(a vec, label string)

	// laneOfQuad gives every lane of a quad that quad's lane i.
	laneOfQuad(a vec, i int) vec
	// swapQuads exchanges the quads whose numbers differ in one bit.
	swapQuads(a vec, bit int) vec
	// lookUp is the lanes of a table at the low bits of each index. Only x86 has it.
	lookUp(table, index vec) vec
	// mergeQuads is lane 0 of each quad, then lane 1 of each, and so on.
	mergeQuads(a vec) vec
	// splitQuads is the even quads of a, then of b, and likewise the odd ones.
	splitQuads(a, b vec) (even, odd vec)
	// octets gives lane j the 16 bits that belong to values 8j to 8j+7 of eight
	// vectors. In a, the 16 bits at i in quad q belong to quad q of vector i.
	octets(a vec) vec
	// packNibbles packs the 4-bit codes of eight vectors, in their order. Byte
	// 8j+2k+i of quad q is the code of lane 4q+k of vector 2j+i in a, and of
	// vector 4+2j+i in b.
	packNibbles(a, b vec) vec
	// scaleFP4 multiplies FP4 codes by a scale. Lane i takes its code from
	// nibble i%8 of its own bits. The code of -0 gives +0.
	scaleFP4(codes, scale vec) vec
}

// scalarMachine is what a kernel needs for its loops and addresses.
type scalarMachine interface {
	enter()
	leave()
	// arg loads a 64-bit field of args into a new register.
	arg(field string) reg
	// argLanes gives every lane a 32-bit field of args.
	argLanes(field string) vec
	// raise sets a 32-bit field of args to 1.
	raise(field string)
	addArg(r reg, field string)
	clone(r reg) reg
	set(to, from reg)
	advance(r reg, bytes int)
	// entry is the address of the 32-bit entry of a table that a byte selects.
	entry(table reg, index mem) mem
	copy32(to, from mem)
	// displace is an address plus a register, good until the next scalar operation.
	displace(at mem, by reg) mem
	prefetch(at mem)
	// countDown subtracts from a register, and jumps while it stays positive.
	countDown(r reg, by int, label string)
	jumpIfBelow(a, b reg, label string)
	jump(label string)
}
