package gpucodec

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/mxcomm/mxcomm/internal/codec/delta"
	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/codec/gpukernel"
	"github.com/mxcomm/mxcomm/internal/gpu/driver/drivertest"
)

var (
	le        = binary.LittleEndian
	eachDType = []format.DType{format.BFloat16, format.Float16, format.Float32}
)

// weights returns Gaussian weights before and after a step of about this rate. Float16 takes bfloat16's bits.
func weights(t format.DType, count int, rate float64, r *rand.Rand) (before, after []byte) {
	put := func(memory []byte, x float64) []byte {
		bits := math.Float32bits(float32(x))
		if t == format.Float32 {
			return le.AppendUint32(memory, bits)
		}
		return le.AppendUint16(memory, uint16((bits+0x8000)>>16))
	}
	for range count {
		w := 0.028 * r.NormFloat64()
		before, after = put(before, w), put(after, w+0.25*rate*r.NormFloat64())
	}
	return before, after
}

func noise(size int, r *rand.Rand) []byte {
	memory := make([]byte, size)
	for i := range memory {
		memory[i] = byte(r.Uint32())
	}
	return memory
}

// upload gives data an allocation of just its size, so that the stand-in and compute-sanitizer see any access beyond it.
func upload(t testing.TB, d *Device, data []byte) uintptr {
	address := alloc(t, d, len(data))
	check(errors.Join(d.context.Upload(0, address, data), d.context.Synchronize(0)))
	return address
}

func download(d *Device, address uintptr, size int) []byte {
	data := make([]byte, size)
	check(errors.Join(d.context.Download(0, data, address), d.context.Synchronize(0)))
	return data
}

func newVerdict(t testing.TB, d *Device) uintptr {
	return upload(t, d, make([]byte, gpukernel.DeltaVerdictBytes))
}

func readVerdict(d *Device, verdict uintptr) (rank int, err error) {
	return gpukernel.DeltaVerdict(le.Uint32(download(d, verdict, 4)))
}

func encodeOnCPU(t format.DType, before, after []byte) []byte {
	message := make([]byte, delta.Bound(len(after)/t.Size(), t))
	return message[:delta.Encode(message, after, bytes.Clone(before), t)]
}

// receive puts a message on the device, with a base and room for the values.
func receive(t testing.TB, d *Device, dtype format.DType, base, message []byte, rank int) gpukernel.DeltaMessage {
	count := len(base) / dtype.Size()
	return gpukernel.DeltaMessage{
		Values: alloc(t, d, len(base)), Base: upload(t, d, base), Bytes: upload(t, d, message),
		Count: count, Based: count, Room: len(message), Rank: rank,
	}
}

func deltaTrier(t *testing.T, d *Device) func(deltaTrial) {
	const size = 16 << 20
	memory, random := alloc(t, d, size), rand.New(rand.NewPCG(2, 2))
	return func(tr deltaTrial) {
		t.Helper()
		if err := tr.run(must(d.module(gpukernel.Delta)), memory, size, random); err != nil {
			t.Fatalf("%v, %d bytes of values and %d of base, skew %d: %v", tr.dtype, len(tr.values), len(tr.base), tr.skew, err)
		}
	}
}

// These tests share each device, because opening one and its self-tests take longer than most of them.
func TestDelta(t *testing.T) {
	everywhere(t, func(t *testing.T, d *Device) {
		run := func(name string, test func(*testing.T, *Device)) { t.Run(name, func(t *testing.T) { test(t, d) }) }
		run("RandomValuesMatchTheCPU", testRandomValuesMatchTheCPU)
		run("LimitsOfTheFormat", testLimitsOfTheFormat)
		run("ManyTiles", testManyTiles)
		run("NoStrayAccess", testNoStrayAccess)
		run("ManyMessages", testManyMessages)
		run("DamageIsRefused", testDamageIsRefused)
		run("CopiesAtAnyAlignment", testCopiesAtAnyAlignment)
	})
}

