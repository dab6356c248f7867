package format

// Sum is the input of an encoding that reads no tensor: Terms encodings of the
// pieces, which are decoded and added in float32 in order, times Factor.
type Sum struct {
	// Spec is the terms' codec: the one being encoded to, or none, bf16 or fp16.
	Spec Spec
	// Terms is 0 for an encoding of the tensor.
	Terms int
	// Limit, if positive, is the magnitude from which a sum becomes infinite,
	// after Factor and before any residual.
	Factor, Limit float32
}
