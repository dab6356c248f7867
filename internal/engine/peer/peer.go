// Package peer is the protocol of peer memory: a link whose encoder writes
// straight into the receiver's buffer, and whose decoder reads its own.
//
// Ranks that map each other's windows are members. A window has a few slots, and
// each slot a cell for every member. A sender acquires its cell, fills it and
// posts it; the receiver awaits it, reads it and releases it.
//
// Bind turns a plan into a script of those actions, and a Medium carries them
// out, on the host or by enqueueing on a GPU. Slots and addresses follow from
// the plan alone, and a call releases all that it posts. So a script can be
// captured and replayed between any other calls, and nothing that a peer says
// decides where a rank reads or writes.
package peer

import (
	"fmt"
	"slices"
	"strings"

	"github.com/mxcomm/mxcomm/internal/engine/plan"
)

// Geometry divides a window. All members have the same.
type Geometry struct {
	// Members is the number of members, including this rank.
	Members int
	// Cell is the size of a cell in bytes, a multiple of 256. A longer message is copied in fragments.
	Cell int
	// Lag is the plan.Link.Lag of the plans that use the window.
	Lag int
}

// Slots is how many cells a pair has in each direction. Two ranks meet in at most
// two stages of a plan, one odd and one even, and each has Lag+1 chunks in flight.
func (g Geometry) Slots() int { return 2 * (g.Lag + 1) }

// Window is the bytes of each member's receive buffer.
func (g Geometry) Window() int { return g.Slots() * g.Members * g.Cell }

// Link describes the rounds of a group whose ranks are all members.
func (g Geometry) Link() plan.Link {
	return plan.Link{RoundBytes: g.Members * g.Cell, MinChunk: g.Cell, MaxChunk: g.Cell, Lag: g.Lag, Apart: true}
}

// Link is one rank's view of the members' windows.
type Link struct {
	Geometry
	// rank is this rank's number in the group, and own its index among the members.
	rank, own int
	members   []int
	windows   []uintptr
}

// NewLink takes the members' ranks in rising order, and where this rank has mapped their windows.
func NewLink(rank int, members []int, windows []uintptr, g Geometry) *Link {
	return &Link{Geometry: g, rank: rank, own: slices.Index(members, rank), members: members, windows: windows}
}

// Member returns a rank's index among the members, if it is one.
func (l *Link) Member(rank int) (index int, is bool) { return slices.BinarySearch(l.members, rank) }

// cell is the address at which one member writes to another. A slot's cells are
// in the order of the senders, so the terms of a sum lie at one stride.
func (l *Link) cell(from, to, slot int) uintptr {
	return l.windows[to] + uintptr((slot*l.Members+from)*l.Cell)
}

// Mail names one cell between this rank and a peer, and the length of the message
// or fragment in it.
type Mail struct {
	// Peer is a rank of the group, and Member its index among the members.
	Peer, Member int
	Slot         int
	// Bytes is 0 only in a call's first round, where a cell may carry just the header.
	Bytes int
}

// Copy is bytes to move between a cell and the workspace.
type Copy struct {
	To, From uintptr
	Bytes    int
	// Varies is set for a whole message of a round that varies, of which a medium may copy
	// only its length. Sends then says that To is the cell.
	Varies, Sends bool
}

// Medium carries out a script's actions on one kind of memory. Its methods take
// effect in the order of their calls, and a script cannot deadlock even if each
// blocks until it is done. No method is called with an empty list.
type Medium interface {
	// Acquire holds later work back until the peers have released these cells. It changes nothing.
	Acquire([]Mail) error
	// Post hands cells to the peers, once earlier work has written them. A call's first
	// Post goes to every peer, in the slot of the call's Turn, and carries the call's header.
	Post(mail []Mail, first bool) error
	// Await holds later work back until the peers have posted these cells, and checks
	// their lengths. A call's first Await follows its first Post at once, and checks the headers.
	Await(mail []Mail, first bool) error
	// Release gives cells back to their senders, once earlier work has read them.
	Release([]Mail) error
	// Copy moves bytes between cells and the workspace.
	Copy([]Copy) error
	// Run carries out an op whose spans are addresses. Its terms are a stride
	// apart, which is their span divided by their number.
	Run(*plan.Op) error
}

// Choice is the user's setting of the route.
type Choice string

const (
	// Auto takes shared memory where the ranks of a host can share it, and leaves GPUs to their library.
	Auto Choice = "auto"
	// Network takes no peer memory.
	Network Choice = "network"
	// Always takes peer memory on GPUs too, and fails where it cannot work.
	Always Choice = "peer"
)

// ParseChoice reads a setting, which is Auto if empty.
func ParseChoice(text string) (Choice, error) {
	switch c := Choice(strings.ToLower(strings.TrimSpace(text))); c {
	case "":
		return Auto, nil
	case Auto, Network, Always:
		return c, nil
	}
	return "", fmt.Errorf("the route is %q; use auto, network or peer, as in MXCOMM_ROUTE", text)
}
