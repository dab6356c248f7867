// Package sample makes values to try a codec on, and measures its error.
package sample

import (
	"cmp"
	"math"
	"math/rand/v2"
)

// Gaussian is n seeded normal values. Past a prime number of them they repeat,
// which is quicker to make and too long for a branch predictor to learn.
func Gaussian(n int) []float32 {
	values := make([]float32, n)
	random := rand.New(rand.NewPCG(1, 2))
	period := min(n, 1_000_003)
	for i := range period {
		values[i] = float32(random.NormFloat64())
	}
	for i := period; i < n; i += period {
		copy(values[i:], values[:period])
	}
	return values
}

// RelError is the norm of got - want over the norm of want.
func RelError(got, want []float32) float64 {
	var noise, signal float64
	for i, w := range want {
		d := float64(got[i]) - float64(w)
		noise += d * d
		signal += float64(w) * float64(w)
	}
	return math.Sqrt(noise / cmp.Or(signal, 1))
}