func testRandomValuesMatchTheCPU(t *testing.T, d *Device) {
	try, r := deltaTrier(t, d), rand.New(rand.NewPCG(4, uint64(len(d.context.Platform))))
	for i := range *trials / 2 {
		dtype := eachDType[i%3]
		count := pick(r, r.IntN(20), 1016+r.IntN(17), r.IntN(3000), delta.TileValues-9+r.IntN(19), r.IntN(3*delta.TileValues))
		before, after := changingValues(dtype, count, r)
		switch r.IntN(8) {
		case 0, 1:
			before, after = weights(dtype, count, pick(r, 0, 1e-6, 1e-5, 1e-4, 6e-4, 1e-2, 1), r)
		case 2:
			before, after = pick(r, before, make([]byte, len(before))), noise(len(after), r)
		}
		if r.IntN(5) == 0 {
			before = before[:r.IntN(count/delta.TileValues+1)*delta.TileValues*dtype.Size()]
		}
		try(deltaTrial{dtype, after, before, pick(r, 0, r.IntN(16)&^(dtype.Size()-1))})
	}
}

// The rules of the format change with the number of changes, and with a block's length beside a raw one's.
func testLimitsOfTheFormat(t *testing.T, d *Device) {
	try := deltaTrier(t, d)
	step := func(count, changes int, base, by uint16) {
		var before, after []byte
		for i := range count {
			before, after = le.AppendUint16(before, base), le.AppendUint16(after, base+by*uint16(min((i+changes)/count, 1)))
		}
		try(deltaTrial{dtype: format.BFloat16, values: after, base: before})
	}
	try(deltaTrial{dtype: format.Float32})
	for _, changes := range []int{1, 96, 97, 1024} {
		for _, base := range []uint16{0, 0x3C80, 0x7F80, 0xFFFF} {
			for _, by := range []uint16{1, 4, 400, 0x8000} {
				step(1024, changes, base, by)
			}
		}
	}
	// Each of these changes is an escape, so one of the blocks is the first to be raw.
	for changes := 664; changes < 672; changes++ {
		step(1024, changes, 0, 100)
	}
	for count := 1; count < 12; count++ {
		step(count, 1, 0x3C80, 1)
	}
}

// With more tiles than blocks that gather them, each of those takes several.
func testManyTiles(t *testing.T, d *Device) {
	r := rand.New(rand.NewPCG(5, 5))
	count := (26*d.context.Multiprocessors+1)*delta.TileValues + 5
	base, values := changingValues(format.BFloat16, count, r)
	copy(values[2*delta.TileValues:], base[2*delta.TileValues:6*delta.TileValues])
	want := encodeOnCPU(format.BFloat16, base, values)
	m := receive(t, d, format.BFloat16, base, make([]byte, delta.Bound(count, format.BFloat16)), 0)
	m.Values = upload(t, d, values)
	check(d.EncodeDelta(0, format.BFloat16, m, alloc(t, d, gpukernel.DeltaScratchBytes(count, format.BFloat16))))
	if !bytes.Equal(download(d, m.Bytes, len(want)), want) || !bytes.Equal(download(d, m.Base, len(base)), values) {
		t.Error("the message or the base differs from the CPU's")
	}
}

// Raw blocks fill the message and the scratch memory, and unaligned values end with their allocation.
func testNoStrayAccess(t *testing.T, d *Device) {
	r := rand.New(rand.NewPCG(6, 6))
	for _, dtype := range eachDType {
		for _, count := range []int{1, 8, 1031, delta.TileValues + 16} {
			size, verdict := count*dtype.Size(), newVerdict(t, d)
			values := noise(dtype.Size()+size, r)
			m := gpukernel.DeltaMessage{Values: upload(t, d, values) + uintptr(dtype.Size()), Count: count, Room: delta.Bound(count, dtype)}
			m.Bytes = alloc(t, d, m.Room)
			check(d.EncodeDelta(0, dtype, m, alloc(t, d, gpukernel.DeltaScratchBytes(count, dtype))))
			m.Values = alloc(t, d, len(values)) + uintptr(dtype.Size())
			check(d.DecodeDelta(0, dtype, []gpukernel.DeltaMessage{m}, verdict))
			if _, err := readVerdict(d, verdict); err != nil || !bytes.Equal(download(d, m.Values, size), values[dtype.Size():]) {
				t.Errorf("%d values of %v did not come back: %v", count, dtype, err)
			}
		}
	}
}

