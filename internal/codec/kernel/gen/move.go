package main

// A move takes rows of values from one buffer to another. It is how strided
// and 16-bit tensors reach the codecs' kernels, and it is all that the casts need.

var dtypes = []struct {
	cell        cell
	short, name string
}{{f32, "F32", "Float32"}, {bf16, "BF16", "BFloat16"}, {f16, "F16", "Float16"}}

func moveKernels(t target) []kernel {
	list := t.inModes("copy", "copy", func(p *program, m mode) {
		move(p, f32, f32, m, func(_, src mem) vec { return p.load(f32, src) })
	}, cached, streamed)
	for _, to := range dtypes {
		for _, from := range dtypes {
			if to.cell == f32 || from.cell == f32 {
				name, field := "multiply"+from.short+"To"+to.short, "multiply[format."+to.name+"][format."+from.name+"]"
				list = append(list, t.inModes(name, field, func(p *program, m mode) { multiply(p, to.cell, from.cell, m) })...)
			}
		}
	}
	return append(list, kernel{"feedBack", "feedBack", feedBack}, kernel{"residue", "residue", residue}, kernel{"snap", "snap", snap})
}

// multiply stores args.factor times the source.
func multiply(p *program, to, from cell, m mode) {
	factor := p.argLanes("factor")
	move(p, to, from, m, func(dst, src mem) vec { return p.final(p.do(fmul, p.load(from, src), factor), to, dst, m) })
}

// feedBack stores the source plus args.factor times the residual, which lies args.second bytes past it.
func feedBack(p *program) {
	factor, second := p.argLanes("factor"), p.arg("second")
	secondAhead := p.clone(second)
	p.addArg(secondAhead, "srcAhead")
	move(p, f32, f32, cached, func(_, src mem) vec {
		p.prefetch(p.displace(src, secondAhead))
		return p.do(fadd, p.load(f32, src), p.do(fmul, p.load(f32, p.displace(src, second)), factor))
	})
}

// residue stores the source less what lies args.second bytes past it, or 0 where that is not finite.
func residue(p *program) {
	second := p.arg("second")
	move(p, f32, f32, cached, func(_, src mem) vec {
		x := p.do(fsub, p.load(f32, src), p.load(f32, p.displace(src, second)))
		return p.pick(p.compare(greater, p.abs(x), p.splat(maxFinite)), p.splat(0), x)
	})
}

// snap stores the source, with the magnitude args.snapTo where its own lies from args.snapLow to args.snapHigh.
func snap(p *program) {
	low, high, to := p.argLanes("snapLow"), p.argLanes("snapHigh"), p.argLanes("snapTo")
	move(p, f32, f32, cached, func(_, src mem) vec {
		x := p.load(f32, src)
		magnitude := p.abs(x)
		within := p.compare(equal, magnitude, p.do(minimum, p.do(maximum, magnitude, low), high))
		return p.pick(within, p.xor3(x, magnitude, to), x)
	})
}

// move stores value(dst, src) over rows of at least one vector. A row's last
// vector may overlap the one before, so it is computed first and stored last.
func move(p *program, to, from cell, m mode, value func(dst, src mem) vec) {
	stream := m == streamed
	srcRow, dstRow := p.arg("src"), p.arg("dst")
	srcAhead, dstAhead := p.arg("srcAhead"), p.arg("dstAhead")
	compute := func(dst, src reg) vec {
		p.prefetch(p.displace(mem{base: src}, srcAhead))
		if !stream {
			p.prefetch(p.displace(mem{base: dst}, dstAhead))
		}
		return value(mem{base: dst}, mem{base: src})
	}
	p.repeat("rows", 1, func() {
		srcLast, dstLast := p.clone(srcRow), p.clone(dstRow)
		p.addArg(srcLast, "srcLast")
		p.addArg(dstLast, "dstLast")
		last := compute(dstLast, srcLast)
		src, dst, test := p.clone(srcRow), p.clone(dstRow), p.newLabel("test")
		p.jump(test)
		p.loop(func(again string) {
			p.store(to, compute(dst, src), mem{base: dst}, stream)
			p.advance(src, p.lanes*from.size())
			p.advance(dst, p.lanes*to.size())
			p.place(test)
			p.jumpIfBelow(src, srcLast, again)
		})
		p.store(to, last, mem{base: dstLast}, stream)
		p.addArg(srcRow, "srcStride")
		p.addArg(dstRow, "dstStride")
	})
}
