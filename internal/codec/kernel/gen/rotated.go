package main

import (
	"fmt"
	"math"
	"slices"
)

// The rotated formats share their routines, which follow the parent's
// rotated.go step by step and find a format's constants at args.tables. A group
// is four quarters of 32 values. The same vector of each makes a column.

const (
	rotatedGroup = 128
	quarter      = rotatedGroup / 4

	energyOrigin = 64
	matchOrigin  = 4096
	levelOffset  = 1024
)

// Offsets in the parent's rotatedTables.
const (
	codeBytesAt  = 0
	codeShiftsAt = 64
	lowShiftsAt  = 128
	byCodeAt     = 192
	byPositionAt = 256
	alignAt      = 320
	evenBytesAt  = 336
	oddBytesAt   = 352
	positionAt   = 368
	levelAt      = 384
	gainAt       = 400
	maskAt       = 404
	byteMaskAt   = 408
	byteGapAt    = 412
	gap16At      = 416
	codeGapAt    = 420
)

// The encoder takes a tile of up to 16 groups in several passes. Each has a
// short chain of dependent instructions, so a core overlaps many turns of it.
// Those that work on values leave a vector for each group, and the next makes
// one number of that, for all groups at once.
const tileGroups = 16

// Offsets in the parent's rotatedNotes, which is at args.aux.
const (
	scalesAt = 4 * tileGroups * iota
	peaksAt
	binadesAt
	energiesAt
	gainsAt
	vectorsAt
)

// Two of the encoder's routines share the prefetching, so that memory is never idle.
const linesBeforeQuantize = 3

func rotatedKernels(t target) []kernel {
	list := []kernel{
		{"groupPeaks", "groupPeaks", groupPeaks}, {"binades", "binades", binades}, {"rotate", "rotate", rotate}, {"gains", "gains", gains},
		{"rotatedScales", "rotatedScales", rotatedScales},
		{"packRotated", "packRotated", packRotated}, {"packRot4", "packRot4", packRot4},
	}
	// Codes of up to four bits have few enough levels to look up in a vector.
	for i, name := range []string{"Rotated", "RotatedFew"} {
		index, few := fmt.Sprintf("[%d]", i), i == 1
		if few && t.arch != "amd64" {
			break
		}
		list = append(list, kernel{"quantize" + name, "quantizeRotated" + index, func(p *program) { quantizeRotated(p, few) }})
		list = append(list, t.inModes("decode"+name, "decodeRotated"+index, func(p *program, m mode) { decodeRotated(p, few, m) })...)
	}
	return list
}

func (p *program) float(x float32) vec { return p.splat(math.Float32bits(x)) }

// flips is the sign bits that change in a quarter, from one of its values on.
// In the last quarter, all change once more.
func (p *program) flips(first int) vec {
	return p.table(func(lane int) uint32 {
		if i := first + lane; (i&3 == 3) != (i&28 == 12) {
			return signBit
		}
		return 0
	})
}

// partner exchanges the lanes whose numbers differ in one bit.
func (p *program) partner(x vec, bit int) vec {
	if bit < 2 {
		return p.do(lookup8, x, p.bytes(func(i int) int { return i ^ 4<<bit }))
	}
	return p.swapQuads(x, bit-2)
}

// units takes the sum of the bits of a group's 32 sums to the units that they count.
func (p *program) units(bits vec, origin float32) vec {
	return p.do(sub, bits, p.splat(quarter*math.Float32bits(origin)))
}

func (p *program) butterfly(a, b vec) (sum, difference vec) {
	return p.do(fadd, a, b), p.do(fsub, a, b)
}

// withinVectors takes the stages of the transform that stay within each vector.
func (p *program) withinVectors(x []vec) {
	for bit := 0; 1<<bit < p.lanes; bit++ {
		signs := p.table(func(i int) uint32 { return oneBits | uint32(i>>bit)<<31 })
		for i := range x {
			x[i] = p.fma(x[i], signs, p.partner(x[i], bit))
		}
	}
}

