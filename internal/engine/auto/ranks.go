package auto

import (
	"context"

	"github.com/mxcomm/mxcomm/topology"
)

// Ranks is a running job, as one rank's buffers of one kind see it.
type Ranks interface {
	Rank() int
	Size() int
	// Kind differs between buffers whose kernels or links differ.
	Kind() string
	// Share returns every rank's data, in rank order. A rank that has an error
	// instead passes that, and the call then fails on all of them.
	Share(ctx context.Context, data []byte, err error) ([][]byte, error)
	// Describe returns this rank alone, as a job with nothing timed.
	Describe() (*topology.Job, error)
	// TimeCodecs fills in the codecs' speeds.
	TimeCodecs(ctx context.Context, codecs []topology.Codec) error
	// Exchange swaps so many float32 values with each rank, at most MostValues in
	// all, and returns once they have arrived.
	Exchange(ctx context.Context, values []int) error
}
