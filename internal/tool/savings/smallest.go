package savings

// Smallest picks, from one tensor's results, the fewest bytes whose relative
// error is within a limit and that keep every finite value finite. Of equal
// sizes it takes the least error. Where no such codec shrinks the tensor, it
// returns false and the result of sending the tensor as it is stored.
func Smallest(results []Result, maxError float64) (best Result, found bool) {
	first := results[0]
	best = Result{Values: first.Values, RawBytes: first.RawBytes, EncodedBytes: first.RawBytes, NonFinite: first.NonFinite}
	for _, r := range results {
		if !found {
			best.signal = max(best.signal, r.signal)
		}
		smaller := r.EncodedBytes < best.EncodedBytes || r.EncodedBytes == best.EncodedBytes && r.RelError < best.RelError
		if smaller && r.RelError <= maxError && r.Lost == 0 {
			best, found = r, true
		}
	}
	return best, found
}
