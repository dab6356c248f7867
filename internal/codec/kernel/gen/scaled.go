package main

// A scaled format is a byte a value and a float32 scale a group. It is encoded
// in three passes over a tile that stays in the first-level cache: peaks,
// scales and quantize. Groups are args.width values, in whole vectors, and
// take args.groupBytes bytes.

func scaledKernels(t target) []kernel {
	list := []kernel{{"peaks", "peaks", peaks}, {"scales", "scales", scales}}
	for _, e := range elements {
		index := "[format." + e.name + "]"
		list = append(list, kernel{"quantize" + e.name, "quantize" + index, func(p *program) { quantize(p, e) }})
		list = append(list, t.inModes("dequantize"+e.name, "dequantize"+index, func(p *program, m mode) {
			dequantize(p, e, m)
		})...)
	}
	return list
}

// peaks stores a vector for each group, whose largest lane is the group's largest magnitude.
func peaks(p *program) {
	src, dst := p.arg("src"), p.arg("dst")
	p.eachRow(src, func() {
		peak := p.do(and, p.load(f32, mem{base: src}), p.splat(0))
		p.repeat("width", p.lanes, func() {
			p.assign(peak, p.do(maximum, peak, p.abs(p.load(f32, mem{base: src}))))
			p.advance(src, 4*p.lanes)
		})
		p.store(f32, peak, mem{base: dst}, false)
		p.advance(dst, 4*p.lanes)
	})
}

// scales turns args.count vectors from peaks, rounded up to a multiple of the
// lanes, into scales at args.dst and their inverses at args.aux. It raises
// args.sawNaN if a scale is NaN.
func scales(p *program) {
	src, dst, inverses := p.arg("src"), p.arg("dst"), p.arg("aux")
	largest, maxScale := p.argLanes("factor"), p.argLanes("maxScale")
	p.repeat("count", p.lanes, func() {
		peak := p.totals(maximum, mem{base: src}, p.lanes)
		scale := p.do(minimum, p.do(maximum, p.do(fdiv, peak, largest), p.splat(1<<23)), maxScale)
		nan := p.compare(greater, peak, p.splat(maxFinite))
		p.ifAny(p.pick(nan, peak, p.splat(0)), func() { p.raise("sawNaN") })
		p.store(f32, p.pick(nan, p.splat(nanBits), scale), mem{base: dst}, false)
		p.store(f32, p.do(fdiv, p.splat(oneBits), scale), mem{base: inverses}, false)
		p.advance(src, 4*p.lanes*p.lanes)
		p.advance(dst, 4*p.lanes)
		p.advance(inverses, 4*p.lanes)
	})
}

// quantize takes the inverses at args.aux and the scales at args.scales. A
// group's bytes may run over its scale and the next group, which come later.
func quantize(p *program, e element) {
	src, group, ahead := p.arg("src"), p.arg("dst"), p.arg("srcAhead")
	inverses, scales := p.arg("aux"), p.arg("scales")
	p.eachRow(src, func() {
		dst, inverse := p.clone(group), p.spread(mem{base: inverses})
		p.repeat("width", p.lanes, func() {
			p.prefetch(p.displace(mem{base: src}, ahead))
			p.store(i8, e.encode(p, p.do(fmul, p.load(f32, mem{base: src}), inverse)), mem{base: dst}, false)
			p.advance(src, 4*p.lanes)
			p.advance(dst, p.lanes)
		})
		p.addArg(group, "groupBytes")
		p.copy32(mem{group, -4}, mem{base: scales})
		p.advance(inverses, 4)
		p.advance(scales, 4)
	})
}

func dequantize(p *program, e element, m mode) {
	group, dst := p.arg("src"), p.arg("dst")
	srcAhead, dstAhead, factor := p.arg("srcAhead"), p.arg("dstAhead"), p.argLanes("factor")
	p.eachRow(dst, func() {
		src := p.clone(group)
		p.addArg(group, "groupBytes")
		scale := p.spread(mem{group, -4})
		p.repeat("width", p.lanes, func() {
			p.prefetch(p.displace(mem{base: src}, srcAhead))
			if m != streamed {
				p.prefetch(p.displace(mem{base: dst}, dstAhead))
			}
			x := p.do(fmul, p.do(fmul, e.decode(p, p.load(i8, mem{base: src})), scale), factor)
			p.store(f32, p.final(x, f32, mem{base: dst}, m), mem{base: dst}, m == streamed)
			p.advance(src, p.lanes)
			p.advance(dst, 4*p.lanes)
		})
	})
}
