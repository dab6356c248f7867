package main

import (
	"fmt"
	"math"
	"strings"
)

// x86 is AVX2 with FMA and F16C, or AVX-512 F, BW, DQ and VL. AX points to the
// args, and DX is scratch.
type x86 struct {
	p       *program
	wide    bool // AVX-512
	masks   int  // Mask registers are taken in turn.
	entries []reg
}

func newX86(p *program) machine {
	p.free = []reg{"SI", "DI", "BX", "CX", "R8", "R9", "R10", "R11", "R12", "R13", "R14"}
	return &x86{p: p, wide: p.lanes == 16}
}

var x86Names = map[op]string{
	and: "VPAND", or: "VPOR", xor: "VPXOR", add: "VPADDD", sub: "VPSUBD", mul: "VPMULLD",
	maximum: "VPMAXSD", minimum: "VPMINSD", fadd: "VADDPS", fsub: "VSUBPS", fmul: "VMULPS", fdiv: "VDIVPS",
	leftBy: "VPSLLVD", rightBy: "VPSRLVD", add16: "VPADDW", max16: "VPMAXUW",
	addSat16: "VPADDUSW", subSat16: "VPSUBUSW", subSat8: "VPSUBUSB", min16: "VPMINUW", min8: "VPMINUB",
	evens: "VSHUFPS $0x88,", odds: "VSHUFPS $0xDD,", lookup8: "VPSHUFB",
	pack8: "VPACKUSWB", signs8: "VPACKSSWB",
	greater: "VPCMPGTD", equal: "VPCMPEQD", fequal: "VCMPPS $0,",
	left: "VPSLLD", right: "VPSRLD", right16: "VPSRLW", toInt: "VCVTPS2DQ", toFloat: "VCVTDQ2PS",
}

func (m mem) String() string { return fmt.Sprintf("%d(%s)", m.offset, m.base) }

// Operands of ins that are not plain vecs.
type (
	orMemory vec // May be read from the pool.
	xmm      vec // The low 128 bits.
	ymm      vec // The low 256 bits.
)

// ins emits an instruction, with operands in the assembler's order.
func (x *x86) ins(name string, operands ...any) {
	full := "Y"
	if x.wide {
		full = "Z"
	}
	var regs []int
	parts := make([]string, len(operands))
	for i, operand := range operands {
		v, prefix := vec{}, full
		switch o := operand.(type) {
		case vec:
			v = o
		case xmm:
			v, prefix = vec(o), "X"
		case ymm:
			v, prefix = vec(o), "Y"
		case orMemory:
			if v = vec(o); v.constant != "" && x.p.hoisted[v.constant] == 0 {
				x.p.use(v.constant)
				parts[i] = fmt.Sprintf("pool<>+%d(SB)", x.p.pool.offset(v.constant))
				continue
			}
		default:
			parts[i] = fmt.Sprint(o)
			continue
		}
		if v.constant != "" {
			v.regs[0] = x.p.inRegister(v.constant)
		}
		parts[i], regs = prefix+"%d", append(regs, v.regs[0])
	}
	x.p.emit(func(physical []int) string {
		if name == "VMOVAPS" && len(physical) == 2 && physical[0] == physical[1] {
			return ""
		}
		numbers := make([]any, len(physical))
		for i, n := range physical {
			numbers[i] = n
		}
		return fmt.Sprintf("\t"+name+" "+strings.Join(parts, ", "), numbers...)
	}, regs...)
}

func (x *x86) fresh() vec { return vec{regs: [2]int{x.p.newVirtual()}} }

// result emits an instruction whose last operand is a new vector.
func (x *x86) result(name string, operands ...any) vec {
	v := x.fresh()
	x.ins(name, append(operands, v)...)
	return v
}

// update emits an instruction that overwrites its last operand, on a copy of v.
func (x *x86) update(name string, v vec, operands ...any) vec {
	v = x.result("VMOVAPS", v)
	x.ins(name, append(operands, v)...)
	return v
}

