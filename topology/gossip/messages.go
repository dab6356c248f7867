package gossip

import (
	"crypto/subtle"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"strings"
	"unicode"

	"github.com/mxcomm/mxcomm/topology"
)

const (
	// version changes with any change to the messages in this file.
	version = 1
	// maxHost is the longest label of a DNS name. With it, however JSON escapes
	// the name, an entry fits the 512 bytes of metadata past which memberlist panics.
	maxHost = 63
	maxJob  = 256
	// maxGreeting bounds a greeting and its answer, in bytes.
	maxGreeting = 4096
	maxNote     = 600
)

// greeting is what a rank sends the seed before it gossips. memberlist would
// answer any of these differences by hanging up.
type greeting struct {
	Version    int
	Proof      []byte // derived from the secret; it opens nothing
	Job        string
	Rank, Size int
	ID         string `json:",omitempty"` // of a rank that already gossips
}

func (c Config) greeting() greeting {
	return greeting{Version: version, Proof: c.key("greeting"), Job: c.Job, Rank: c.Rank, Size: c.Size}
}

// answer admits a rank to Session, or refuses it.
type answer struct {
	Session string `json:",omitempty"`
	Refusal string `json:",omitempty"`
	// Running: the seed's roster is whole, so it may be a group about to end.
	Running bool `json:",omitempty"`
	// Wait: the refusal will pass when that group ends.
	Wait bool `json:",omitempty"`
}

func readJSON(r io.Reader, v any) error {
	return json.NewDecoder(io.LimitReader(r, maxGreeting)).Decode(v)
}

// refusal says why the seed, whose own greeting is g, cannot admit other. The
// secret comes early, so that a stranger learns nothing of the job.
func (g greeting) refusal(other greeting) string {
	switch {
	case other.Version != g.Version:
		return fmt.Sprintf("different protocol versions: rank 0 speaks %d and rank %d speaks %d; run the same mxcomm on every host", g.Version, other.Rank, other.Version)
	case len(g.Proof) > 0 && len(other.Proof) == 0:
		return fmt.Sprintf("wrong secret: rank 0 has a secret and rank %d has none; give every rank the same MXCOMM_SECRET", other.Rank)
	case len(g.Proof) == 0 && len(other.Proof) > 0:
		return fmt.Sprintf("wrong secret: rank %d has a secret and rank 0 has none; give every rank the same MXCOMM_SECRET", other.Rank)
	case subtle.ConstantTimeCompare(g.Proof, other.Proof) != 1:
		return fmt.Sprintf("wrong secret: rank %d's is not rank 0's; give every rank the same MXCOMM_SECRET, and each job its own port", other.Rank)
	case other.Job != g.Job:
		return fmt.Sprintf("another job: rank 0 belongs to job %q and rank %d to job %q; give each job its own port", g.Job, other.Rank, printable(other.Job, maxJob))
	case other.Size != g.Size:
		return fmt.Sprintf("different world sizes: rank 0 has world size %d and rank %d has world size %d", g.Size, other.Rank, other.Size)
	case other.Rank < 1 || other.Rank >= g.Size:
		return fmt.Sprintf("rank %d is not one of the ranks 1 to %d that can join", other.Rank, g.Size-1)
	}
	return ""
}

// member is a rank's memberlist metadata. ID, its name there, is new for every
// attempt, so a restarted rank never meets its own ghost.
type member struct {
	topology.Member
	ID string
}

func (m member) String() string { return fmt.Sprintf("process %d on %s", m.PID, m.Host) }

func (m member) check(size int) error {
	ip := m.Addr.Addr()
	switch {
	case m.Rank < 0 || m.Rank >= size:
		return fmt.Errorf("rank %d is outside a world of size %d", m.Rank, size)
	case m.ID == "" || m.Host != printable(m.Host, maxHost):
		return fmt.Errorf("rank %d has no usable name", m.Rank)
	case !ip.IsValid() || ip.IsUnspecified() || m.Addr.Port() == 0:
		return fmt.Errorf("rank %d has no usable address", m.Rank)
	}
	return nil
}

func parseMember(meta []byte, size int) (member, error) {
	var m member
	if err := json.Unmarshal(meta, &m); err != nil {
		return m, err
	}
	return m, m.check(size)
}

// view is what the seed knows of the job.
type view struct {
	// IDs has the holder of each rank, or "".
	IDs []string
	// Members is the roster, once it is whole.
	Members []member `json:",omitempty"`
	// Notes tell of processes that were refused or went away.
	Notes []string `json:",omitempty"`
	// Ended is set when the seed has stopped waiting.
	Ended bool `json:",omitempty"`
}

func (v view) final() bool { return v.Ended || len(v.Members) > 0 }

func parseView(buf []byte, size int) (view, error) {
	var v view
	if err := json.Unmarshal(buf, &v); err != nil {
		return v, err
	}
	if len(v.IDs) != size || v.Members != nil && len(v.Members) != size || len(v.Notes) > maxNotes {
		return v, errors.New("the view has the wrong size")
	}
	if v.Ended && !slices.Contains(v.IDs, "") {
		return v, errors.New("the seed gave up with no rank missing")
	}
	for r, m := range v.Members {
		if m.Rank != r || m.ID != v.IDs[r] {
			return v, errors.New("the roster is out of order")
		}
		if err := m.check(size); err != nil {
			return v, err
		}
	}
	for i, note := range v.Notes {
		v.Notes[i] = printable(note, maxNote)
	}
	return v, nil
}

func (v view) roster(session string, via netip.Addr) topology.Roster {
	r := topology.Roster{Session: session}
	for _, m := range v.Members {
		m.Addr = localize(m.Addr, via)
		r.Members = append(r.Members, m.Member)
	}
	return r
}

// printable makes text from the network safe for a terminal, in limit bytes.
func printable(s string, limit int) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return -1
	}, strings.ToValidUTF8(s[:min(len(s), limit)], ""))
}
