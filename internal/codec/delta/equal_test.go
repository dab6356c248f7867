//go:build unix

package delta

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"runtime"
	"runtime/debug"
	"testing"

	"golang.org/x/sys/cpu"
	"golang.org/x/sys/unix"

	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/codec/kernel"
)

// arena is memory between two pages that fault when touched.
type arena []byte

// arenaBytes is a whole number of pages everywhere, and holds the largest test.
const arenaBytes = 128 << 10

func newArena(t testing.TB) arena {
	page := os.Getpagesize()
	b, err := unix.Mmap(-1, 0, arenaBytes+2*page, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err == nil {
		t.Cleanup(func() { _ = unix.Munmap(b) })
		err = unix.Mprotect(b[page:page+arenaBytes], unix.PROT_READ|unix.PROT_WRITE)
	}
	if err != nil {
		t.Fatal(err)
	}
	return b[page : page+arenaBytes]
}

// hold copies b against the arena's start, against its end, or an odd number of 16-bit values into it.
func (a arena) hold(b []byte, place int) []byte {
	a = a[[]int{0, len(a) - len(b), 2 + 4*(place%16)}[place%3]:]
	copy(a, b)
	return a[:len(b):len(b)]
}

// checker holds the kernel in use to the reference, between guard pages.
type checker struct {
	values, base, message arena
	coders                map[format.DType][]*coder // They last, so that their scratch memory is stale.
}

func newChecker(t testing.TB) *checker {
	ch := &checker{newArena(t), newArena(t), newArena(t), map[format.DType][]*coder{}}
	for _, dtype := range dtypes {
		ch.coders[dtype] = bothCoders(dtype)
	}
	return ch
}

// encode returns the message on which both agree, and which both decode to the values.
func (ch *checker) encode(t testing.TB, before, after []byte, dtype format.DType, place int) (want []byte) {
	t.Helper()
	for _, c := range ch.coders[dtype] {
		values, base := ch.values.hold(after, place), ch.base.hold(before, place)
		message := ch.message.hold(bytes.Repeat([]byte{0xFF}, Bound(len(after)/dtype.Size(), dtype)), place)
		if message = message[:c.encode(message, values, base)]; want == nil {
			want = bytes.Clone(message)
		}
		if !bytes.Equal(message, want) || !bytes.Equal(values, after) || !bytes.HasPrefix(after, base) {
			t.Fatalf("%s, %v, case %d: the message, the values or the base differ", c.kernel.name(), dtype, place)
		}
	}
	if got, err := ch.decode(t, before, want, len(after), dtype, place); err != nil || !bytes.Equal(got, after) {
		t.Fatalf("%v, case %d: other values came back: %v", dtype, place, err)
	}
	return want
}

// decode returns the values or the error on which both agree.
func (ch *checker) decode(t testing.TB, before, message []byte, size int, dtype format.DType, place int) (want []byte, wantErr error) {
	t.Helper()
	for i, c := range ch.coders[dtype] {
		values, base := ch.values.hold(bytes.Repeat([]byte{0xFF}, size), place), ch.base.hold(before, place)
		err := c.decode(values, base, ch.message.hold(message, place))
		if i == 0 {
			want, wantErr = bytes.Clone(values), err
		}
		if fmt.Sprint(err) != fmt.Sprint(wantErr) {
			t.Fatalf("%s, %v, case %d: got %v, want %v", c.kernel.name(), dtype, place, err, wantErr)
		}
		if err == nil && (!bytes.Equal(values, want) || !bytes.HasPrefix(want, base)) {
			t.Fatalf("%s, %v, case %d: the values or the base differ", c.kernel.name(), dtype, place)
		}
	}
	return want, wantErr
}

func TestKernelFollowsTheOtherCodecs(t *testing.T) {
	name, err := kernel.Name()
	want := "scalar"
	if runtime.GOARCH == "amd64" && name != "scalar" && cpu.X86.HasBMI2 {
		want = "avx2"
	}
	if err != nil || Kernel() != want {
		t.Errorf("got %s beside %s, want %s: %v", Kernel(), name, want, err)
	}
}

func TestKernelEqualsReference(t *testing.T) {
	ch, r := newChecker(t), rand.New(rand.NewPCG(1, 2))
	for _, dtype := range dtypes {
		for i := range 150 {
			count := []int{1 + r.IntN(200), blockValues * (1 + r.IntN(9)), r.IntN(2*TileValues + 2000), r.IntN(3000)}[i%4]
			before, after := mixed(r, count, dtype)
			if i%7 == 0 {
				before = before[:r.IntN(count/TileValues+1)*TileValues*dtype.Size()]
			}
			ch.encode(t, before, after, dtype, i)
		}
		for i, rate := range []float64{0, 1e-6, 1e-5, 1e-4, 6e-4, 1e-2, 1} {
			before, after := weights(TileValues+1001, dtype, rate, 3)
			ch.encode(t, before, after, dtype, i)
		}
	}
}

func TestKernelRefusesWhatReferenceDoes(t *testing.T) {
	ch, r := newChecker(t), rand.New(rand.NewPCG(3, 4))
	for _, dtype := range dtypes {
		for range 60 {
			before, after := mixed(r, 1+r.IntN(1500), dtype)
			sound := encoded(before, after, dtype)
			for i := range 15 {
				message := bytes.Clone(sound)
				damage := message[r.IntN(len(message)):]
				if blocks := headers(sound); i%2 == 0 && len(blocks) > 0 {
					damage = message[blocks[r.IntN(len(blocks))]+r.IntN(2):]
				}
				if damage[0] ^= 1 << r.IntN(8); i%5 == 1 {
					copy(damage, bytes.Repeat([]byte{[]byte{0, 0x80, 0xFF}[r.IntN(3)]}, r.IntN(2000)))
				}
				if got, err := ch.decode(t, before, message, len(after), dtype, i); err == nil && !bytes.Equal(got, after) {
					t.Fatalf("%v: a damaged message gave other values", dtype)
				}
			}
		}
	}
}

func TestUnchangedBaseIsNotWritten(t *testing.T) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	for _, dtype := range dtypes {
		before, after := weights(TileValues+3000, dtype, 0, 4)
		memory := newArena(t)
		base := memory.hold(before, 0)
		if err := unix.Mprotect(memory, unix.PROT_READ); err != nil {
			t.Fatal(err)
		}
		message, got := make([]byte, Bound(TileValues+3000, dtype)), make([]byte, len(after))
		Encode(message, after, base, dtype)
		if err := Decode(got, base, message, dtype); err != nil || !bytes.Equal(got, after) {
			t.Errorf("%v: other values came back: %v", dtype, err)
		}
	}
}