func (x *x86) loadConstant(r, offset int) {
	x.ins("VMOVUPS", fmt.Sprintf("pool<>+%d(SB)", offset), vec{regs: [2]int{r}})
}

func (x *x86) load(c cell, from mem) vec {
	v := x.result([...]string{f32: "VMOVUPS", bf16: "VPMOVZXWD", f16: "VCVTPH2PS", i8: "VPMOVSXBD"}[c], from)
	if c == bf16 {
		return x.shift(left, v, 16)
	}
	return v
}

func (x *x86) loadHighHalves(from mem) vec {
	b := x.load(f32, mem{from.base, from.offset + 4*x.p.lanes})
	if x.wide {
		return x.highHalves(x.load(f32, from), b)
	}
	// A load that is two bytes late does the shift.
	return x.result("VPBLENDW $0x55,", mem{from.base, from.offset + 2}, b)
}

func (x *x86) store(c cell, v vec, to mem, stream bool) {
	move, narrow := "VMOVUPS", x.fresh()
	if stream {
		move = "VMOVNTPS"
	}
	var half any = xmm(narrow)
	if x.wide {
		half = ymm(narrow)
	}
	switch {
	case c == f32:
		x.ins(move, v, to)
	case c == f16:
		x.ins("VCVTPS2PH $0,", v, half)
		x.ins(move, half, to)
	case c == bf16 && x.wide:
		x.ins("VPMOVDW", x.shift(right, v, 16), half)
		x.ins(move, half, to)
	case c == bf16:
		v = x.do(lookup8, v, x.p.bytes(func(i int) int { return i%8/2*4 + 2 + i%2 }))
		x.ins(move, xmm(x.result("VPERMQ $8,", v)), to)
	case x.wide:
		x.ins("VPMOVDB", v, to)
	default:
		v = x.do(lookup8, v, x.p.bytes(func(i int) int { return i % 4 * 4 }))
		x.ins("VMOVD", xmm(v), to)
		x.ins("VEXTRACTI128 $1,", v, xmm(narrow))
		x.ins("VMOVD", xmm(narrow), mem{to.base, to.offset + 4})
	}
}

func (x *x86) spread(from ...mem) vec {
	v := x.result("VBROADCASTSS", from[0])
	if len(from) == 2 {
		x.ins("VBROADCASTSS", from[1], "K7", v)
	}
	return v
}

func (x *x86) spreadQuad(from mem) vec {
	if x.wide {
		return x.result("VBROADCASTI32X4", from)
	}
	return x.result("VBROADCASTI128", from)
}

func (x *x86) storeQuad(v vec, q int, to mem) {
	switch {
	case q == 0:
		x.ins("VMOVUPS", xmm(v), to)
	case x.wide:
		x.ins(fmt.Sprintf("VEXTRACTI32X4 $%d,", q), v, to)
	default:
		x.ins("VEXTRACTI128 $1,", v, to)
	}
}

func (x *x86) storeQuads(v vec, to mem, step int) {
	for q := range x.p.lanes / 4 {
		x.storeQuad(v, q, mem{to.base, to.offset + q*step})
	}
}

func (x *x86) assign(to, from vec) { x.ins("VMOVAPS", from, to) }

func (x *x86) do(o op, a, b vec) vec {
	name := x86Names[o]
	if x.wide && o <= xor {
		name += "D"
	}
	return x.result(name, orMemory(b), a)
}

func (x *x86) shift(o op, a vec, bits int) vec {
	return x.result(fmt.Sprintf("%s $%d,", x86Names[o], bits), a)
}

func (x *x86) convert(o op, a vec) vec { return x.result(x86Names[o], a) }

func (x *x86) fma(a, b, c vec) vec {
	switch { // Each form overwrites the operand that is least likely to be needed again.
	case a == b:
		return x.update("VFMADD231PS", c, b, a)
	case b.constant != "":
		return x.update("VFMADD132PS", a, orMemory(b), c)
	}
	return x.update("VFMADD213PS", a, orMemory(c), b)
}