func testManyMessages(t *testing.T, d *Device) {
	r, verdict := rand.New(rand.NewPCG(7, 7)), newVerdict(t, d)
	var list []gpukernel.DeltaMessage
	var want [][]byte
	for rank := range 100 {
		before, after := changingValues(format.Float16, pick(r, 0, 9, 70, 300, 1100, delta.TileValues+1), r)
		list, want = append(list, receive(t, d, format.Float16, before, encodeOnCPU(format.Float16, before, after), rank)), append(want, after)
	}
	check(errors.Join(d.DecodeDelta(0, format.Float16, list, verdict), d.AssertDelta(0, verdict)))
	for i, m := range list {
		if !bytes.Equal(download(d, m.Values, len(want[i])), want[i]) || !bytes.Equal(download(d, m.Base, len(want[i])), want[i]) {
			t.Errorf("the values or the base of message %d differ", i)
		}
	}
}

// damage spoils a message: its head, an entry, a block's header or any other part.
func damage(message []byte, count int, r *rand.Rand) []byte {
	message = bytes.Clone(message)
	at := pick(r, r.IntN(delta.Unchanged(count)), delta.Unchanged(count)+r.IntN(8), r.IntN(len(message)), r.IntN(len(message))) % len(message)
	switch r.IntN(8) {
	case 0:
		return message[:max(at, 1)]
	case 1:
		clear(message[at:min(at+r.IntN(300), len(message))])
	case 2:
		copy(message[at:], noise(r.IntN(300), r))
	case 3:
		le.PutUint32(message[at&^3:], pick[uint32](r, 0, 1, 1<<30, math.MaxUint32, 512<<16, 1<<16|96, 1<<16|255<<8))
	default:
		message[at] ^= 1 << r.IntN(8)
	}
	return message
}

func testDamageIsRefused(t *testing.T, d *Device) {
	r, causes := rand.New(rand.NewPCG(8, uint64(len(d.context.Platform)))), map[error]int{}
	for i := range *trials {
		dtype, count := eachDType[i%3], pick(r, r.IntN(3), 700, 1024, 2050, 2050, delta.TileValues+600)
		base, values := changingValues(dtype, count, r)
		message, sender := damage(encodeOnCPU(dtype, base, values), count, r), r.IntN(gpukernel.MaxDeltaRank)>>r.IntN(32)
		m, verdict := receive(t, d, dtype, base, message, sender), newVerdict(t, d)
		check(d.DecodeDelta(0, dtype, []gpukernel.DeltaMessage{m}, verdict))
		rank, got := readVerdict(d, verdict)
		want := delta.Decode(make([]byte, len(values)), base, message, dtype)
		// The CPU stops at the first bad tile, and leaves a list that is out of order to the checksum.
		stricter := errors.Is(want, delta.ErrChecksum) && errors.Is(got, delta.ErrDamaged)
		if !errors.Is(want, got) && !stricter || got != nil && rank != sender {
			t.Fatalf("trial %d: rank %d is refused with %v, want rank %d and %v", i, rank, got, sender, want)
		}
		if causes[got]++; got == nil && !bytes.Equal(download(d, m.Values, len(values)), values) {
			t.Fatalf("trial %d: wrong values were accepted", i)
		}
	}
	if causes[delta.ErrDamaged] == 0 || causes[delta.ErrChecksum] == 0 {
		t.Errorf("the trials miss a cause: %v", causes)
	}
}