// lastStages loads a quarter, and takes the stages between its vectors.
func (p *program) lastStages(from mem) []vec {
	x := make([]vec, quarter/p.lanes)
	for i := range x {
		x[i] = p.load(f32, mem{from.base, from.offset + 4*p.lanes*i})
	}
	for bit := 1; bit < len(x); bit *= 2 {
		for i := range x {
			if i&bit == 0 {
				x[i], x[i+bit] = p.butterfly(x[i], x[i+bit])
			}
		}
	}
	return x
}

// setting returns a function that gives 32 bits of the tables to every lane:
// from a register with AVX-512, which alone has enough of those.
func (p *program) setting(tables reg, offset int) func() vec {
	if p.lanes < 16 {
		return func() vec { return p.spread(mem{tables, offset}) }
	}
	v := p.spread(mem{tables, offset})
	return func() vec { return v }
}

// cubic returns the polynomial whose coefficients lie at an offset in the
// tables. It takes several vectors in step, which hides each one's latency.
func (p *program) cubic(tables reg, offset int) func(x []vec) []vec {
	var c [4]func() vec
	for i := range c {
		c[i] = p.setting(tables, offset+4*i)
	}
	return func(x []vec) []vec {
		sums := slices.Repeat([]vec{c[3]()}, len(x))
		for power := 2; power >= 0; power-- {
			coefficient := c[power]()
			for i := range x {
				sums[i] = p.fma(sums[i], x[i], coefficient)
			}
		}
		return sums
	}
}

// level returns the function that takes positions to their levels.
func (p *program) level(tables reg) func(x []vec) []vec {
	cubic, mask := p.cubic(tables, levelAt), p.setting(tables, maskAt)
	return func(x []vec) []vec {
		kept := mask()
		x = cubic(each(x, func(v vec) vec { return p.do(and, v, kept) }))
		return each(x, func(v vec) vec { return p.do(fsub, v, p.float(levelOffset)) })
	}
}

// each is f of each vector.
func each(x []vec, f func(vec) vec) (results []vec) {
	for _, v := range x {
		results = append(results, f(v))
	}
	return results
}

// eachGroup is eachRow for a tensor's groups. The body gets the address of the
// group's entry in the first list of notes, and returns the group's vector.
func (p *program) eachGroup(src reg, body func(notes reg) vec) {
	notes, vector := p.arg("aux"), p.arg("aux")
	p.eachRow(src, func() {
		p.store(f32, body(notes), mem{vector, vectorsAt}, false)
		p.advance(src, 4*rotatedGroup)
		p.advance(notes, 4)
		p.advance(vector, 4*p.lanes)
	})
}

// allGroups gives a body the sum or the maximum of each group's vector, a lane
// for each, and the address of those groups' entries in a list of notes.
func (p *program) allGroups(o op, body func(totals vec, list func(at int) mem)) {
	notes := p.arg("aux")
	for first := 0; first < tileGroups; first += p.lanes {
		body(p.totals(o, mem{notes, vectorsAt + 4*p.lanes*first}, p.lanes), func(at int) mem { return mem{notes, at + 4*first} })
	}
}

// groupPeaks leaves each group's largest magnitudes.
func groupPeaks(p *program) {
	src := p.arg("src")
	var largest func(first, n int) vec
	largest = func(first, n int) vec {
		if n == p.lanes {
			return p.abs(p.load(f32, mem{src, 4 * first}))
		}
		return p.do(maximum, largest(first, n/2), largest(first+n/2, n/2))
	}
	p.eachGroup(src, func(reg) vec { return largest(0, rotatedGroup) })
}

// binades notes each group's peak and binade.
func binades(p *program) {
	p.allGroups(maximum, func(peak vec, list func(int) mem) {
		p.store(f32, peak, list(peaksAt), false)
		p.store(f32, p.do(minimum, p.do(maximum, p.do(and, peak, p.splat(infBits)), p.splat(1<<23)), p.splat(253<<23)), list(binadesAt), false)
	})
}

