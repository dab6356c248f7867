package main

import "fmt"

var fp4Values = [16]float32{0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6}

func mx4Kernels(t target) (list []kernel) {
	for i, group := range []int{8, 16, 32} {
		name, index := fmt.Sprint("MX4G", group), fmt.Sprintf("[%d]", i)
		list = append(list,
			kernel{"encode" + name, "encodeMX4" + index, func(p *program) { encodeMX4(p, group) }},
			kernel{"dither" + name, "ditherMX4" + index, func(p *program) { ditherMX4(p, group) }})
		list = append(list, t.inModes("decode"+name, "decodeMX4"+index, func(p *program, m mode) { decodeMX4(p, group, m) })...)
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

// mx4Block is eight vectors on their way through an encoder. Their codes fill one vector.
type mx4Block struct {
	*program
	src, ahead reg
	group      int
	keys       [4]vec // Of two vectors each, in alternate halves of the lanes.
	signs      [2]vec // Of four vectors each, in the top bits of the bytes.
	scale      vec    // Laid out as peaks describes.
}

func newMX4Block(p *program, group int) *mx4Block {
	return &mx4Block{program: p, src: p.arg("src"), ahead: p.arg("srcAhead"), group: group}
}

func (b *mx4Block) vector(i int) mem { return mem{b.src, 4 * b.lanes * i} }

func (b *mx4Block) encodedSize() int { return 8 * b.lanes / b.group * (b.group/2 + 1) }

// encodeMX4 rounds with integers alone: a key grows with the logarithm, so
// subtracting divides by the scale.
//
// A block is one long chain of dependent instructions. So each turn reads a
// block, and then writes the one before, which has waited in eight vectors at
// args.aux. The first turn writes nonsense, where the second will write.
func encodeMX4(p *program, group int) {
	b, next, waiting := newMX4Block(p, group), p.arg("dst"), p.arg("aux")
	dst := p.clone(next)
	const keysSlot, signsSlot, scaleSlot, originSlot = 0, 4, 6, 7
	slot := func(i int) mem { return mem{waiting, 4 * p.lanes * i} }
	steps := func(i int) vec {
		var origins []mem // One for each two quads, which always share a group.
		for q := 0; q < p.lanes/4; q += 2 {
			origins = append(origins, mem{waiting, slot(originSlot).offset + 16*q + 4*i})
		}
		return p.shift(right16, p.do(subSat16, p.load(f32, slot(keysSlot+i)), p.spread(origins...)), 6)
	}
	// Step 0 has code 0, steps 1 to 5 all have code 1, and a table has room for steps 5 to 20.
	table := p.bytes(func(i int) int { return int("1122233445566777"[i] - '0') })
	half := func(i int) (codes, signs vec) {
		n := p.do(pack8, steps(2*i), steps(2*i+1))
		return p.do(min8, p.do(lookup8, table, p.do(subSat8, n, p.splat8(5))), n), p.load(f32, slot(signsSlot+i))
	}
	p.eachRow(b.src, func() {
		unusual, tiny := b.read()
		p.ifAny(p.do(or, unusual, tiny), func() {
			b.correctScale()
			p.ifAny(tiny, b.liftSubnormals)
		})
		// The key one step below a quarter of the scale, which counts as 3 or more.
		origin := p.do(or, p.shift(left, p.do(subSat16, b.scale, p.splat16(3)), 8), p.splat16(binade-step))
		b.write(dst, half, p.load(f32, slot(scaleSlot)))
		for i, v := range append(b.keys[:], b.signs[0], b.signs[1], b.scale, origin) {
			p.store(f32, v, slot(i), false)
		}
		p.set(dst, next)
		p.advance(next, b.encodedSize())
		p.advance(b.src, 32*p.lanes)
	})
	b.write(dst, half, p.load(f32, slot(scaleSlot)))
}

// ditherMX4 rounds as the parent's mx4Stochastic and format.Draw do. args.aux
// has a seed for each value, to add to args.keyLow.
func ditherMX4(p *program, group int) {
	const drawBits = 22
	b, dst := newMX4Block(p, group), p.arg("dst")
	seeds, keyLow, keyHigh := p.arg("aux"), p.argLanes("keyLow"), p.argLanes("keyHigh")
	p.eachRow(b.src, func() {
		unusual, _ := b.read()
		p.ifAny(unusual, b.correctScale)
		exponents := p.do(subSat16, p.splat16(254), b.scale)
		inverses := [2]vec{p.shift(left, exponents, 23), p.shift(left, p.shift(right, exponents, 16), 23)}
		position := func(i int) vec {
			h := p.do(add, p.load(f32, mem{seeds, 4 * p.lanes * i}), keyLow)
			h = p.do(mul, p.do(xor, h, p.shift(right, h, 16)), p.splat(0x21F0AAAD))
			h = p.do(mul, p.xor3(p.shift(right, h, 15), h, keyHigh), p.splat(0x735A2D97))
			y := p.do(fmul, p.abs(p.load(f32, b.vector(i))), p.laneOfQuad(inverses[i%2], i/2))
			return p.do(add, p.do(maximum, p.do(fadd, y, p.splat(oneBits)), p.do(fadd, y, y)), p.shift(right, h, 32-drawBits))
		}
		pair := func(i int) vec {
			codes := p.shift(right16, p.highHalves(position(2*i), position(2*i+1)), drawBits-16)
			return p.do(subSat16, codes, p.splat16(oneBits>>drawBits))
		}
		b.write(dst, func(i int) (codes, signs vec) {
			return p.do(min8, p.do(pack8, pair(2*i), pair(2*i+1)), p.splat8(7)), b.signs[i]
		}, b.scale)
		p.advance(dst, b.encodedSize())
		p.advance(seeds, 32*p.lanes)
		p.advance(b.src, 32*p.lanes)
	})
}

// read sets the keys, the signs and the scale bytes. The scales need
// correctScale if unusual is not zero, and some can be under 3 with values
// other than zero if tiny is not.
//
// args.scaleAdd carries a key into the next exponent if its mantissa exceeds
// the limit's. If the two are equal, as in about one group of 150, the sum's
// low byte is 255, and the bits past the key decide. Its high byte is 255 for
// NaN, infinity and scales past the largest.
func (b *mx4Block) read() (unusual, tiny vec) {
	for line := 0; line < 32*b.lanes; line += cacheLine {
		b.prefetch(b.displace(mem{b.src, line}, b.ahead))
	}
	for i := range b.signs {
		first, second := b.loadHighHalves(b.vector(4*i)), b.loadHighHalves(b.vector(4*i+2))
		b.signs[i] = b.do(signs8, first, second)
		b.keys[2*i], b.keys[2*i+1] = b.do(add16, first, first), b.do(add16, second, second)
	}
	peak := b.peaks(func(i int) vec { return b.keys[i] })
	sum := b.do(addSat16, peak, b.argLanes("scaleAdd"))
	b.scale = b.do(subSat16, b.shift(right16, sum, 8), b.splat16(2))
	return b.do(subSat8, sum, b.splat8(254)), b.do(min16, peak, b.do(subSat16, b.splat16(5*binade), peak))
}

// peaks is the largest key of each group. The 16 bits at i in quad q are those
// of the group that quad q of vector i belongs to.
func (b *mx4Block) peaks(keys func(i int) vec) vec {
	peak := b.pairs(max16, b.pairs(max16, keys(0), keys(1)), b.pairs(max16, keys(2), keys(3)))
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

// correctScale starts over, with each key's spare bit set if the bits past the key exceed args.limitLow.
func (b *mx4Block) correctScale() {
	peak := b.peaks(func(i int) vec {
		low := b.highHalves(b.shift(left, b.load(f32, b.vector(2*i)), 16), b.shift(left, b.load(f32, b.vector(2*i+1)), 16))
		return b.do(or, b.keys[i], b.do(min16, b.do(subSat16, low, b.argLanes("limitLow")), b.splat16(1)))
	})
	exponent := b.shift(right16, b.do(addSat16, peak, b.argLanes("scaleAdd")), 8)
	scale := b.do(min16, b.do(subSat16, exponent, b.splat16(2)), b.splat16(252))
	nan := b.do(subSat16, b.shift(right16, peak, 8), b.splat16(254)) // 0 or 1
	b.assign(b.scale, b.do(add, scale, b.do(mul, nan, b.splat(0xFF-252))))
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

// write stores a block's groups, given the codes of the magnitudes in each half of it.
func (b *mx4Block) write(dst reg, half func(i int) (codes, signs vec), scale vec) {
	signed := func(codes, signs vec) vec { return b.orAnd(codes, b.shift(right16, signs, 4), b.splat8(8)) }
	data := b.packNibbles(signed(half(0)), signed(half(1)))
	scale = b.octets(scale)
	data = b.pick(b.compare(equal, scale, b.splat(0xFF)), b.splat(0), data)

	// A quad of data takes 17, 18 or 20 bytes with its scales: two stores that
	// overlap. Of the first, only the last four bytes remain.
	dataBytes, size := b.group/2, b.encodedSize()/(b.lanes/4)
	b.storeQuads(b.do(or, b.shift(right, data, 8), b.shift(left, scale, 24)), mem{dst, size - 16}, size)
	if b.group < 32 {
		part := func(v vec, isScale bool) vec {
			return b.do(lookup8, v, b.bytes(func(i int) int {
				group, at := i/(dataBytes+1), i%(dataBytes+1)
				if (at == dataBytes) != isScale {
					return 0x80
				}
				return group*dataBytes + at%dataBytes
			}))
		}
		data = b.do(or, part(data, false), part(scale, true))
	}
	b.storeQuads(data, mem{base: dst}, size)
}

// decodeMX4 decodes blocks of 32 values. args.aux has the value of each scale byte.
func decodeMX4(p *program, group int, m mode) {
	src, dst, scales := p.arg("src"), p.arg("dst"), p.arg("aux")
	srcAhead, dstAhead, factor := p.arg("srcAhead"), p.arg("dstAhead"), p.argLanes("factor")
	groupBytes := group/2 + 1
	p.eachRow(dst, func() {
		p.prefetch(p.displace(mem{base: src}, srcAhead))
		var scale vec
		for first := 0; first < 32; first += p.lanes {
			to := mem{dst, 4 * first}
			if m != streamed && to.offset%cacheLine == 0 {
				p.prefetch(p.displace(to, dstAhead))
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
			// With a finite factor, the only NaN here is the table's canonical one.
			x := p.do(fmul, p.scaleFP4(p.spread(codes...), scale), factor)
			if m == added {
				x = p.final(x, f32, to, m)
			}
			p.store(f32, x, to, m == streamed)
		}
		p.advance(src, 32/group*groupBytes)
		p.advance(dst, 128)
	})
}
