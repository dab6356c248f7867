package main

import (
	"fmt"
	"slices"
	"strings"
)

// neon holds a vec of eight lanes in two registers, one for each quad. R0
// points to the args and R1 to the pool, and R2 is scratch.
type neon struct{ p *program }

func newNEON(p *program) machine {
	for i := 3; i <= 15; i++ {
		p.free = append(p.free, reg(fmt.Sprint("R", i)))
	}
	return neon{p}
}

// word is an instruction with its register fields zero. Go's assembler lacks
// most vector instructions, so all are written as words, with Arm's own syntax
// in a comment. There D, N and M stand for the registers.
type word struct {
	bits   uint32
	syntax string
}

func same(bits uint32, name, shape string) word {
	return word{bits, fmt.Sprintf("%s D.%s, N.%[2]s, M.%[2]s", name, shape)}
}

var neonWords = map[op]word{
	and: same(0x4E201C00, "and", "16b"), or: same(0x4EA01C00, "orr", "16b"), xor: same(0x6E201C00, "eor", "16b"),
	add: same(0x4EA08400, "add", "4s"), sub: same(0x6EA08400, "sub", "4s"), mul: same(0x4EA09C00, "mul", "4s"),
	maximum: same(0x4EA06400, "smax", "4s"), minimum: same(0x4EA06C00, "smin", "4s"),
	fadd: same(0x4E20D400, "fadd", "4s"), fsub: same(0x4EA0D400, "fsub", "4s"),
	fmul: same(0x6E20DC00, "fmul", "4s"), fdiv: same(0x6E20FC00, "fdiv", "4s"),
	leftBy: same(0x6EA04400, "ushl", "4s"),
	add16:  same(0x4E608400, "add", "8h"), max16: same(0x6E606400, "umax", "8h"),
	addSat16: same(0x6E600C00, "uqadd", "8h"), subSat16: same(0x6E602C00, "uqsub", "8h"),
	subSat8: same(0x6E202C00, "uqsub", "16b"),
	min16:   same(0x6E606C00, "umin", "8h"), min8: same(0x6E206C00, "umin", "16b"),
	evens: same(0x4E801800, "uzp1", "4s"), odds: same(0x4E805800, "uzp2", "4s"),
	pack8: same(0x4E001800, "uzp1", "16b"), signs8: same(0x4E005800, "uzp2", "16b"),
	greater: same(0x4EA03400, "cmgt", "4s"), equal: same(0x6EA08C00, "cmeq", "4s"),
	fequal:  same(0x4E20E400, "fcmeq", "4s"),
	lookup8: {0x4E000000, "tbl D.16b, {N.16b}, M.16b"},
	toInt:   {0x4E21A800, "fcvtns D.4s, N.4s"}, toFloat: {0x4E21D800, "scvtf D.4s, N.4s"},
}

var lowHalves = same(0x4E401800, "uzp1", "8h")

// into emits a word that writes register d.
func (n neon) into(d int, w word, sources ...int) int {
	n.p.emit(func(physical []int) string {
		bits, syntax := w.bits, w.syntax
		for i, r := range physical {
			bits |= uint32(r) << [...]int{0, 5, 16}[i]
			syntax = strings.Replace(syntax, "DNM"[i:i+1], fmt.Sprint("v", r), 1)
		}
		return fmt.Sprintf("\tWORD $0x%08X // %s", bits, syntax)
	}, append([]int{d}, sources...)...)
	return d
}

func (n neon) result(w word, sources ...int) int { return n.into(n.p.newVirtual(), w, sources...) }

// native emits an instruction that the assembler knows, with one vector register.
func (n neon) native(r int, format string, a ...any) int {
	n.p.emit(func(physical []int) string { return "\t" + fmt.Sprintf(format, append([]any{physical[0]}, a...)...) }, r)
	return r
}

func (n neon) move(to, from int) int {
	n.p.emit(func(physical []int) string {
		if physical[0] == physical[1] {
			return ""
		}
		return fmt.Sprintf("\tVMOV V%d.B16, V%d.B16", physical[0], physical[1])
	}, from, to)
	return to
}

// quad is the register of one half of a vec.
func (n neon) quad(v vec, q int) int {
	if v.constant != "" {
		return n.p.inRegister(v.constant[16*q:][:16])
	}
	return v.regs[q]
}

func quads(f func(q int) int) vec { return vec{regs: [2]int{f(0), f(1)}} }

// each applies a word to both quads. Where they have the same inputs, it does so once.
func (n neon) each(w word, inputs ...vec) vec {
	var v vec
	var sources [2][]int
	for q := range 2 {
		for i, in := range inputs {
			if q == 1 && in.constant != "" && in.constant[:16] == in.constant[16:] {
				sources[q] = append(sources[q], sources[0][i])
			} else {
				sources[q] = append(sources[q], n.quad(in, q))
			}
		}
		if v.regs[q] = v.regs[0]; q == 0 || !slices.Equal(sources[0], sources[1]) {
			v.regs[q] = n.result(w, sources[q]...)
		}
	}
	return v
}

