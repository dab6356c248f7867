// Package plan turns one rank's part in a collective into data: a list of
// steps, each of which waits for a round of messages, runs kernels, and starts
// another round. It touches no tensor and no network. Go's groups and the
// PyTorch package both run these plans.
//
// Encoded bytes lie in one workspace, whose slots later rounds use again. Its
// size therefore follows the link's rounds, and not the tensor.
package plan

import "github.com/mxcomm/mxcomm/internal/codec/format"

// Params are what a plan depends on, besides the collective and its layout.
type Params struct {
	Rank, Ranks int
	Link        Link
	Domains     *Domains
	Policy      Policy
	// Exact is the codec of values that are not rounded: under the codec none, in
	// Unrounded, inside a domain, and where encoding would not shrink them.
	Exact format.Spec
	// A message or shard that takes fewer than MinBytes under Exact is not encoded.
	MinBytes int
	// Source and Target are the types of the two tensors.
	Source, Target format.DType
	// Factor multiplies the result.
	Factor float32
	// Feedback is set if the call has a residual for error feedback.
	Feedback bool
	// Unrounded lists the values of a reduction or gather that travel in Exact,
	// whatever the policy. They count from the start of the whole tensor: a bucket,
	// a reduce-scatter's source or an all-gather's destination. The ranges are sorted
	// and disjoint, and their bounds lie between segments, features or pieces.
	Unrounded []Range
	// Salt enters the balance, so that ranks with different salts disagree.
	Salt uint64
	// Scratch is the bytes that the kernels need to encode a sum of so many
	// values. Nil means none.
	Scratch func(to, from format.Spec, values int) int
	// ChangesScratch is the same for a message of the codec delta.
	ChangesScratch func(values int, t format.DType) int
}

// Link says which rounds suit a way of moving bytes.
type Link struct {
	// A round has a chunk for each rank. Chunks shrink as a group grows, to keep
	// a round near RoundBytes, but stay between MinChunk and MaxChunk.
	RoundBytes, MinChunk, MaxChunk int
	// Lag is how many more chunks are encoded before one is waited for, at least 1.
	Lag int
	// Ahead is how many rounds early the link may begin to receive.
	Ahead int
	// Collectives is set where a round in which all ranks take part costs less
	// as a collective than as Pairs. PairChunk is then the least chunk for which
	// a round of Pairs is worth its cost.
	Collectives bool
	PairChunk   int
	// Apart is set where each message may be given an address of its own outside the
	// workspace, as in peer memory. No piece of an op then spans two messages.
	Apart bool
	// Inner is set where the link has a communicator for this rank's domain and one
	// for its rail. Plans use them only if all domains have the same size.
	Inner bool
}

// chunk is the most encoded bytes that a round has for one rank.
func (l Link) chunk(ranks int) int { return max(min(l.RoundBytes/ranks, l.MaxChunk), l.MinChunk, 1) }

// Plan is one rank's part in one collective.
type Plan struct {
	Steps []Step
	// Workspace is the bytes that the steps need.
	Workspace int
	// Send divides the source and Recv the destination. A tensor that is one
	// shard has its pieces at this rank.
	Send, Recv Side
	// Balance adds up to zero over the ranks if all expect what they are sent.
	Balance uint64
	// Shards is a digest of a reduction's layout.
	Shards uint64
	// Codec is that of the largest message, or of a reduction's rounded pieces.
	// Encodes says whether the policy chose it, or it only stands in for none.
	Codec   format.Spec
	Encodes bool
	// Bytes counts what this rank sends to other ranks, padding included, and Between the
	// part of that for other domains. Values and StockBetween count the values that a stock
	// collective would send in their place.
	// Rounds that vary are left out of Bytes and Between.
	Bytes, Between, Values, StockBetween int
	// Changes is set under the codec delta, whose ops need bases.
	Changes *Shards

	// unrounded is Params.Unrounded, and sourceStart is where the source starts in the whole tensor.
	unrounded   []Range
	sourceStart int
}

// Step is done in the order of its fields, any of which may be empty. Rounds
// are awaited in the order in which they start.
type Step struct {
	Await *Round
	Ops   []Op
	Start *Round
}

// Span is a run of bytes in the workspace.
type Span struct{ At, Bytes int }

// Message is bytes to or from one rank. A round lists no empty messages.
type Message struct {
	Peer int
	Span
}

