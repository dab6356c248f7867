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

func encodeMX4(p *program, group int, stochastic bool) {
	src, dst, ahead := p.arg("src"), p.arg("dst"), p.arg("srcAhead")
	input := func(i int) vec { return p.load(f32, mem{src, 4 * p.lanes * i}) }
	var dither func(scale vec, input func(int) vec) vec
	if stochastic {
		dither = ditherer(p)
	}
	p.eachRow(src, func() {
		for line := 0; line < 32*p.lanes; line += cacheLine {
			p.prefetch(mem{src, line}, ahead)
		}
		// The top 16 bits of a value decide its code, since ties go away from
		// zero and no midpoint has more than two bits of mantissa.
		var tops [4]vec
		pair := func(i int) vec {
			a, b := input(2*i), input(2*i+1)
			even, odd := p.do(evens, a, b), p.do(odds, a, b)
			if !stochastic {
				tops[i] = p.highHalves(even, odd)
			}
			return p.do(maximum, p.abs(even), p.abs(odd))
		}
		peak := groupPeaks(p, p.quadMax(p.pairMax(pair(0), pair(1)), p.pairMax(pair(2), pair(3))), group)
		scale := p.shift(right, p.do(add, peak, p.argLanes("scaleAdd")), 23)
		scale = p.do(min16, p.do(subSat16, scale, p.splat(2)), p.splat(252))

		var data vec
		if stochastic {
			data = dither(scale, input)
		} else {
			data = nearestCodes(p, peak, scale, tops)
		}
		nan := p.compare(greater, peak, p.splat(maxFinite))
		storeGroups(p, p.pick(nan, p.splat(0), data), p.pick(nan, p.splat(0xFF), scale), dst, group)
		p.advance(src, 32*p.lanes)
	})
}

// groupPeaks turns the largest magnitude of each octet, in the order that
// quadMax leaves, into that of its group, in the order of the octets.
func groupPeaks(p *program, peak vec, group int) vec {
	if p.lanes == 16 {
		peak = p.permute(peak, func(i int) int { return i&8 | i%2*4 | i%8/2 })
	}
	for distance := 4; distance < group/2; distance *= 2 {
		peak = p.do(maximum, peak, p.do(lookup8, peak, p.bytes(func(i int) int { return i ^ distance })))
	}
	return peak
}

// nearestCodes encodes with integers alone. The bits of a float grow with its
// logarithm, so subtracting those of a quarter of the scale divides by it.
func nearestCodes(p *program, peak, scale vec, tops [4]vec) vec {
	const binade, step = 128, 32 // In a float's top 16 bits: a factor of 2, and a quarter of that.
	twice := func(v vec) vec { return p.do(or, v, p.shift(left, v, 16)) }
	signs := [2]vec{p.do(signs8, tops[0], tops[1]), p.do(signs8, tops[2], tops[3])}
	for i := range tops {
		tops[i] = p.do(and, tops[i], p.splat16(0x7FFF))
	}
	// One step below a quarter of the scale. A group of zeros counts as scale 3.
	exponent := twice(p.shift(left, p.do(maximum, scale, p.splat(3)), 7))
	origin := p.do(sub, exponent, p.splat16(2*binade+step))

	// Under scale 3, subnormals can have codes other than 0. Give the three
	// largest binades of them exponents of their own. The test is 0 < peak < 5<<23.
	p.ifAny(p.compare(greater, p.splat(signBit+5<<23-1), p.do(add, peak, p.splat(absMask))), func() {
		for _, top := range tops {
			lifted, doubled := p.do(addSat16, top, p.splat16(3*binade)), top
			for n := 2; n >= 0; n-- {
				doubled = p.do(addSat16, doubled, doubled)
				lifted = p.do(min16, lifted, p.do(addSat16, doubled, p.splat16(uint32(n*binade))))
			}
			p.assign(top, lifted)
		}
		p.assign(origin, p.do(add, twice(p.shift(left, scale, 7)), p.splat16(binade-step)))
	})

	steps := func(i int) vec {
		own := p.permute(origin, func(lane int) int { return ((2*i+lane%4/2)*p.lanes + lane/4*4) / 8 })
		return p.shift(right16, p.do(subSat16, tops[i], own), 5)
	}
	// Step 0 has code 0, steps 1 to 5 all have code 1, and a table has room for steps 5 to 20.
	table := p.bytes(func(i int) int { return int("1122233445566777"[i] - '0') })
	var codes [2]vec
	for i := range codes {
		n := p.do(pack8, steps(2*i), steps(2*i+1))
		codes[i] = withSigns(p, p.do(min8, p.do(lookup8, table, p.do(subSat8, n, p.splat8(5))), n), signs[i])
	}
	return p.packNibbles(codes[0], codes[1])
}

func withSigns(p *program, codes, signs vec) vec {
	return p.orAnd(codes, p.shift(right16, signs, 4), p.splat8(8))
}

// ditherer returns what encodes a block stochastically, as the parent's
// mx4Stochastic and format.Draw do. args.aux has a seed for each value, and
// args.keyLow is added to them.
func ditherer(p *program) func(scale vec, input func(int) vec) vec {
	const drawBits = 22
	seeds, keyLow, keyHigh := p.arg("aux"), p.argLanes("keyLow"), p.argLanes("keyHigh")
	return func(scale vec, input func(int) vec) vec {
		inverse := p.shift(left, p.do(sub, p.splat(254), scale), 23)
		code := func(i int, x vec) vec {
			h := p.do(add, p.load(f32, mem{seeds, 4 * p.lanes * i}), keyLow)
			h = p.do(mul, p.do(xor, h, p.shift(right, h, 16)), p.splat(0x21F0AAAD))
			h = p.do(mul, p.xor3(p.shift(right, h, 15), h, keyHigh), p.splat(0x735A2D97))
			y := p.do(fmul, p.abs(x), p.permute(inverse, func(lane int) int { return (i*p.lanes + lane) / 8 }))
			position := p.do(maximum, p.do(fadd, y, p.splat(oneBits)), p.do(fadd, y, y))
			return p.shift(right, p.do(add, position, p.shift(right, h, 32-drawBits)), drawBits)
		}
		pair := func(i int) (codes, signs vec) {
			a, b := input(2*i), input(2*i+1)
			signs = p.do(signs16, a, b)
			codes = p.do(pack16, code(2*i, a), code(2*i+1, b))
			return p.do(min16, p.do(subSat16, codes, p.splat16(oneBits>>drawBits)), p.splat16(7)), signs
		}
		var codes [2]vec
		for i := range codes {
			a, aSigns := pair(2 * i)
			b, bSigns := pair(2*i + 1)
			codes[i] = withSigns(p, p.do(pack8, a, b), p.do(signs8, aSigns, bSigns))
		}
		p.advance(seeds, 32*p.lanes)
		return p.packNibbles(codes[0], codes[1])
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
