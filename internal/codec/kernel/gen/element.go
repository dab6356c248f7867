package main

// element is what tells one scaled format from another.
type element struct {
	name string // Of its format.Kind.
	// encode rounds floats that the scale has brought within range. Only each lane's low byte counts.
	encode func(p *program, y vec) vec
	// decode takes bytes with their signs extended. Any NaN will do for a NaN.
	decode func(p *program, code vec) vec
}

var elements = []element{
	fp8{mantissa: 3, bias: 7, largest: 0x7E}.element("E4M3FN"),
	fp8{mantissa: 2, bias: 15, largest: 0x7B}.element("E5M2"),
	fp8{mantissa: 3, bias: 8, noNegativeZero: true}.element("E4M3FNUZ"),
	fp8{mantissa: 2, bias: 16, noNegativeZero: true}.element("E5M2FNUZ"),
	{
		name:   "Int8",
		encode: func(p *program, y vec) vec { return p.convert(toInt, y) },
		decode: func(p *program, code vec) vec { return p.convert(toFloat, code) },
	},
}

// fp8 has its NaN either in place of -0, or above the largest code, where a
// mantissa of 0 is infinity.
type fp8 struct {
	mantissa, bias, largest uint32
	noNegativeZero          bool
}

func (f fp8) element(name string) element { return element{name, f.encode, f.decode} }

func (f fp8) minNormal() uint32 { return (128 - f.bias) << 23 }

// encode adds a float so large that its last place is the code's. The sum is
// rounded to even, subnormal codes too, and its low bits count mantissa steps.
func (f fp8) encode(p *program, y vec) vec {
	shift := 23 - f.mantissa
	magnitude := p.abs(y)
	exponent := p.do(maximum, p.do(and, y, p.splat(infBits)), p.splat(f.minNormal()))
	rebias := -(f.minNormal() >> shift) & 0xFF
	sum := p.do(fadd, magnitude, p.do(add, exponent, p.splat(shift<<23|rebias)))
	code := p.orAnd(p.do(add, sum, p.shift(right, exponent, int(shift))), p.shift(right, y, 24), p.splat(0x80))
	if f.noNegativeZero {
		halfLeast := f.minNormal() - (f.mantissa+1)<<23
		return p.pick(p.compare(greater, magnitude, p.splat(halfLeast)), code, p.splat(0))
	}
	return code
}

// decode reads every code as if it were normal, giving x. A subnormal code is
// worth 2x less the least normal value, and only there is that smaller than x.
func (f fp8) decode(p *program, code vec) vec {
	shift := 23 - f.mantissa
	bits := p.do(and, p.shift(left, code, int(shift)), p.splat(0x7F<<shift))
	subnormal := p.do(fsub, p.do(add, bits, p.splat(f.minNormal())), p.splat(f.minNormal()))
	x := p.do(minimum, p.do(add, bits, p.splat(f.minNormal()-1<<23)), subnormal)
	if f.noNegativeZero {
		x = p.orWhere(p.compare(equal, code, p.splat(0xFFFFFF80)), x, p.splat(nanBits))
	} else {
		x = p.orWhere(p.compare(greater, bits, p.splat(f.largest<<shift)), x, p.splat(infBits))
	}
	return p.orAnd(x, code, p.splat(signBit))
}
