package delta

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"testing"
)

// The steps are small, since a raw block replaces its base and so heals it.
func TestAnotherBaseIsAnError(t *testing.T) {
	r := rand.New(rand.NewPCG(9, 10))
	for _, dtype := range dtypes {
		const count = 2*blockValues + 301
		for _, every := range []int{0, 50, 2} { // The blocks are unchanged, listed and coded.
			before, after := weights(count, dtype, 0, 5)
			for i := 0; every > 0 && i < count; i += every {
				for plane := range planes(dtype) {
					after[i*dtype.Size()+2*plane] ^= 1
				}
			}
			message, got := encoded(before, after, dtype), make([]byte, len(after))
			for bit := range 8 * dtype.Size() {
				for _, i := range []int{0, 1, count - 1, r.IntN(count), r.IntN(count), r.IntN(count)} {
					base := bytes.Clone(before)
					base[i*dtype.Size()+bit/8] ^= 1 << (bit % 8)
					// Another exponent means another width, which can leave the block unreadable.
					if err := Decode(got, base, message, dtype); !errors.Is(err, ErrChecksum) && !errors.Is(err, ErrDamaged) {
						t.Fatalf("%v, a change in every %d values: bit %d of value %d gave %v", dtype, every, bit, i, err)
					}
				}
			}
		}
	}
}

func TestEveryDamagedLengthIsAnError(t *testing.T) {
	for _, dtype := range dtypes {
		const count = TileValues + blockValues + 33
		before, after := mixed(rand.New(rand.NewPCG(11, 12)), count, dtype)
		sound, got := encoded(before, after, dtype), make([]byte, len(after))
		lengths := map[int]int{0: 32, 4: 32, headBytes: 32, headBytes + entryBytes: 32} // The bits at each offset.
		for _, at := range headers(sound) {
			lengths[at+2] = 16
		}
		for at, bits := range lengths {
			for bit := range bits {
				message := append(bytes.Clone(sound), make([]byte, 64)...) // A longer claim can then fit.
				message[at+bit/8] ^= 1 << (bit % 8)
				if Decode(got, bytes.Clone(before), message, dtype) == nil {
					t.Errorf("%v: bit %d of the length at byte %d went unnoticed", dtype, bit, at)
				}
			}
		}
		for length := range len(sound) {
			if err := Decode(got, before, sound[:length:length], dtype); !errors.Is(err, ErrDamaged) {
				t.Fatalf("%v: %d of %d bytes gave %v", dtype, length, len(sound), err)
			}
		}
		if err := Decode(got[dtype.Size():], nil, sound, dtype); !errors.Is(err, ErrDamaged) {
			t.Errorf("%v: room for one value fewer gave %v", dtype, err)
		}
		if err := Decode(got, before, append(sound, 1, 2, 3), dtype); err != nil || !bytes.Equal(got, after) {
			t.Errorf("%v: bytes beyond the length gave other values: %v", dtype, err)
		}
	}
}
