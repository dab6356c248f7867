package main

import "fmt"

// An MX4 block is eight vectors, so that one vector has a lane for each of its
// octets, the runs of eight values that make up every group.

var fp4Values = [16]float32{0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6}

func mx4Kernels(t target) (list []kernel) {
	for i, group := range []int{8, 16, 32} {
		name, index := fmt.Sprint("MX4G", group), fmt.Sprintf("[%d]", i)
		list = append(list,
			kernel{"encode" + name, "encodeMX4" + index, func(p *program) { encodeMX4(p, group, false) }},
			kernel{"dither" + name, "ditherMX4" + index, func(p *program) { encodeMX4(p, group, true) }})
		list = append(list, t.storing("decode"+name, "decodeMX4"+index, func(p *program, stream bool) {
			decodeMX4(p, group, stream)
		})...)
	}
	return list
}

// A value's key is 16 bits: its exponent, seven bits of mantissa, and a spare
// one. That decides its code, since ties go away from zero and no midpoint has
// more than two bits of mantissa. It nearly always decides the scale too.
const (
	binade = 256        // In a key: a factor of 2.
	step   = binade / 4 // The finest distance between midpoints.
)

// mx4Block is a block on its way through the encoder.
type mx4Block struct {
	*program
	src   reg
	group int
	keys  [4]vec // Of two vectors each, in alternate halves of the lanes.
	scale vec    // 16 bits for each vector and quad, as peaks has them.
}

func encodeMX4(p *program, group int, stochastic bool) {
	b := mx4Block{program: p, src: p.arg("src"), group: group}
	dst, ahead := p.arg("dst"), p.arg("srcAhead")
	codes := b.nearest
	if stochastic {
		codes = b.ditherer()
	}
	p.eachRow(b.src, func() {
		for line := 0; line < 32*p.lanes; line += cacheLine {
			p.prefetch(mem{b.src, line}, ahead)
		}
		var signs [2]vec
		for i := range signs {
			first, second := p.loadHighHalves(b.vector(4*i)), p.loadHighHalves(b.vector(4*i+2))
			signs[i] = p.do(signs8, first, second)
			b.keys[2*i], b.keys[2*i+1] = p.do(add16, first, first), p.do(add16, second, second)
		}
		b.chooseScale(!stochastic)
		half := codes()
		signed := func(i int) vec { return p.orAnd(half(i), p.shift(right16, signs[i], 4), p.splat8(8)) }
		data, scale := p.packNibbles(signed(0), signed(1)), p.octets(b.scale)
		storeGroups(p, p.pick(p.compare(equal, scale, p.splat(0xFF)), p.splat(0), data), scale, dst, group)
		p.advance(b.src, 32*p.lanes)
	})
}

func (b *mx4Block) vector(i int) mem { return mem{b.src, 4 * b.lanes * i} }

// chooseScale sets the scale bytes. args.scaleAdd carries a key into the next
// exponent if its mantissa exceeds the limit's. If they are equal, as in about
// one group of 150, the sum's low byte is 255, and the bits below decide.
func (b *mx4Block) chooseScale(liftSubnormals bool) {
	peak := b.peaks(func(i int) vec { return b.keys[i] })
	sum := b.do(addSat16, peak, b.argLanes("scaleAdd"))
	b.scale = b.do(subSat16, b.shift(right16, sum, 8), b.splat16(2))
	// The high byte is 255 for NaN, infinity and scales past the largest.
	unusual := b.do(subSat8, sum, b.splat8(254))
	// Peaks that are not zero, but whose scale can be under 3.
	tiny := b.do(min16, peak, b.do(subSat16, b.splat16(5*binade), peak))
	if liftSubnormals {
		unusual = b.do(or, unusual, tiny)
	}
	b.ifAny(unusual, func() {
		exact := b.peaks(func(i int) vec {
			low := b.highHalves(b.shift(left, b.load(f32, b.vector(2*i)), 16), b.shift(left, b.load(f32, b.vector(2*i+1)), 16))
			return b.do(or, b.keys[i], b.do(min16, b.do(subSat16, low, b.argLanes("limitLow")), b.splat16(1)))
		})
		exponent := b.shift(right16, b.do(addSat16, exact, b.argLanes("scaleAdd")), 8)
		scale := b.do(min16, b.do(subSat16, exponent, b.splat16(2)), b.splat16(252))
		nan := b.do(subSat16, b.shift(right16, exact, 8), b.splat16(254)) // 0 or 1
		b.assign(b.scale, b.do(add, scale, b.do(mul, nan, b.splat(0xFF-252))))
		if liftSubnormals {
			b.ifAny(tiny, b.liftSubnormals)
		}
	})
}

// liftSubnormals doubles the values of a group once for each step that its
// scale is under 3. After that, every subnormal has code 0.
func (b *mx4Block) liftSubnormals() {
	for n := range uint32(3) {
		lift := b.shift(left, b.do(min16, b.do(subSat16, b.splat16(n+1), b.scale), b.splat16(1)), 8)
		for i, key := range b.keys {
			b.assign(key, b.do(min16, b.do(addSat16, key, key), b.do(addSat16, key, b.laneOfQuad(lift, i))))
		}
	}
}

