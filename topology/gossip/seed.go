package gossip

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/hashicorp/memberlist"
	"golang.org/x/sync/errgroup"
)

const (
	// maxNotes bounds what strangers can add to the seed's memory and logs.
	maxNotes = 4
	// briefly bounds the steps that only save another rank some waiting.
	briefly = 250 * time.Millisecond
)

// seed is rank 0's part: it decides who holds each rank, so that all ranks get
// the same roster.
type seed struct {
	cfg     Config
	own     greeting
	session string
	node    *Node
	whole   chan struct{} // closed when every rank is held; holders is then fixed

	mu      sync.Mutex
	holders []*holder
	vacant  int
	notes   []string
	ended   bool
}

type holder struct {
	member
	gossip netip.AddrPort
}

func newSeed(cfg Config) *seed {
	return &seed{
		cfg: cfg, own: cfg.greeting(), session: newID(), node: &Node{},
		whole: make(chan struct{}), holders: make([]*holder, cfg.Size), vacant: cfg.Size,
	}
}

func lead(ctx context.Context, cfg Config, at seedAddr) (*Node, error) {
	s := newSeed(cfg)
	if err := s.start(ctx, at); err != nil {
		return nil, err
	}
	cfg.Logger.Info("waiting for ranks", "seed", at.String(), "size", cfg.Size)
	if err := s.wait(ctx); err != nil {
		s.node.Close()
		return nil, err
	}
	return s.node, nil
}

func (s *seed) start(ctx context.Context, at seedAddr) error {
	p, err := s.listen(ctx, at)
	if err != nil {
		return err
	}
	self, err := s.cfg.describe(p)
	if err == nil {
		self.ID = newID()
		err = s.node.start(s.cfg, s.session, self, &delegate{tell: s.encode}, s)
	}
	if err != nil {
		s.node.Close()
		return err
	}
	s.node.network.serve(s.greet)
	return nil
}

func (s *seed) listen(ctx context.Context, at seedAddr) (place, error) {
	// A scheduler may publish a host's name only after it has started the host.
	ips, err := at.resolve(ctx)
	if err != nil {
		s.cfg.Logger.Warn("waiting for the seed's name to resolve", "error", err)
	}
	for first := err; err != nil; ips, err = at.resolve(ctx) {
		if !sleep(ctx, 200*time.Millisecond) {
			return place{}, fmt.Errorf("resolving the seed address: %w (%w)", first, ctx.Err())
		}
	}
	p, foreign, err := s.cfg.seedPlace(at, ips)
	if err == nil {
		err = s.cfg.mayListen(p.bind)
	}
	if err != nil {
		return p, err
	}
	if foreign {
		s.note(fmt.Sprintf("%s is not an address of rank 0's host, as it must be unless the port is forwarded", at.host))
	} else if p.bind.IsLoopback() && at.named() {
		s.notes = append(s.notes, fmt.Sprintf("rank 0 has no secret, so it listens only on %s", p.bind))
	}
	s.node.network, err = listen(p, at.port, netip.Addr{})
	if errors.Is(err, syscall.EADDRINUSE) {
		return p, fmt.Errorf("port %d is taken, by another program, another job or a duplicate rank 0; choose a free one for MASTER_PORT or MXCOMM_SEED: %w", at.port, err)
	}
	return p, err
}

func (s *seed) wait(ctx context.Context) error {
	select {
	case <-s.whole:
	case <-ctx.Done():
	}
	s.mu.Lock()
	s.ended = s.vacant > 0
	s.mu.Unlock()

	told := make(chan struct{})
	s.node.network.wg.Go(func() {
		defer close(told)
		s.announce()
	})
	v := s.view()
	if !v.Ended {
		s.node.roster = v.roster(s.session, netip.Addr{})
		// A rank that this fails to reach asks again, if the seed is still there.
		select {
		case <-told:
		case <-ctx.Done():
		}
		return nil
	}
	select {
	case <-told:
	case <-time.After(briefly):
	}
	if errors.Is(ctx.Err(), context.Canceled) {
		return ctx.Err()
	}
	return v.missing()
}

// announce sends the final view to every holder, which saves it a poll.
func (s *seed) announce() {
	buf := s.encode()
	var g errgroup.Group
	g.SetLimit(32)
	for _, h := range s.holders[1:] {
		if h != nil {
			g.Go(func() error {
				return s.node.list.SendReliable(&memberlist.Node{Name: h.ID, Addr: h.gossip.Addr().AsSlice(), Port: h.gossip.Port()}, buf)
			})
		}
	}
	if err := g.Wait(); err != nil {
		s.cfg.Logger.Debug("announcing the roster", "error", err)
	}
}

