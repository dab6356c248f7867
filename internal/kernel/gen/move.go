package main

// A move takes rows of values from one buffer to another. It is how strided
// and 16-bit tensors reach the codecs' kernels, and it is all that the casts need.

var dtypes = []struct {
	cell        cell
	short, name string
}{{f32, "F32", "Float32"}, {bf16, "BF16", "BFloat16"}, {f16, "F16", "Float16"}}

func moveKernels(t target) []kernel {
	list := t.storing("copy", "copy", func(p *program, stream bool) {
		move(p, f32, f32, stream, func(_, src mem) vec { return p.load(f32, src) })
	})
	list = append(list, t.storing("keepFinite", "keepFinite", func(p *program, stream bool) {
		move(p, f32, f32, stream, func(_, src mem) vec {
			x := p.load(f32, src)
			return p.pick(p.compare(greater, p.abs(x), p.splat(maxFinite)), p.splat(0), x)
		})
	})[0])
	for _, to := range dtypes {
		for _, from := range dtypes {
			if to.cell != f32 && from.cell != f32 {
				continue
			}
			name, index := from.short+"To"+to.short, "[format."+to.name+"][format."+from.name+"]"
			list = append(list, t.storing("multiply"+name, "multiply"+index, func(p *program, stream bool) {
				multiply(p, to.cell, from.cell, false, stream)
			})...)
			list = append(list, kernel{"add" + name, "add" + index, func(p *program) {
				multiply(p, to.cell, from.cell, true, false)
			}})
		}
	}
	return list
}

// multiply stores or adds args.factor times the source.
func multiply(p *program, to, from cell, adding, stream bool) {
	factor := p.argLanes("factor")
	move(p, to, from, stream, func(dst, src mem) vec {
		x := p.do(fmul, p.load(from, src), factor)
		if adding {
			x = p.do(fadd, x, p.load(to, dst))
		}
		x = p.canonical(x)
		if to == bf16 {
			odd := p.do(and, p.shift(right, x, 16), p.splat(1))
			x = p.do(add, p.do(add, x, p.splat(0x7FFF)), odd)
		}
		return x
	})
}

// move stores value(dst, src) over rows of at least one vector. A row's last
// vector may overlap the one before, so it is computed first and stored last.
func move(p *program, to, from cell, stream bool, value func(dst, src mem) vec) {
	srcRow, dstRow := p.arg("src"), p.arg("dst")
	srcAhead, dstAhead := p.arg("srcAhead"), p.arg("dstAhead")
	compute := func(dst, src reg) vec {
		p.prefetch(mem{base: src}, srcAhead)
		if !stream {
			p.prefetch(mem{base: dst}, dstAhead)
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
