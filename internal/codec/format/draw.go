package format

import "math/rand/v2"

// DrawBits is the width of a Draw.
const DrawBits = 22

// DrawStep spreads consecutive indices over all 32 bits: 2^32 over the golden ratio.
const DrawStep = 0x9E3779B1

// Key is what an encoding call passes to Draw. It is a function of the seed
// and the step, or fresh each time for a codec without a seed.
func (s Spec) Key(step uint64) uint64 {
	if !s.seeded {
		return rand.Uint64()
	}
	return mix(mix(s.seed) + step)
}

// WithSeed gives a codec that has no seed this one, so that its draws can be repeated.
func (s Spec) WithSeed(seed uint64) Spec {
	if s.Stochastic() && !s.seeded {
		s.seeded, s.seed = true, seed
	}
	return s
}

// mix is one step of SplitMix64.
func mix(z uint64) uint64 {
	z += 0x9E3779B97F4A7C15
	z = (z ^ z>>30) * 0xBF58476D1CE4E5B9
	z = (z ^ z>>27) * 0x94D049BB133111EB
	return z ^ z>>31
}

// Draw is the random number of the value at an index of the tensor, modulo
// 2^32. The key's high half enters between the multiplications, so that two
// keys do not give the same sequence at an offset.
func Draw(key uint64, index uint32) uint32 {
	h := index*DrawStep + uint32(key)
	h = (h ^ h>>16) * 0x21F0AAAD
	h = (h ^ h>>15 ^ uint32(key>>32)) * 0x735A2D97
	return h >> (32 - DrawBits)
}