func (s *seed) view() view {
	s.mu.Lock()
	defer s.mu.Unlock()
	v := view{IDs: make([]string, len(s.holders)), Notes: slices.Clone(s.notes), Ended: s.ended}
	for r, h := range s.holders {
		if h != nil {
			v.IDs[r] = h.ID
		}
		if s.vacant == 0 {
			v.Members = append(v.Members, h.member)
		}
	}
	return v
}

func (s *seed) encode() []byte {
	buf, err := json.Marshal(s.view())
	if err != nil {
		panic(err) // a view is strings and numbers
	}
	return buf
}

// note keeps a hint for the error of a join that times out.
func (s *seed) note(text string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.notes) < maxNotes && !slices.Contains(s.notes, text) {
		s.notes = append(s.notes, text)
		s.cfg.Logger.Warn(text)
	}
}

func (s *seed) greet(conn net.Conn) {
	var g greeting
	if readJSON(conn, &g) != nil {
		return
	}
	a := s.admit(g)
	if a.Refusal != "" && !a.Wait {
		s.note(fmt.Sprintf("rank 0 refused a process at %s (%s)", addrOf(conn.RemoteAddr()).Addr(), a.Refusal))
	}
	_ = json.NewEncoder(conn).Encode(a) // a rank that gets no answer asks again
}

func (s *seed) admit(g greeting) answer {
	if refusal := s.own.refusal(g); refusal != "" {
		return answer{Refusal: refusal, Running: s.running()}
	}
	s.mu.Lock()
	h := s.holders[g.Rank]
	s.mu.Unlock()
	if h == nil || h.ID == g.ID {
		return answer{Session: s.session}
	}
	if s.alive(h) {
		return answer{Running: s.running(), Refusal: fmt.Sprintf("duplicate rank: rank %d is held by %s; give each process its own RANK", g.Rank, h)}
	}
	if s.vacate(h.member) {
		return answer{Session: s.session}
	}
	return answer{Running: true, Wait: true, Refusal: fmt.Sprintf("rank 0 is still in an earlier group, whose rank %d was %s", g.Rank, h)}
}

func (s *seed) alive(h *holder) bool {
	// A closed port answers at once, where a ping would have to time out.
	conn, err := s.node.network.DialTimeout(h.gossip.String(), briefly)
	if err == nil {
		conn.Close()
	} else if errors.Is(err, syscall.ECONNREFUSED) {
		return false
	}
	_, err = s.node.list.Ping(h.ID, net.UDPAddrFromAddrPort(h.gossip))
	return err == nil
}

func (s *seed) running() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.vacant == 0
}

// vacate frees m's rank, and reports whether the roster is still open.
func (s *seed) vacate(m member) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.vacant == 0 || s.ended {
		return false
	}
	if h := s.holders[m.Rank]; h != nil && h.ID == m.ID {
		s.holders[m.Rank] = nil
		s.vacant++
	}
	return true
}

// NotifyJoin gives a free rank to the first node that claims it.
func (s *seed) NotifyJoin(n *memberlist.Node) {
	m, err := parseMember(n.Meta, s.cfg.Size)
	ip, ok := netip.AddrFromSlice(n.Addr)
	if err != nil || !ok || m.ID != n.Name {
		s.cfg.Logger.Warn("ignoring a node with bad metadata", "address", n.Address(), "error", err)
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.holders[m.Rank] != nil || s.ended {
		return
	}
	s.holders[m.Rank] = &holder{m, netip.AddrPortFrom(ip.Unmap(), n.Port)}
	s.vacant--
	s.cfg.Logger.Debug("a rank joined", "peer", m.Rank, "host", m.Host, "missing", s.vacant)
	if s.vacant == 0 {
		close(s.whole)
	}
}

// NotifyLeave frees the rank of a node that gossip has lost, unless the roster
// is whole: gossip is too quick to declare a busy node dead to end a job.
func (s *seed) NotifyLeave(n *memberlist.Node) {
	if m, err := parseMember(n.Meta, s.cfg.Size); err == nil && m.Rank != 0 && s.vacate(m) {
		s.note(fmt.Sprintf("rank %d (%s) came and went away", m.Rank, m))
	}
}

func (s *seed) NotifyUpdate(*memberlist.Node) {}