func (x *x86) orAnd(a, b, c vec) vec {
	if x.wide {
		return x.update("VPTERNLOGD $0xF8,", a, orMemory(c), b)
	}
	return x.do(or, a, x.do(and, b, c))
}

func (x *x86) xor3(a, b, c vec) vec {
	if x.wide {
		return x.update("VPTERNLOGD $0x96,", a, orMemory(c), b)
	}
	return x.do(xor, a, x.do(xor, b, c))
}

func (x *x86) highHalves(a, b vec) vec {
	a = x.shift(right, a, 16)
	if x.wide {
		return x.orAnd(a, b, x.p.splat(0xFFFF0000))
	}
	return x.result("VPBLENDW $0xAA,", b, a)
}

func maskRegister(m mask) string { return fmt.Sprint("K", m.regs[0]) }

func (x *x86) compare(o op, a, b vec) mask {
	if !x.wide {
		return mask(x.do(o, a, b))
	}
	x.masks = x.masks%5 + 1
	m := mask{regs: [2]int{x.masks}}
	x.ins(x86Names[o], orMemory(b), a, maskRegister(m))
	return m
}

func (x *x86) pick(m mask, yes, no vec) vec {
	if x.wide {
		return x.result("VPBLENDMD", orMemory(yes), no, maskRegister(m))
	}
	switch x.p.splat(0) { // A blend is three operations on recent Intel cores.
	case no:
		return x.do(and, vec(m), yes)
	case yes:
		return x.result("VPANDN", orMemory(no), vec(m))
	}
	return x.result("VBLENDVPS", vec(m), orMemory(yes), no)
}

func (x *x86) orWhere(m mask, a, bits vec) vec {
	if x.wide {
		a = x.result("VMOVAPS", a)
		x.ins("VPORD", orMemory(bits), a, maskRegister(m), a)
		return a
	}
	return x.orAnd(a, vec(m), bits)
}

func (x *x86) jumpIfZero(a vec, label string) {
	if x.wide {
		x.ins("VPTESTMD", a, a, "K0")
		x.ins("KORTESTW", "K0", "K0")
	} else {
		x.ins("VPTEST", a, a)
	}
	x.p.line("JEQ %s", label)
}

func (x *x86) laneOfQuad(a vec, i int) vec {
	return x.result(fmt.Sprintf("VPSHUFD $0x%02X,", 0x55*i), a)
}

func (x *x86) swapQuads(a vec, bit int) vec {
	if x.wide {
		return x.result("VSHUFI32X4 "+[...]string{"$0xB1,", "$0x4E,"}[bit], a, a)
	}
	return x.result("VPERM2I128 $1,", a, a)
}

func (x *x86) lookUp(table, index vec) vec { return x.result("VPERMPS", table, index) }

func (x *x86) mergeQuads(a vec) vec {
	n := x.p.lanes / 4
	return x.result("VPERMD", a, x.p.table(func(i int) uint32 { return uint32(i%n*4 + i/n) }))
}

func (x *x86) splitQuads(a, b vec) (even, odd vec) {
	if x.wide {
		return x.result("VSHUFI32X4 $0x88,", b, a), x.result("VSHUFI32X4 $0xDD,", b, a)
	}
	return x.result("VINSERTI128 $1,", xmm(b), a), x.result("VPERM2I128 $0x31,", b, a)
}

func (x *x86) octets(a vec) vec {
	if x.wide {
		return x.result("VPERMW.Z", a, x.p.table(func(j int) uint32 { return uint32(j%2*16 + j/2) }), "K6")
	}
	return x.do(lookup8, a, x.p.table(func(j int) uint32 { return 0x80800100 + 0x0202*uint32(j) }))
}

