package format

import (
	"math"
	"testing"
)

// Pairs of draws that an exchange puts side by side must be independent and
// uniform: near and strided indices, consecutive steps and consecutive seeds.
func TestDrawsAreIndependent(t *testing.T) {
	key := Spec{seeded: true}.Key(0)
	type pair struct {
		key    uint64
		stride uint32
		offset uint32
	}
	pairs := []pair{{Spec{seeded: true}.Key(1), 1, 0}, {Spec{seeded: true, seed: 1}.Key(0), 1, 0}}
	for _, distance := range []uint32{1, 2, 3, 8, 16, 768, 4096, 1 << 16} {
		pairs = append(pairs, pair{key, 2, distance | 1}, pair{key, 2*distance + 1, distance})
	}
	const n, side = 1 << 16, 16
	for _, p := range pairs {
		var cells [side * side]float64
		for i := range uint32(n) {
			index := i * p.stride
			cells[Draw(key, index)*side>>DrawBits*side+Draw(p.key, index+p.offset)*side>>DrawBits]++
		}
		chiSquare, freedom := 0.0, float64(len(cells)-1)
		for _, count := range cells {
			const expected = n / (side * side)
			chiSquare += (count - expected) * (count - expected) / expected
		}
		if math.Abs(chiSquare-freedom) > 4.5*math.Sqrt(2*freedom) {
			t.Errorf("%+v: chi-square is %.0f with %.0f degrees of freedom", p, chiSquare, freedom)
		}
	}
}
