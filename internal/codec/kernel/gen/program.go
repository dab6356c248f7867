package main

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"log"
	"slices"
	"strings"
)

const (
	signBit   = 0x80000000
	absMask   = 0x7FFFFFFF
	maxFinite = 0x7F7FFFFF
	infBits   = 0x7F800000
	nanBits   = 0x7FC00000
	oneBits   = 0x3F800000
	cacheLine = 64
)

// program is a kernel being written.
type program struct {
	machine
	target
	code    []instruction
	loops   [][2]int // First and last instruction of each, inner ones first.
	virtual int      // Vector registers made so far.
	labels  int
	free    []reg // General-purpose registers not yet taken.

	pool    *pool
	hoisted map[string]int // The constants that stay in registers.
	uses    map[string]int // Of each constant, on the usual path.
	rare    int            // How many ifAny bodies are open.
}

// instruction is one line, which needs the physical numbers of its virtual registers.
type instruction struct {
	regs []int
	text func(physical []int) string
}

func (p *program) emit(text func([]int) string, regs ...int) {
	p.code = append(p.code, instruction{regs, text})
}

// line emits an instruction that has no vector register.
func (p *program) line(format string, a ...any) {
	p.emit(func([]int) string { return "\t" + fmt.Sprintf(format, a...) })
}

func (p *program) newVirtual() int {
	p.virtual++
	return p.virtual
}

func (p *program) newReg() reg {
	r := p.free[0]
	p.free = p.free[1:]
	return r
}

func (p *program) newLabel(name string) string {
	p.labels++
	return fmt.Sprint(name, p.labels)
}

func (p *program) place(label string) { p.emit(func([]int) string { return label + ":" }) }

// loop emits a body that ends in a jump back to the label it is given.
func (p *program) loop(body func(again string)) {
	label, start := p.newLabel("loop"), len(p.code)
	p.place(label)
	body(label)
	p.loops = append(p.loops, [2]int{start, len(p.code) - 1})
}

// repeat runs a body while the field of args, counted down in steps, is positive, and at least once.
func (p *program) repeat(field string, step int, body func()) {
	n := p.arg(field)
	p.loop(func(again string) {
		body()
		p.countDown(n, step, again)
	})
}

// eachRow runs a body args.count times for each of args.rows, and moves the
// tensor's pointer over args.gap bytes between rows.
func (p *program) eachRow(tensor reg, body func()) {
	p.repeat("rows", 1, func() {
		p.repeat("count", 1, body)
		p.addArg(tensor, "gap")
	})
}

// ifAny runs a body, which should be rare, if any bit of a is set.
func (p *program) ifAny(a vec, body func()) {
	label := p.newLabel("usual")
	p.jumpIfZero(a, label)
	p.rare++
	body()
	p.rare--
	p.place(label)
}

// table is the constant whose lane i is f(i).
func (p *program) table(f func(i int) uint32) vec {
	var b []byte
	for i := range p.lanes {
		b = binary.LittleEndian.AppendUint32(b, f(i))
	}
	return vec{constant: string(b)}
}

func (p *program) splat(x uint32) vec { return p.table(func(int) uint32 { return x }) }

func (p *program) splat16(x uint32) vec { return p.splat(x * 0x00010001) }

func (p *program) splat8(x uint32) vec { return p.splat(x * 0x01010101) }

// bytes is the constant whose byte i in every quad is f(i).
func (p *program) bytes(f func(i int) int) vec {
	b := make([]byte, 4*p.lanes)
	for i := range b {
		b[i] = byte(f(i % 16))
	}
	return vec{constant: string(b)}
}

// use counts a use of a constant, and returns the register that it stays in, or 0.
func (p *program) use(constant string) int {
	if p.rare == 0 {
		p.uses[constant]++
	}
	return p.hoisted[constant]
}

// inRegister returns a register that holds a constant.
func (p *program) inRegister(constant string) int {
	r := p.use(constant)
	if r == 0 {
		r = p.newVirtual()
		p.loadConstant(r, p.pool.offset(constant))
	}
	return r
}

func (p *program) abs(x vec) vec { return p.do(and, x, p.splat(absMask)) }