func (x *x86) packNibbles(a, b vec) vec {
	weights := orMemory(x.p.splat(16<<16 | 1))
	// Bytes 4j+i and 4j+2+i of quad q are now quad q of vector 2j+i.
	v := x.result("VPACKUSDW", x.result("VPMADDWD", weights, b), x.result("VPMADDWD", weights, a))
	if x.wide {
		v = x.do(lookup8, v, x.p.bytes(pairBytes))
		from := func(i int) uint32 { return uint32(i%4*8 + i/4) }
		return x.result("VPERMW", v, x.p.table(func(i int) uint32 { return from(2*i) | from(2*i+1)<<16 }))
	}
	return x.do(lookup8, x.result("VPERMQ $0xD8,", v), x.p.bytes(func(i int) int { return pairBytes(i/2%2*8 + i/4*2 + i%2) }))
}

func (x *x86) scaleFP4(codes, scale vec) vec {
	codes = x.result("VPSRLVD", orMemory(x.p.table(func(i int) uint32 { return uint32(i % 8 * 4) })), codes)
	if x.wide {
		values := x.p.table(func(i int) uint32 { return math.Float32bits(fp4Values[i]) })
		return x.do(fmul, x.result("VPERMPS", orMemory(values), codes), scale)
	}
	// The table has room for the magnitudes only. Shifting the code to the top
	// brings its sign, and three bits that the table's entries cancel.
	values := x.p.table(func(i int) uint32 { return math.Float32bits(fp4Values[i]) ^ uint32(i)<<28 })
	v := x.do(xor, x.result("VPERMPS", orMemory(values), codes), x.shift(left, codes, 28))
	return x.update("VFMADD213PS", v, orMemory(x.p.splat(0)), scale)
}

func (x *x86) enter() {
	x.p.line("MOVQ a+0(FP), AX")
	if x.wide {
		x.p.line("MOVL $0xFF00, DX") // For spread: the upper half of the lanes.
		x.p.line("KMOVW DX, K7")
		x.p.line("MOVL $0x55555555, DX") // For octets: the low half of each lane.
		x.p.line("KMOVD DX, K6")
	}
}

func (x *x86) leave() {
	x.p.line("VZEROUPPER")
	x.p.line("RET")
}

func (x *x86) arg(field string) reg {
	r := x.p.newReg()
	x.p.line("MOVQ args_%s(AX), %s", field, r)
	return r
}

func (x *x86) argLanes(field string) vec { return x.result("VBROADCASTSS", "args_"+field+"(AX)") }

func (x *x86) raise(field string) { x.p.line("MOVL $1, args_%s(AX)", field) }

func (x *x86) addArg(r reg, field string) { x.p.line("ADDQ args_%s(AX), %s", field, r) }

func (x *x86) clone(r reg) reg {
	c := x.p.newReg()
	x.p.line("MOVQ %s, %s", r, c)
	return c
}

func (x *x86) set(to, from reg) { x.p.line("MOVQ %s, %s", from, to) }

func (x *x86) advance(r reg, bytes int) { x.p.line("ADDQ $%d, %s", bytes, r) }

func (x *x86) entry(table reg, index mem) mem {
	if x.entries == nil {
		x.entries = []reg{"DX", x.p.newReg()}
	}
	x.entries[0], x.entries[1] = x.entries[1], x.entries[0] // A spread takes up to two.
	x.p.line("MOVBLZX %v, %s", index, x.entries[0])
	return mem{base: table + ")(" + x.entries[0] + "*4"}
}

func (x *x86) copy32(to, from mem) {
	x.p.line("MOVL %v, DX", from)
	x.p.line("MOVL DX, %v", to)
}

func (x *x86) displace(at mem, by reg) mem { return mem{at.base + ")(" + by + "*1", at.offset} }

func (x *x86) prefetch(at mem) { x.p.line("PREFETCHT0 %v", at) }

func (x *x86) countDown(r reg, by int, label string) {
	x.p.line("SUBQ $%d, %s", by, r)
	x.p.line("JGT %s", label)
}

func (x *x86) jumpIfBelow(a, b reg, label string) {
	x.p.line("CMPQ %s, %s", a, b)
	x.p.line("JCS %s", label)
}

func (x *x86) jump(label string) { x.p.line("JMP %s", label) }