// rotate puts each group at args.rotated, short of lastStages, and leaves its energy's sums.
func rotate(p *program) {
	src, ahead, dst, codes := p.arg("src"), p.arg("srcAhead"), p.arg("rotated"), p.arg("dst")
	p.eachGroup(src, func(notes reg) (energy vec) {
		p.prefetch(mem{base: codes}) // For packRotated, which is too quick to wait for memory.
		p.prefetch(mem{codes, cacheLine})
		p.addArg(codes, "groupBytes")
		for line := range linesBeforeQuantize {
			p.prefetch(p.displace(mem{src, line * cacheLine}, ahead))
		}
		inverse := p.do(sub, p.splat(254<<23), p.spread(mem{notes, binadesAt}))
		// Two columns in step hide each other's latency.
		for pair := 0; pair < quarter; pair += 2 * p.lanes {
			var both []vec
			for _, first := range []int{pair, pair + p.lanes} {
				x, factor, sum := make([]vec, 4), p.do(xor, inverse, p.flips(first)), p.float(energyOrigin)
				for i := range x {
					x[i] = p.do(fmul, p.load(f32, mem{src, 4 * (first + i*quarter)}), factor)
					sum = p.fma(x[i], x[i], sum)
				}
				if first > 0 {
					sum = p.do(add, sum, energy)
				}
				energy = sum
				x[0], x[1] = p.butterfly(x[0], x[1])
				x[3], x[2] = p.butterfly(x[2], x[3]) // That flips the last quarter.
				x[0], x[2] = p.butterfly(x[0], x[2])
				x[1], x[3] = p.butterfly(x[1], x[3])
				both = append(both, x...)
			}
			p.withinVectors(both)
			for i, v := range both {
				p.store(f32, v, mem{dst, 4 * (pair + i/4*p.lanes + i%4*quarter)}, false)
			}
		}
		p.advance(dst, 4*rotatedGroup)
		return energy
	})
}

// gains notes each group's energy and gain.
func gains(p *program) {
	tables := p.arg("tables")
	p.allGroups(add, func(bits vec, list func(int) mem) {
		e := p.convert(toFloat, p.units(bits, energyOrigin))
		p.store(f32, e, list(energiesAt), false)
		guess := p.do(sub, p.splat(0x5F375A86), p.shift(right, e, 1))
		correction := p.do(fsub, p.float(3), p.do(fmul, p.do(fmul, e, guess), guess))
		p.store(f32, p.do(fmul, p.do(fmul, guess, p.spread(mem{tables, gainAt})), correction), list(gainsAt), false)
	})
}

// quantizeRotated replaces the first of each four vectors at args.rotated by
// their codes, and leaves the sums of each group's match.
func quantizeRotated(p *program, few bool) {
	src, ahead, from, tables := p.arg("src"), p.arg("srcAhead"), p.arg("rotated"), p.arg("tables")
	position, level := p.cubic(tables, positionAt), func(x []vec) []vec {
		levels := p.load(f32, mem{tables, byPositionAt})
		return each(x, func(v vec) vec { return p.lookUp(levels, p.shift(right, v, 20)) })
	}
	if !few {
		level = p.level(tables)
	}
	p.eachGroup(src, func(notes reg) vec {
		matches := make([]vec, quarter/p.lanes)
		for i := range matches {
			matches[i] = p.float(matchOrigin)
		}
		for first := 0; first < rotatedGroup; first += 4 * p.lanes {
			for line := linesBeforeQuantize; line < 4*rotatedGroup/cacheLine; line++ {
				if line%(quarter/p.lanes) == first/(4*p.lanes) {
					p.prefetch(p.displace(mem{src, line * cacheLine}, ahead))
				}
			}
			var y []vec
			for len(y) < 4 {
				y = append(y, p.lastStages(mem{from, 4 * (first + len(y)*p.lanes)})...)
			}
			// Lane i of each quad gathers that quad's codes in vector i, each at the top of a byte.
			codes := p.do(and, p.do(signs8, p.do(signs8, y[0], y[1]), p.do(signs8, y[2], y[3])), p.splat8(0x80))
			sizes, gain := each(y, p.abs), p.spread(mem{notes, gainsAt})
			waiting := func(i int) mem { return mem{from, 4 * (first + i*p.lanes)} }
			for i := range sizes { // There are no registers for these.
				p.store(f32, sizes[i], waiting(i), false)
			}
			positions := position(each(sizes, func(v vec) vec { return p.do(minimum, p.do(fmul, v, gain), p.splat(oneBits)) }))
			for i := range positions {
				codes = p.do(or, codes, p.do(lookup8, positions[i], p.bytes(func(at int) int {
					if at/4 != i {
						return 0x80
					}
					return at%4*4 + 2
				})))
			}
			for i, v := range level(positions) {
				matches[i%len(matches)] = p.fma(v, p.load(f32, waiting(i)), matches[i%len(matches)])
			}
			p.store(f32, codes, waiting(0), false)
		}
		for _, m := range matches[1:] {
			matches[0] = p.do(add, matches[0], m)
		}
		p.advance(from, 4*rotatedGroup)
		return matches[0]
	})
}