// final is what to store for x: the sum if the mode adds, with any NaN
// replaced by the canonical one, and rounded if the store will not do that.
func (p *program) final(x vec, c cell, to mem, m mode) vec {
	if m == added {
		x = p.do(fadd, x, p.load(c, to))
	}
	x = p.pick(p.compare(fequal, x, x), x, p.splat(nanBits))
	if c == bf16 {
		odd := p.do(and, p.shift(right, x, 16), p.splat(1))
		x = p.do(add, p.do(add, x, p.splat(0x7FFF)), odd)
	}
	return x
}

// pairs joins each two neighbouring lanes of a, then of b.
func (p *program) pairs(o op, a, b vec) vec { return p.do(o, p.do(evens, a, b), p.do(odds, a, b)) }

// totals folds n vectors in memory into one, by maximum or add. With as many as
// there are lanes, lane i is the total of vector i.
func (p *program) totals(o op, from mem, n int) vec {
	if n == 1 {
		return p.load(f32, from)
	}
	a, b := p.totals(o, from, n/2), p.totals(o, mem{from.base, from.offset + 4*p.lanes*n/2}, n/2)
	if n <= 4 {
		return p.pairs(o, a, b)
	}
	even, odd := p.splitQuads(a, b)
	return p.do(o, even, odd)
}

// pairBytes is the shuffle that swaps the middle two bytes of each lane.
func pairBytes(i int) int { return i&^3 | i&1<<1 | i>>1&1 }

// assemble writes a kernel, with as many constants in registers as will fit,
// the most used first.
func assemble(t target, constants *pool, k kernel) string {
	write := func(hoist []string) *program {
		p := &program{target: t, pool: constants, hoisted: map[string]int{}, uses: map[string]int{}}
		p.machine = t.machine(p)
		p.enter()
		for _, c := range hoist {
			p.hoisted[c] = p.newVirtual()
			p.loadConstant(p.hoisted[c], constants.offset(c))
		}
		k.body(p)
		p.leave()
		return p
	}
	uses := write(nil).uses
	hoist := slices.DeleteFunc(slices.Clone(constants.entries), func(c string) bool { return uses[c] == 0 })
	slices.SortStableFunc(hoist, func(a, b string) int { return cmp.Compare(uses[b], uses[a]) })
	for n := len(hoist); n >= 0; n-- {
		if text, ok := write(hoist[:n]).allocate(); ok {
			return text
		}
	}
	log.Fatalf("%s%s needs more than %d registers", k.name, t.name, t.registers)
	return ""
}

// allocate gives out physical registers in one scan, and reports whether there were enough.
func (p *program) allocate() (string, bool) {
	first, last := map[int]int{}, map[int]int{}
	for i, in := range p.code {
		for _, r := range in.regs {
			first[r], last[r] = cmp.Or(first[r], i), i
		}
	}
	for _, loop := range p.loops {
		for r := range first {
			if first[r] < loop[0] && last[r] >= loop[0] {
				last[r] = max(last[r], loop[1])
			}
		}
	}
	var text strings.Builder
	physical, holder := map[int]int{}, make([]int, p.registers)
	for i, in := range p.code {
		numbers := make([]int, len(in.regs))
		for j, r := range in.regs {
			if _, ok := physical[r]; !ok {
				// Taking over an input that dies here turns a copy into nothing.
				n := slices.IndexFunc(holder, func(h int) bool { return last[h] == i })
				if n < 0 {
					n = slices.IndexFunc(holder, func(h int) bool { return last[h] < i })
				}
				if n < 0 {
					return "", false
				}
				physical[r], holder[n] = n, r
			}
			numbers[j] = physical[r]
		}
		if line := in.text(numbers); line != "" {
			text.WriteString(line + "\n")
		}
	}
	return text.String(), true
}

// pool is the constants of one file, each as wide as a physical register.
type pool struct{ entries []string }

func (c *pool) offset(constant string) int {
	if !slices.Contains(c.entries, constant) {
		c.entries = append(c.entries, constant)
	}
	return slices.Index(c.entries, constant) * len(constant)
}

func (c *pool) String() string {
	var text strings.Builder
	width := len(c.entries[0])
	for i, entry := range c.entries {
		fmt.Fprintf(&text, "DATA pool<>+%d(SB)/%d, $\"", i*width, width)
		for _, b := range []byte(entry) {
			fmt.Fprintf(&text, `\x%02x`, b)
		}
		text.WriteString("\"\n")
	}
	fmt.Fprintf(&text, "GLOBL pool<>(SB), RODATA|NOPTR, $%d\n", len(c.entries)*width)
	return text.String()
}
