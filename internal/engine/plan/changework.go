package plan

// Shards describes a call of the codec delta: equal shards, of which each has one sender.
// A rank holds a base for every shard that it encodes or decodes.
type Shards struct {
	// Values is the length of each, and Senders their number.
	Values, Senders int
	// Held is how many of them this rank holds a base for. Sends is set if it sends one.
	Held  int
	Sends bool
	// Chunk is the most values of a shard in one round, and Lag is the link's.
	Chunk, Lag int
	// Batch is the most chunks of its shard that this rank encodes in one op.
	Batch int
	// Receivers counts the ranks that get this rank's encoded shard, and Remote those in other domains.
	Receivers, Remote int
}

// HoldsOwn reports whether this rank encodes a shard. In a group of one it does not.
func (s *Shards) HoldsOwn() bool { return s.Sends && s.Held > 0 }

// Arrivals is the number of shards that this rank decodes.
func (s *Shards) Arrivals() int {
	if s.HoldsOwn() {
		return s.Held - 1
	}
	return s.Held
}

// Heads are the starts of the messages of Count rounds. Each has its message's length, and
// is long enough for all of a message with no change. An all-gather of Out fills In with them,
// rank after rank. So the host waits once for a batch of rounds, and skips those with no change.
type Heads struct {
	Count   int
	Out, In Span
}

// Area names the memory in which some values lie.
type Area uint8

// The areas.
const (
	InWorkspace Area = iota
	InSource
	InDestination
)

// Place is a byte of an area.
type Place struct {
	Area Area
	At   int
}

// Change is one chunk of one shard, which travels as its changes from a base.
type Change struct {
	// Rank sends the shard, and Held numbers its base among this rank's.
	Rank, Held int
	// Offset is where the chunk starts in the shard. Both count values.
	Offset, Count int
	Values        Place
	// Message is the room for the encoded bytes, in the workspace.
	Message Span
	// Head is the start of the message among its round's Heads, if there are any.
	Head Span
}

// Copy moves values with all their bits. It has nothing to do if its two places are the same memory.
type Copy struct {
	To, From Place
	Bytes    int
}

// Changes is the work of an op under the codec delta. A chunk has one that Begins it and one
// that Ends it, and each lists all of the chunk's parts, so that their bases can be moved early.
type Changes struct {
	Chunk        int
	Begins, Ends bool
	// Own is this rank's part of the chunk, if it has one.
	Own *Change
	// Encodes are its parts of all chunks of a batch. The op that begins the batch encodes them, with Scratch.
	Encodes []Change
	// Arrivals are decoded at the end. They are in the order of their round's messages.
	Arrivals []Change
	// Checks is set if values leave the op's care, so a GPU's decodes so far must be known to be right.
	Checks bool
	// Inbox is where that round's In starts.
	Inbox int
	// Copies come last.
	Copies []Copy
}