func (n neon) loadQuad(from mem) int { return n.native(n.p.newVirtual(), "FMOVQ %[2]v, F%[1]d", from) }

func (n neon) loadConstant(r, offset int) { n.native(r, "FMOVQ %[2]d(R1), F%[1]d", offset) }

func (n neon) load(c cell, from mem) vec {
	widen := func(r int, bits uint32, name, suffix string) vec {
		return vec{regs: [2]int{
			n.result(word{bits, name + " D.4s, N.4h" + suffix}, r),
			n.result(word{bits | 1<<30, name + "2 D.4s, N.8h" + suffix}, r),
		}}
	}
	switch c {
	case bf16:
		return widen(n.loadQuad(from), 0x2E613800, "shll", ", #16")
	case f16:
		return widen(n.loadQuad(from), 0x0E217800, "fcvtl", "")
	case i8:
		r := n.native(n.p.newVirtual(), "FMOVD %[2]v, F%[1]d", from)
		return widen(n.result(word{0x0F08A400, "sxtl D.8h, N.8b"}, r), 0x0F10A400, "sxtl", "")
	default:
		return quads(func(q int) int { return n.loadQuad(mem{from.base, from.offset + 16*q}) })
	}
}

func (n neon) loadHighHalves(from mem) vec {
	return n.highHalves(n.load(f32, from), n.load(f32, mem{from.base, from.offset + 32}))
}

func (n neon) store(c cell, v vec, to mem, _ bool) {
	switch c {
	case bf16:
		n.native(n.result(same(0x4E405800, "uzp2", "8h"), v.regs[0], v.regs[1]), "FMOVQ F%d, %v", to)
	case f16:
		r := n.result(word{0x0E216800, "fcvtn D.4h, N.4s"}, v.regs[0])
		n.native(n.into(r, word{0x4E216800, "fcvtn2 D.8h, N.4s"}, v.regs[1]), "FMOVQ F%d, %v", to)
	case i8:
		r := n.result(lowHalves, v.regs[0], v.regs[1])
		n.native(n.result(word{0x0E212800, "xtn D.8b, N.8h"}, r), "FMOVD F%d, %v", to)
	default:
		n.storeQuads(v, to, 16)
	}
}

func (n neon) spread(from ...mem) vec {
	at := from[0]
	if at.offset != 0 {
		n.p.line("ADD $%d, %s, R2", at.offset, at.base)
		at.base = "R2"
	}
	r := n.native(n.p.newVirtual(), "VLD1R (%[2]s), [V%[1]d.S4]", at.base)
	return vec{regs: [2]int{r, r}}
}

func (n neon) spreadQuad(from mem) vec {
	r := n.loadQuad(from)
	return vec{regs: [2]int{r, r}}
}

func (n neon) storeQuad(v vec, q int, to mem) { n.native(v.regs[q], "FMOVQ F%d, %v", to) }

func (n neon) storeQuads(v vec, to mem, step int) {
	for q := range v.regs {
		n.storeQuad(v, q, mem{to.base, to.offset + q*step})
	}
}

func (n neon) assign(to, from vec) {
	quads(func(q int) int { return n.move(to.regs[q], n.quad(from, q)) })
}

func (n neon) do(o op, a, b vec) vec {
	if o == rightBy {
		o, b = leftBy, n.do(sub, n.p.splat(0), b)
	}
	return n.each(neonWords[o], a, b)
}

func (n neon) shift(o op, a vec, bits int) vec {
	w := map[op]word{
		left:    {0x4F005400 | uint32(32+bits)<<16, "shl D.4s, N.4s"},
		right:   {0x6F000400 | uint32(64-bits)<<16, "ushr D.4s, N.4s"},
		right16: {0x6F000400 | uint32(32-bits)<<16, "ushr D.8h, N.8h"},
	}[o]
	return n.each(word{w.bits, fmt.Sprintf("%s, #%d", w.syntax, bits)}, a)
}

func (n neon) convert(o op, a vec) vec { return n.each(neonWords[o], a) }

func (n neon) fma(a, b, c vec) vec {
	return quads(func(q int) int {
		return n.into(n.move(n.p.newVirtual(), n.quad(c, q)), same(0x4E20CC00, "fmla", "4s"), n.quad(a, q), n.quad(b, q))
	})
}

func (n neon) orAnd(a, b, c vec) vec { return n.do(or, a, n.do(and, b, c)) }

func (n neon) xor3(a, b, c vec) vec { return n.do(xor, a, n.do(xor, b, c)) }

func (n neon) highHalves(a, b vec) vec { return n.each(same(0x4E406800, "trn2", "8h"), a, b) }

func (n neon) compare(o op, a, b vec) mask { return mask(n.do(o, a, b)) }

func (n neon) pick(m mask, yes, no vec) vec {
	return quads(func(q int) int {
		return n.into(n.move(n.p.newVirtual(), m.regs[q]), same(0x6E601C00, "bsl", "16b"), n.quad(yes, q), n.quad(no, q))
	})
}