// A failed assertion ends the use of a GPU for its whole process, so a child makes it.
func TestAssertDeltaEndsTheStream(t *testing.T) {
	const variable = "MXCOMM_TEST_DELTA_CAUSE"
	everywhere(t, func(t *testing.T, d *Device) {
		if cause := os.Getenv(variable); cause != "" {
			base, values := weights(format.BFloat16, 2000, 1e-4, rand.New(rand.NewPCG(9, 9)))
			message, verdict := encodeOnCPU(format.BFloat16, base, values), newVerdict(t, d)
			if base[0] ^= 1; cause == delta.ErrDamaged.Error() {
				message[4]++
			}
			check(d.DecodeDelta(0, format.BFloat16, []gpukernel.DeltaMessage{receive(t, d, format.BFloat16, base, message, 1003)}, verdict))
			fmt.Println("the stream ended:", errors.Join(d.AssertDelta(0, verdict), d.context.Synchronize(0)))
			os.Exit(3)
		}
		for _, cause := range []error{delta.ErrChecksum, delta.ErrDamaged} {
			child := exec.Command(os.Args[0], "-test.run", t.Name())
			child.Env = append(os.Environ(), variable+"="+cause.Error())
			output, err := child.CombinedOutput()
			t.Logf("%s", output)
			// A trap on AMD shows no text, and its runtime may end the process.
			shown := strings.Contains(string(output), "mxcomm: what rank 1003 sent does not decode: "+cause.Error())
			if err == nil || strings.Contains(string(output), "ended: <nil>") || !shown && !strings.HasSuffix(t.Name(), "hardware/hip") {
				t.Errorf("the child ended with %v, want a failed stream and %q", err, cause)
			}
		}
	})
}

func testCopiesAtAnyAlignment(t *testing.T, d *Device) {
	r := rand.New(rand.NewPCG(10, 10))
	source, want := noise(1<<16, r), noise(4<<20, r)
	from, to, end := upload(t, d, source), upload(t, d, want), 0
	var list []gpukernel.Copy
	for range gpukernel.MaxCopies + 30 {
		size := pick(r, 0, r.IntN(40), r.IntN(3000), r.IntN(20000))
		start, at := r.IntN(len(source)-size), end+r.IntN(20)
		end = at + copy(want[at:], source[start:start+size])
		list = append(list, gpukernel.Copy{To: uint64(to) + uint64(at), From: uint64(from) + uint64(start), Bytes: uint64(size)})
	}
	if check(d.Copy(0, list)); !bytes.Equal(download(d, to, len(want)), want) {
		t.Error("the copies differ from the CPU's")
	}
}

func TestDeltaChecksItsArguments(t *testing.T) {
	drivertest.Use(t)
	d, launches := drivertest.Open(t, Open, "cuda"), drivertest.Setting(t, "launches")
	check(d.PrepareDelta())
	type message = gpukernel.DeltaMessage
	at, before := alloc(t, d, 1<<20), launches.Load()
	good := message{Values: at, Base: at, Bytes: at, Count: 9000, Based: 9000}
	refused := map[string]error{
		"type":    d.EncodeDelta(0, format.Float16+1, good, at),
		"scratch": d.EncodeDelta(0, format.Float32, good, at+8),
		"verdict": d.DecodeDelta(0, format.Float32, []message{good}, 0),
		"rank":    d.DecodeDelta(0, format.Float32, []message{{Bytes: at, Rank: -1}}, at),
		"room":    d.DecodeDelta(0, format.Float32, []message{{Bytes: at, Room: -1}}, at),
		"assert":  d.AssertDelta(0, at+2),
		"copy":    d.Copy(0, []gpukernel.Copy{{To: uint64(at), Bytes: 1}}),
	}
	for name, spoil := range map[string]func(*message){
		"values": func(m *message) { m.Values += 2 }, "base": func(m *message) { m.Base = 0 }, "bytes": func(m *message) { m.Bytes += 4 },
		"count": func(m *message) { m.Count, m.Based = delta.MaxValues+1, 0 }, "short base": func(m *message) { m.Based = 1024 },
		"long base": func(m *message) { m.Based = 2 * delta.TileValues },
	} {
		bad := good
		spoil(&bad)
		refused["encoded "+name] = d.EncodeDelta(0, format.Float32, bad, at)
		refused["decoded "+name] = d.DecodeDelta(0, format.Float32, []message{good, bad}, at)
	}
	for name, err := range refused {
		if err == nil {
			t.Errorf("a bad %s was accepted", name)
		}
	}
	if n := launches.Load() - before; n != 0 {
		t.Errorf("refused calls made %d launches", n)
	}
}

func TestDeltaSelfTestFindsAFaultyDevice(t *testing.T) {
	drivertest.Use(t)
	d := drivertest.Open(t, Open, "cuda")
	drivertest.Setting(t, "corrupt").Store(1)
	if err := d.PrepareDelta(); err == nil || !strings.Contains(err.Error(), "self-test of delta") {
		t.Errorf("got %v, want a failed self-test", err)
	}
}