// Shape says which ranks take part in a round.
type Shape int

const (
	// Pairs involves only the ranks that have a message for each other.
	Pairs Shape = iota
	// AllToAll involves all ranks. The messages fill Out and In, in rank order,
	// and include the rank's own.
	AllToAll
	// Gather involves all ranks. In has an equal slot for each, and Out is this rank's
	// slot in it. A message may leave the end of its slot unused. The rank's own is not listed.
	Gather
	// Spread involves all ranks. Every message sent is Out, and those received fill
	// In, in rank order. They include the rank's own.
	Spread
	// Broadcast involves all ranks. The Root sends Out, and the others receive it into In.
	Broadcast
	// InPlace is a Gather in the destination tensor, and lists no messages. The tensor is cut
	// into parts as long as In. Each is gathered on its own, and In and Out are those of the first.
	InPlace
)

// Level names the communicator that carries a round. In the shapes above, "all
// ranks" and "rank order" are those of that communicator. A message's Peer is
// always a rank of the whole group.
type Level int

const (
	// Whole is the group's own communicator.
	Whole Level = iota
	// Domain joins the ranks of this rank's domain, in rank order.
	Domain
	// Rail joins the ranks that have this rank's place in their domains, in the order of the domains.
	Rail
)

// Round is at most one message to and from each rank. Two ranks start the
// rounds that they share in the same order.
type Round struct {
	Shape      Shape
	Level      Level
	Send, Recv []Message
	Out, In    Span
	// Chunk numbers the chunk that the round carries, and Stage counts that chunk's earlier
	// rounds. A message's sender and receiver have the same numbers.
	Stage, Chunk int
	// Scatters is set if the step's ops write each message, and only its receiver reads it.
	// The ops may then write straight into the receiver's memory.
	Scatters bool
	// FromSource is set if Out and the messages sent are bytes of the source tensor, and not of the workspace.
	FromSource bool
	// Varies is set if the messages' spans are only room. Each message then starts with its
	// length, as package delta writes it, and no more of it need travel. Out is never a slot of In.
	Varies bool
	// Heads travel before a Gather that varies, unless an earlier round's have covered it.
	Heads *Heads
	// Root is the sender of a Broadcast.
	Root int
}

// Op is one call of a kernel. It encodes pieces of the source, or decodes into
// pieces of the destination, unless it has a Sum or Changes.
type Op struct {
	// With Changes, Encoded is the whole workspace, and only Scratch has a meaning besides.
	Changes *Changes

	Decode bool
	Codec  format.Spec
	Pieces []format.Piece
	// Encoded holds the pieces' bytes: back to back, unless Offsets say where in
	// it each piece's start.
	Encoded Span
	Offsets []int

	// A decode adds Terms encodings, and multiplies by Factor. Each term is an equal
	// share of Encoded, and Offsets count from its start. Saturate keeps a finite result finite in the destination's type.
	Terms    int
	Factor   float32
	Saturate bool

	// An encode with terms in its Sum takes its values from those. Each term is an
	// equal share of Summands, with the pieces back to back or at SummandOffsets.
	Sum               format.Sum
	Summands, Scratch Span
	SummandOffsets    []int
	// Rounding is 0 for a call's first rounding and 1 for that of its gather. The two
	// draw different random numbers.
	Rounding int
	// With Feedback, value i of the pieces has its residual at Origin+i. Rescale is set
	// in the call's first use of the residual, which brings it to the current loss scale.
	Feedback, Rescale bool
	Origin            int
}

// Runner does a plan's work.
type Runner interface {
	// Run carries out an op, or enqueues it.
	Run(*Op) error
	// Start begins to move a round's bytes, once the ops before it are done.
	Start(*Round) error
	// Await holds later ops back until a round has arrived, and has left the workspace.
	Await(*Round) error
}

// Run takes the plan's steps.
func (p *Plan) Run(r Runner) error {
	for i := range p.Steps {
		step := &p.Steps[i]
		if step.Await != nil {
			if err := r.Await(step.Await); err != nil {
				return err
			}
		}
		for j := range step.Ops {
			if err := r.Run(&step.Ops[j]); err != nil {
				return err
			}
		}
		if step.Start != nil {
			if err := r.Start(step.Start); err != nil {
				return err
			}
		}
	}
	return nil
}
