package plan

import "github.com/mxcomm/mxcomm/internal/codec/format"

// Everyone stands for the receiver of a shard, which has one codec on all ranks.
const Everyone = -1

// Policy chooses the codec of a message of so many values, in rows of cols. It
// answers alike on every rank, and policies that print alike choose alike.
type Policy interface {
	Codec(from, to, values, cols int) format.Spec
	String() string
}

// Fixed is the policy of one codec for every message.
type Fixed format.Spec

// Codec implements Policy.
func (f Fixed) Codec(_, _, _, _ int) format.Spec { return format.Spec(f) }

func (f Fixed) String() string { return format.Spec(f).String() }

// chosen returns a message's codec, or none if it is not to be encoded.
func (c *Params) chosen(from, to, values, cols int) format.Spec {
	if values == 0 || c.Exact.GroupBytes(values) < c.MinBytes {
		return format.Spec{}
	}
	return c.Policy.Codec(from, to, values, cols)
}

// codec returns the codec in which a message travels.
func (c *Params) codec(from, to, values, cols int) format.Spec {
	if codec := c.chosen(from, to, values, cols); codec.Kind() != format.None {
		return codec
	}
	return c.Exact
}