// Two mappings of one file stand in for two processes, which the race detector cannot connect either.
func TestMessageMayChangeWhileItIsRead(t *testing.T) {
	before, after := mixed(rand.New(rand.NewPCG(5, 6)), TileValues, format.BFloat16)
	sound, path := encoded(before, after, format.BFloat16), t.TempDir()+"/message"
	if err := os.WriteFile(path, sound, 0o600); err != nil {
		t.Fatal(err)
	}
	mapped := func() []byte {
		file, err := os.OpenFile(path, os.O_RDWR, 0)
		if err != nil {
			t.Fatal(err)
		}
		defer file.Close()
		memory, err := unix.Mmap(int(file.Fd()), 0, len(sound), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = unix.Munmap(memory) })
		return memory
	}
	ours, theirs := mapped(), mapped()
	stop, stopped := make(chan struct{}), make(chan struct{})
	defer func() { close(stop); <-stopped }()
	go func() {
		defer close(stopped)
		r, words := rand.New(rand.NewPCG(7, 8)), append(headers(sound), 0, headBytes)
		for {
			select {
			case <-stop:
				return
			default:
				for _, at := range []int{words[r.IntN(len(words))] + r.IntN(4), r.IntN(len(sound))} {
					theirs[at] = byte(r.Uint32())
					runtime.Gosched()
					theirs[at] = sound[at]
				}
			}
		}
	}()
	ch := newChecker(t)
	for _, c := range ch.coders[format.BFloat16] {
		for i := range 400 {
			got := ch.values.hold(before, i)
			if err := c.decode(got, ch.base.hold(before, i), ours); err == nil && !bytes.Equal(got, after) {
				t.Fatalf("%s gave other values", c.kernel.name())
			}
		}
	}
}