// packRotated writes those codes, args.step bytes for each 16, and leaves room for the scales.
func packRotated(p *program) {
	dst, from, tables := p.arg("dst"), p.arg("rotated"), p.arg("tables")
	p.repeat("rows", 1, func() {
		p.repeat("count", 1, func() {
			for first := 0; first < rotatedGroup; first += 4 * p.lanes {
				codes := p.do(and, p.load(f32, mem{from, 4 * first}), p.spread(mem{tables, byteMaskAt}))
				packed := p.packCodes(p.mergeQuads(codes), tables)
				for q := range p.lanes / 4 {
					p.storeQuad(packed, q, mem{base: dst})
					p.addArg(dst, "step")
				}
			}
			p.advance(dst, 2)
			p.advance(from, 4*rotatedGroup)
		})
	})
}

// packRot4 is packRotated for codes of four bits, which it packs as MX4 does.
func packRot4(p *program) {
	dst, from := p.arg("dst"), p.arg("rotated")
	nibbles := func(first int) vec {
		codes := p.do(lookup8, p.load(f32, mem{from, 4 * first}), p.bytes(func(i int) int { return i&8 | i&1<<2 | i>>1&3 }))
		return p.do(and, p.shift(right, codes, 4), p.splat8(0x0F))
	}
	p.repeat("rows", 1, func() {
		p.repeat("count", 1, func() {
			for first := 0; first < rotatedGroup; first += 8 * p.lanes {
				p.store(f32, p.packNibbles(nibbles(first), nibbles(first+4*p.lanes)), mem{dst, first / 2}, false)
			}
			p.advance(dst, rotatedGroup/2+2)
			p.advance(from, 4*rotatedGroup)
		})
	})
}

// rotatedScales notes each group's scale, for its caller to write.
func rotatedScales(p *program) {
	p.allGroups(add, func(bits vec, list func(int) mem) {
		match, peak := p.convert(toFloat, p.do(maximum, p.units(bits, matchOrigin), p.splat(1))), p.load(f32, list(peaksAt))
		scale := p.do(fmul, p.do(fmul, p.do(fdiv, p.load(f32, list(energiesAt)), match), p.float(0x1p-6)), p.load(f32, list(binadesAt)))
		scale = p.orWhere(p.compare(greater, peak, p.float(65504)), p.final(scale, bf16, mem{}, cached), p.splat(signBit))
		p.store(f32, p.pick(p.compare(greater, peak, p.splat(maxFinite)), p.splat(nanBits), scale), list(scalesAt), false)
	})
}

// packCodes closes the gaps between the codes of each quad.
func (p *program) packCodes(codes vec, tables reg) vec {
	join := func(low uint32, gapAt int) {
		lower := p.do(and, codes, p.splat(low))
		codes = p.xor3(p.do(leftBy, lower, p.spread(mem{tables, gapAt})), lower, codes)
	}
	join(0x00FF00FF, byteGapAt)
	join(0x0000FFFF, gap16At)
	codes = p.do(rightBy, codes, p.spreadQuad(mem{tables, alignAt}))
	return p.do(or, p.do(lookup8, codes, p.spreadQuad(mem{tables, evenBytesAt})), p.do(lookup8, codes, p.spreadQuad(mem{tables, oddBytesAt})))
}