// peaks is the largest key of each group. The 16 bits at i in quad q are those
// of the group that quad q of vector i belongs to.
func (b *mx4Block) peaks(keys func(i int) vec) vec {
	peak := b.pairMax(max16, b.pairMax(max16, keys(0), keys(1)), b.pairMax(max16, keys(2), keys(3)))
	for bit, span := 0, 4; span < b.group; bit, span = bit+1, 2*span {
		var other vec
		if span < b.lanes {
			other = b.swapQuads(peak, bit)
		} else {
			other = b.do(lookup8, peak, b.bytes(func(i int) int { return i ^ 2*span/b.lanes }))
		}
		peak = b.do(max16, peak, other)
	}
	return peak
}

// nearest returns what rounds the magnitudes of half the block, with integers
// alone. A key grows with the logarithm, so subtracting divides by the scale.
func (b *mx4Block) nearest() func(half int) vec {
	// One step below a quarter of the scale, which counts as 3 or more.
	origin := b.do(or, b.shift(left, b.do(subSat16, b.scale, b.splat16(3)), 8), b.splat16(binade-step))
	steps := func(i int) vec { return b.shift(right16, b.do(subSat16, b.keys[i], b.laneOfQuad(origin, i)), 6) }
	// Step 0 has code 0, steps 1 to 5 all have code 1, and a table has room for steps 5 to 20.
	table := b.bytes(func(i int) int { return int("1122233445566777"[i] - '0') })
	return func(half int) vec {
		n := b.do(pack8, steps(2*half), steps(2*half+1))
		return b.do(min8, b.do(lookup8, table, b.do(subSat8, n, b.splat8(5))), n)
	}
}

// ditherer returns the twin of nearest that follows the parent's mx4Stochastic
// and format.Draw. args.aux has a seed for each value, to add to args.keyLow.
func (b *mx4Block) ditherer() func() func(half int) vec {
	const drawBits = 22
	seeds, keyLow, keyHigh := b.arg("aux"), b.argLanes("keyLow"), b.argLanes("keyHigh")
	return func() func(int) vec {
		exponents := b.do(subSat16, b.splat16(254), b.scale)
		inverses := [2]vec{b.shift(left, exponents, 23), b.shift(left, b.shift(right, exponents, 16), 23)}
		position := func(i int) vec {
			h := b.do(add, b.load(f32, mem{seeds, 4 * b.lanes * (i % 4)}), keyLow)
			h = b.do(mul, b.do(xor, h, b.shift(right, h, 16)), b.splat(0x21F0AAAD))
			h = b.do(mul, b.xor3(b.shift(right, h, 15), h, keyHigh), b.splat(0x735A2D97))
			y := b.do(fmul, b.abs(b.load(f32, b.vector(i))), b.laneOfQuad(inverses[i%2], i/2))
			return b.do(add, b.do(maximum, b.do(fadd, y, b.splat(oneBits)), b.do(fadd, y, y)), b.shift(right, h, 32-drawBits))
		}
		pair := func(i int) vec {
			codes := b.shift(right16, b.highHalves(position(2*i), position(2*i+1)), drawBits-16)
			return b.do(subSat16, codes, b.splat16(oneBits>>drawBits))
		}
		return func(half int) vec {
			codes := b.do(min8, b.do(pack8, pair(2*half), pair(2*half+1)), b.splat8(7))
			b.advance(seeds, 16*b.lanes)
			return codes
		}
	}
}

// storeGroups writes 17, 18 or 20 bytes for each quad of data, as two stores
// that overlap. Of the first, only the last four bytes remain.
func storeGroups(p *program, data, scale vec, dst reg, group int) {
	groupBytes := group/2 + 1
	size := 32 / group * groupBytes
	p.storeQuads(p.do(or, p.shift(right, data, 8), p.shift(left, scale, 24)), mem{dst, size - 16}, size)
	if group < 32 {
		part := func(v vec, isScale bool) vec {
			return p.do(lookup8, v, p.bytes(func(i int) int {
				if (i%groupBytes == group/2) != isScale {
					return 0x80
				}
				return i/groupBytes*group/2 + i%groupBytes%(group/2)
			}))
		}
		data = p.do(or, part(data, false), part(scale, true))
	}
	p.storeQuads(data, mem{base: dst}, size)
	p.advance(dst, size*p.lanes/4)
}

// decodeMX4 decodes blocks of 32 values. args.aux has the value of each scale byte.
func decodeMX4(p *program, group int, stream bool) {
	src, dst, scales := p.arg("src"), p.arg("dst"), p.arg("aux")
	srcAhead, dstAhead := p.arg("srcAhead"), p.arg("dstAhead")
	groupBytes := group/2 + 1
	p.eachRow(dst, func() {
		p.prefetch(mem{base: src}, srcAhead)
		var scale vec
		for first := 0; first < 32; first += p.lanes {
			if !stream && 4*first%cacheLine == 0 {
				p.prefetch(mem{dst, 4 * first}, dstAhead)
			}
			var codes, entries []mem
			for i := first; i < first+p.lanes; i += 8 {
				codes = append(codes, mem{src, i/group*groupBytes + i%group/2})
				if i%group == 0 {
					entries = append(entries, p.entry(scales, mem{src, i/group*groupBytes + group/2}))
				}
			}
			if entries != nil {
				scale = p.spread(entries...)
			}
			p.store(f32, p.scaleFP4(p.spread(codes...), scale), mem{dst, 4 * first}, stream)
		}
		p.advance(src, 32/group*groupBytes)
		p.advance(dst, 128)
	})
}
