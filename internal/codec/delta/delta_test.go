package delta

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

func TestRoundTrip(t *testing.T) {
	for _, dtype := range dtypes {
		for _, count := range []int{0, 1, 1023, 1025, 3*TileValues + 77} {
			for _, rate := range []float64{0, 1e-6, 1e-4, 6e-4, 1} {
				before, after := weights(count, dtype, rate, 1)
				roundTrip(t, before, after, dtype)
			}
		}
	}
}

// Every pattern is a value and a base, so every NaN payload is too. A float32 has it in each half.
func TestEveryBitPatternSurvives(t *testing.T) {
	for _, dtype := range dtypes {
		patterns := func(step func(i int) int) (memory []byte) {
			for i := range 1 << 16 {
				for range planes(dtype) {
					memory = le.AppendUint16(memory, uint16(i+step(i)))
				}
			}
			return memory
		}
		all := patterns(func(int) int { return 0 })
		roundTrip(t, nil, all, dtype)
		for _, step := range []func(i int) int{
			func(int) int { return 1 },
			func(i int) int { return i%41 - 20 },
			func(i int) int { return i % 16 / 15 << 15 }, // Few enough signs flip to be listed.
			func(i int) int { return i % 4 / 3 * i },
		} {
			other := patterns(step)
			roundTrip(t, other, all, dtype)
			roundTrip(t, all, other, dtype)
		}
	}
}

func TestZerosStandInForAShortBase(t *testing.T) {
	for _, dtype := range dtypes {
		before, after := weights(3*TileValues+77, dtype, 1e-4, 2)
		clear(after[2*TileValues*dtype.Size()+100:][:5000]) // So not every block beyond the base is raw.
		for tiles := range 4 {
			short, filled := before[:tiles*TileValues*dtype.Size()], make([]byte, len(before))
			copy(filled, short)
			if !bytes.Equal(roundTrip(t, short, after, dtype), encoded(filled, after, dtype)) {
				t.Errorf("%v: a base of %d tiles gives other bytes than one filled with zeros", dtype, tiles)
			}
		}
	}
}

func TestSizes(t *testing.T) {
	const count = 16 * TileValues
	for _, dtype := range dtypes {
		one, other := randomBits(count*dtype.Size(), 3), randomBits(count*dtype.Size(), 4)
		if length := len(roundTrip(t, one, one, dtype)); length != Unchanged(count) || 8*float64(length) > 0.02*count {
			t.Errorf("%v: %d unchanged values take %d bytes", dtype, count, length)
		}
		if length := len(roundTrip(t, one, other, dtype)); float64(length) > 1.02*float64(len(other)) {
			t.Errorf("%v: %d random bytes take %d", dtype, len(other), length)
		}
	}
}

// Random bits are the worst case, since all their blocks are raw.
func TestBoundHoldsAndIsTight(t *testing.T) {
	for _, dtype := range dtypes {
		for _, count := range []int{0, 1, 2, 3, 7, 96, 97, 1023, 1024, 1025, TileValues - 1, TileValues, TileValues + 1} {
			before, after := randomBits(count*dtype.Size(), 5), randomBits(count*dtype.Size(), 6)
			bound := Bound(count, dtype)
			message := make([]byte, bound+64)
			length := Encode(message, after, before, dtype)
			if length > bound || length <= bound-16 || bound%16 != 0 || !bytes.Equal(message[length:], make([]byte, len(message)-length)) {
				t.Errorf("%v: %d values take %d bytes, or write beyond them, and their bound is %d", dtype, count, length, bound)
			}
		}
	}
}

func TestCallsDoNotAllocate(t *testing.T) {
	if raceDetector {
		t.Skip("a pool drops its coders at random under the race detector")
	}
	for _, dtype := range []format.DType{format.BFloat16, format.Float32} {
		before, after := mixed(rand.New(rand.NewPCG(7, 7)), 2*TileValues+5, dtype)
		message, base, got := make([]byte, Bound(2*TileValues+5, dtype)), bytes.Clone(before), bytes.Clone(before)
		if n := testing.AllocsPerRun(10, func() {
			copy(base, before)
			Encode(message, after, base, dtype)
			copy(base, before)
			if err := Decode(got, base, message, dtype); err != nil {
				t.Fatal(err)
			}
		}); n > 0 {
			t.Errorf("%v: %v allocations", dtype, n)
		}
	}
}