// signedLevels returns the function that takes codes, in the low bytes of their lanes, to their values.
func (p *program) signedLevels(tables reg, few bool) func(codes []vec) []vec {
	if few {
		gap := p.setting(tables, codeGapAt)
		return func(codes []vec) []vec {
			shifts, levels, toTop := p.load(f32, mem{tables, lowShiftsAt}), p.load(f32, mem{tables, byCodeAt}), gap()
			return each(codes, func(v vec) vec {
				v = p.do(rightBy, v, shifts)
				return p.do(xor, p.lookUp(levels, v), p.do(leftBy, v, toTop))
			})
		}
	}
	level := p.level(tables)
	return func(codes []vec) []vec {
		shifts := p.load(f32, mem{tables, codeShiftsAt})
		codes = each(codes, func(v vec) vec { return p.do(leftBy, v, shifts) })
		x := level(each(codes, func(v vec) vec { return p.do(or, p.shift(right, v, 8), p.float(2)) }))
		for i := range x {
			x[i] = p.orAnd(x[i], codes[i], p.splat(signBit))
		}
		return x
	}
}

// decodeRotated takes each group through args.rotated. A vector of codes has args.step bytes.
func decodeRotated(p *program, few bool, m mode) {
	src, dst, between, tables := p.arg("src"), p.arg("dst"), p.arg("rotated"), p.arg("tables")
	srcAhead, dstAhead, at := p.arg("srcAhead"), p.arg("dstAhead"), p.newReg()
	values := p.signedLevels(tables, few)
	p.eachRow(dst, func() {
		p.prefetch(p.displace(mem{base: src}, srcAhead))
		p.prefetch(p.displace(mem{src, cacheLine}, srcAhead))
		for first := 0; first < quarter; first += p.lanes {
			codes, bytes := make([]vec, 4), p.load(f32, mem{tables, codeBytesAt})
			p.set(at, src)
			for i := range codes {
				codes[i] = p.do(lookup8, p.spreadQuad(mem{base: at}), bytes)
				p.addArg(at, "quarter")
			}
			x := values(codes)
			p.addArg(src, "step")
			x[0], x[1] = p.butterfly(x[0], x[1])
			x[2], x[3] = p.butterfly(x[2], x[3])
			x[0], x[2] = p.butterfly(x[0], x[2])
			x[1], x[3] = p.butterfly(x[3], x[1]) // That flips the last quarter, but for the sign of a zero.
			p.withinVectors(x)
			for i := range x {
				p.store(f32, x[i], mem{between, 4 * (first + i*quarter)}, false)
			}
		}
		for range 3 {
			p.addArg(src, "quarter")
		}
		marked := p.spread(mem{src, -2}) // The scale is the high half.
		scale := p.do(and, marked, p.splat(0x7FFF0000))
		// No sum of levels is much over 512, so smaller scales reach no limit.
		large := p.pick(p.compare(greater, scale, p.float(64)), scale, p.splat(0))
		for first := 0; first < rotatedGroup; first += quarter {
			x := p.lastStages(mem{between, 4 * first})
			for i := range x {
				x[i] = p.fma(x[i], p.do(xor, scale, p.flips(i*p.lanes)), p.splat(0))
			}
			p.ifAny(large, func() { p.limitRotated(x, marked) })
			factor := p.argLanes("factor")
			for i := range x {
				to := mem{dst, 4 * (first + i*p.lanes)}
				if m != streamed && to.offset%cacheLine == 0 {
					p.prefetch(p.displace(to, dstAhead))
				}
				// With a finite factor, the only NaN here is the canonical one.
				v := p.do(fmul, x[i], factor)
				if m == added {
					v = p.final(v, f32, to, m)
				}
				p.store(f32, v, to, m == streamed)
			}
		}
		p.advance(src, 2)
		p.advance(dst, 4*rotatedGroup)
	})
}

// limitRotated clamps decoded values as the sign of their scale says, or makes them NaN.
func (p *program) limitRotated(x []vec, marked vec) {
	limit := p.pick(p.compare(greater, marked, p.splat(0xFFFFFFFF)), p.float(65504), p.splat(0x7F7F0000))
	nan := p.compare(greater, p.abs(marked), p.splat(maxFinite))
	for _, v := range x {
		size := p.abs(v)
		p.assign(v, p.pick(nan, p.splat(nanBits), p.xor3(v, size, p.do(minimum, size, limit))))
	}
}
