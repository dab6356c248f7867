package delta

import (
	"bytes"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

var dtypes = []format.DType{format.BFloat16, format.Float16, format.Float32}

// weights returns Gaussian weights before and after a step of about this rate. Their
// bits are those of bfloat16 or float32, and float16 takes the former as they are.
func weights(count int, t format.DType, rate float64, seed uint64) (before, after []byte) {
	random := rand.New(rand.NewPCG(seed, 1))
	put := func(memory []byte, x float64) []byte {
		if bits := math.Float32bits(float32(x)); t != format.Float32 {
			return le.AppendUint16(memory, uint16((bits+0x8000)>>16))
		}
		return le.AppendUint32(memory, math.Float32bits(float32(x)))
	}
	for range count {
		w := 0.028 * random.NormFloat64()
		before, after = put(before, w), put(after, w+0.25*rate*random.NormFloat64())
	}
	return before, after
}

func randomBits(size int, seed byte) []byte {
	memory := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(memory)
	return memory
}

// mixed returns blocks that each have their own number of changes, size of step and spread of exponents.
func mixed(r *rand.Rand, count int, t format.DType) (before, after []byte) {
	size, shift := t.Size(), exponentShift(t)
	before, after = make([]byte, count*size), make([]byte, count*size)
	for start := 0; start < count; start += blockValues {
		n := min(blockValues, count-start)
		for plane := range planes(t) {
			at := func(i int) int { return (start+i)*size + 2*plane }
			lowest, spread := r.IntN(2)*r.IntN(1<<15), 1<<r.IntN(16)
			for i := range n {
				base := uint16(lowest+r.IntN(spread)) ^ uint16(r.IntN(2))<<15
				le.PutUint16(before[at(i):], base)
				le.PutUint16(after[at(i):], base)
			}
			changes := []int{0, 1, r.IntN(mostListed), mostListed, mostListed + 1, r.IntN(n), n, n}[r.IntN(8)]
			reach, outliers := r.IntN(16), r.IntN(3)*r.IntN(40)
			for j, i := range r.Perm(n)[:min(changes, n)] {
				base := le.Uint16(before[at(i):])
				step := 1 + r.IntN(1<<min(max(reach-exponent(base, shift)+lowest>>shift, 0), 15))
				if j < outliers {
					step = 1 + r.IntN(1<<r.IntN(17))
				}
				le.PutUint16(after[at(i):], base+uint16(step*(2*r.IntN(2)-1)))
			}
		}
	}
	return before, after
}

// bothCoders returns the reference, and then the kernel in use.
func bothCoders(t format.DType) []*coder {
	return []*coder{{portable{}, t, new(staging)}, {newKernel(), t, new(staging)}}
}

func encoded(before, after []byte, t format.DType) []byte {
	message := make([]byte, Bound(len(after)/t.Size(), t))
	return message[:Encode(message, after, bytes.Clone(before), t)]
}

// roundTrip checks that the values arrive and that both bases take them, and returns the message.
func roundTrip(t testing.TB, before, after []byte, dtype format.DType) []byte {
	t.Helper()
	sender, receiver := bytes.Clone(before), bytes.Clone(before)
	message, got := randomBits(Bound(len(after)/dtype.Size(), dtype), 1), randomBits(len(after), 2)
	message = message[:Encode(message, after, sender, dtype)]
	if err := Decode(got, receiver, message, dtype); err != nil {
		t.Fatalf("%d bytes of %v on a base of %d: %v", len(after), dtype, len(before), err)
	}
	if !bytes.Equal(got, after) || !bytes.HasPrefix(after, sender) || !bytes.HasPrefix(after, receiver) || Length(message) != len(message) {
		t.Fatalf("%d bytes of %v on a base of %d: the values, a base or the length differ", len(after), dtype, len(before))
	}
	return message
}

// headers lists where each block of a sound message starts.
func headers(message []byte) (offsets []int) {
	for at := Unchanged(int(le.Uint32(message[4:]))); at < len(message); at += 4 + 4*int(le.Uint16(message[at+2:])) {
		offsets = append(offsets, at)
	}
	return offsets
}
