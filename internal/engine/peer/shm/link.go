// Package shm is peer memory on a host: one anonymous file, which all of a group's
// ranks there map. It has no name, so only processes that may inspect its owner
// can open it, and it ends with the last of them, however they end.
package shm

import (
	"cmp"
	"os"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/mxcomm/mxcomm/internal/engine/peer"
	"github.com/mxcomm/mxcomm/internal/raw"
)

const (
	// maxWindow caps a rank's receive buffer.
	maxWindow = 24 << 20
	// A group on one host cuts its rounds to fit the cells. On one thread they are
	// small, and stay in the caches. On more, each thread needs a share that repays waking it.
	cachedCell, cachedRound, threadRound = 256 << 10, 1536 << 10, 768 << 10
	// outerCell holds the chunks of a group that spans hosts, whose rounds suit the network.
	outerCell = 1 << 20

	maxSlots = 8
	// maxText holds the description of a pooled exchange among 4096 ranks.
	maxText = 64 << 10
	// keptWorkspace is more than any call needs, unless a row is longer than a chunk.
	keptWorkspace = 64 << 20
	page          = 64 << 10 // the largest of any host
)

// geometry sizes the windows. An outerLag of 0 means that the members are the whole
// group, and the cells then suit the threads that each rank's kernels have.
func geometry(members, outerLag, threads int) peer.Geometry {
	g := peer.Geometry{Members: members, Cell: outerCell, Lag: cmp.Or(outerLag, 1)}
	switch {
	case outerLag > 0:
	case threads > 1:
		g.Cell = threads * threadRound / members
	default:
		g.Cell = min(cachedCell, cachedRound/members)
	}
	g.Cell = min(g.Cell, maxWindow/g.Slots()/members) &^ 255
	return g
}

// Header is what a rank says of a call in its first post to a peer.
type Header struct {
	Seq, Digest uint64
	// Balance is the plan's, and Values are those of an all-to-all for this peer.
	Balance, Values uint64
}

// mailbox holds the signals for one direction of a pair. Each cache line has one writer.
type mailbox struct {
	slots [maxSlots]struct {
		// posted counts the slot's posts, and is written last.
		posted, bytes atomic.Uint32
		header        Header
		_             [24]byte
	}
	released [maxSlots]atomic.Uint32
	_        [32]byte
}

// memberState is what a member publishes to all others.
type memberState struct {
	// waiting is 0, or says for whom the member has gone to sleep. That peer clears it.
	waiting atomic.Uint32
	// gone is set when the member has hung up.
	gone   atomic.Uint32
	length atomic.Uint32 // of text
	// core is the one on which the member last waited, counted from 1.
	core atomic.Uint32
	_    [48]byte
	text [maxText]byte
}

// The file has every memberState, then every mailbox by receiver and sender, then the windows.
func signalBytes(members int) int {
	return (members*int(unsafe.Sizeof(memberState{})) + members*members*int(unsafe.Sizeof(mailbox{})) + page - 1) &^ (page - 1)
}

// fileBytes is enough for any geometry. Only the pages that calls touch take memory.
func fileBytes(members int) int { return signalBytes(members) + members*maxWindow }

// Link is one rank's part in its host's shared memory. One call uses it at a time.
type Link struct {
	*peer.Link
	// Whole is set if the members are the whole group.
	Whole bool

	file      *os.File
	memory    []byte
	states    []memberState
	mailboxes []mailbox
	own       int
	pairs     []pair

	mu        sync.Mutex // held from Begin to End
	workspace []byte
	digest    uint64     // of the text in this rank's memberState
	turn      int        // the slot in which the next call starts
	bound     [8]binding // cached scripts, the latest first
}

// pair is a rank's private state for another member. That member's counts are checked against it.
type pair struct {
	sent, taken [maxSlots]uint32
	waited      [2]atomic.Int64 // to send, and to receive
	// lock is the byte of the file that its process holds, or -1 if that is this process.
	lock int
}

func newLink(file *os.File, memory []byte, rank int, members, locks []int, g peer.Geometry) *Link {
	n, start := len(members), unsafe.Pointer(unsafe.SliceData(memory))
	l := &Link{
		file: file, memory: memory, pairs: make([]pair, n),
		states: unsafe.Slice((*memberState)(start), n), mailboxes: unsafe.Slice((*mailbox)(unsafe.Add(start, n*int(unsafe.Sizeof(memberState{})))), n*n),
	}
	windows := make([]uintptr, n)
	for i := range windows {
		windows[i], l.pairs[i].lock = raw.Address(memory[signalBytes(n)+i*g.Window():]), locks[i]
	}
	l.Link = peer.NewLink(rank, members, windows, g)
	l.own, _ = l.Member(rank)
	return l
}

func (l *Link) mailbox(from, to int) *mailbox { return &l.mailboxes[to*len(l.pairs)+from] }

// Has reports whether a rank is a member. A nil link has none.
func (l *Link) Has(rank int) (is bool) {
	if l != nil {
		_, is = l.Member(rank)
	}
	return is
}

// Route names the way that a rank's bytes take. The link may be nil.
func (l *Link) Route() string {
	switch {
	case l == nil:
		return "network"
	case l.Whole:
		return "shared memory"
	}
	return "shared memory and network"
}

// Waited is the time spent waiting to send to a rank and to receive from it, not counting Caller.Sleep.
func (l *Link) Waited(rank int) (send, receive time.Duration) {
	if !l.Has(rank) {
		return 0, 0
	}
	member, _ := l.Member(rank)
	return time.Duration(l.pairs[member].waited[0].Load()), time.Duration(l.pairs[member].waited[1].Load())
}

// Close waits for a call's End, and frees the memory. The link may be nil.
func (l *Link) Close() error {
	if l == nil {
		return nil
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.memory == nil {
		return nil
	}
	err := cmp.Or(unmap(l.memory), l.dropWorkspace(), l.file.Close())
	l.memory, l.states, l.mailboxes = nil, nil, nil
	return err
}

func (l *Link) dropWorkspace() error {
	workspace := l.workspace
	if l.workspace = nil; workspace == nil {
		return nil
	}
	return unmap(workspace)
}