func (n neon) orWhere(m mask, a, bits vec) vec { return n.orAnd(a, vec(m), bits) }

func (n neon) jumpIfZero(a vec, label string) {
	either := n.result(neonWords[or], a.regs[0], a.regs[1])
	n.native(n.result(same(0x6EA0A400, "umaxp", "4s"), either, either), "FMOVD F%d, R2")
	n.p.line("CBZ R2, %s", label)
}

func (n neon) laneOfQuad(a vec, i int) vec {
	return n.each(word{0x4E040400 | uint32(i)<<19, fmt.Sprintf("dup D.4s, N.s[%d]", i)}, a)
}

func (n neon) swapQuads(a vec, _ int) vec { return vec{regs: [2]int{a.regs[1], a.regs[0]}} }

func (n neon) octets(a vec) vec {
	return vec{regs: [2]int{
		n.result(word{0x2F10A400, "uxtl D.4s, N.4h"}, a.regs[0]),
		n.result(word{0x6F10A400, "uxtl2 D.4s, N.8h"}, a.regs[0]),
	}}
}

func (neon) lookUp(_, _ vec) vec { panic("NEON looks up bytes only") }

func (n neon) mergeQuads(a vec) vec {
	return vec{regs: [2]int{
		n.result(same(0x4E803800, "zip1", "4s"), a.regs[:]...),
		n.result(same(0x4E807800, "zip2", "4s"), a.regs[:]...),
	}}
}

func (n neon) splitQuads(a, b vec) (even, odd vec) {
	return vec{regs: [2]int{a.regs[0], b.regs[0]}}, vec{regs: [2]int{a.regs[1], b.regs[1]}}
}

func (n neon) packNibbles(a, b vec) vec {
	for _, r := range append(a.regs[:], b.regs[:]...) {
		n.into(r, word{0x6F341400, "usra D.4s, N.4s, #12"}, r)
	}
	v := n.do(lookup8, n.each(lowHalves, a, b), n.p.bytes(pairBytes))
	return vec{regs: [2]int{
		n.result(same(0x4E403800, "zip1", "8h"), v.regs[:]...),
		n.result(same(0x4E407800, "zip2", "8h"), v.regs[:]...),
	}}
}

func (n neon) scaleFP4(codes, scale vec) vec {
	// Move each code to its lane's top byte, look up twice its value there,
	// and convert from fixed point. The other bytes are 0, and look up 0.
	shifts := n.p.table(func(i int) uint32 { return uint32(24 - 4*i) })
	codes = n.do(and, n.do(leftBy, codes, shifts), n.p.splat(0x0F000000))
	doubled := n.do(lookup8, n.p.bytes(func(i int) int { return int(2 * fp4Values[i]) }), codes)
	return n.do(fmul, n.each(word{0x4F27E400, "scvtf D.4s, N.4s, #25"}, doubled), scale)
}

func (n neon) enter() {
	n.p.line("MOVD a+0(FP), R0")
	n.p.line("MOVD $pool<>(SB), R1")
}

func (n neon) leave() { n.p.line("RET") }

func (n neon) arg(field string) reg {
	r := n.p.newReg()
	n.p.line("MOVD args_%s(R0), %s", field, r)
	return r
}

func (n neon) argLanes(field string) vec {
	n.p.line("ADD $args_%s, R0, R2", field)
	return n.spread(mem{base: "R2"})
}

func (n neon) raise(field string) {
	n.p.line("MOVW $1, R2")
	n.p.line("MOVW R2, args_%s(R0)", field)
}

func (n neon) addArg(r reg, field string) {
	n.p.line("MOVD args_%s(R0), R2", field)
	n.p.line("ADD R2, %s", r)
}

func (n neon) clone(r reg) reg {
	c := n.p.newReg()
	n.p.line("MOVD %s, %s", r, c)
	return c
}

func (n neon) set(to, from reg) { n.p.line("MOVD %s, %s", from, to) }

func (n neon) advance(r reg, bytes int) { n.p.line("ADD $%d, %s", bytes, r) }

func (n neon) entry(table reg, index mem) mem {
	n.p.line("MOVBU %v, R2", index)
	n.p.line("ADD R2<<2, %s, R2", table)
	return mem{base: "R2"}
}

func (n neon) copy32(to, from mem) {
	n.p.line("MOVWU %v, R2", from)
	n.p.line("MOVW R2, %v", to)
}

func (n neon) displace(at mem, by reg) mem {
	n.p.line("ADD %s, %s, R2", by, at.base)
	return mem{"R2", at.offset}
}

func (n neon) prefetch(at mem) { n.p.line("PRFM %v, PLDL1KEEP", at) }

func (n neon) countDown(r reg, by int, label string) {
	n.p.line("SUBS $%d, %s", by, r)
	n.p.line("BGT %s", label)
}

func (n neon) jumpIfBelow(a, b reg, label string) {
	n.p.line("CMP %s, %s", b, a)
	n.p.line("BLO %s", label)
}

func (n neon) jump(label string) { n.p.line("B %s", label) }
