package gossip

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"
)

// handover is how long a refusal by a running group is taken to mean that the
// group is just ending, and a new one will follow at the same address.
const handover = 2 * time.Second

// maxVacant is how many polls in a row may show this rank as free. The seed sends
// its view before it reads a rank's entry, or its denial of having died.
const maxVacant = 3

var errForeign = errors.New("what listens there does not answer as mxcomm does; the port may be taken by another program")

// follower is the part of every rank but 0.
type follower struct {
	cfg  Config
	at   seedAddr
	self member // set when the seed first answers

	refusedAt time.Time // by a running group
	// stuck is the error if the deadline came now.
	stuck error
}

func follow(ctx context.Context, cfg Config, at seedAddr) (*Node, error) {
	f := &follower{cfg: cfg, at: at}
	// Refuse before any wait, where the address alone shows the need.
	if ip, err := netip.ParseAddr(at.host); err == nil {
		if err := cfg.mayListen(ip); err != nil {
			return nil, err
		}
	}
	cfg.Logger.Info("waiting for ranks", "seed", at.String(), "size", cfg.Size)
	longest := 50*time.Millisecond + time.Duration(cfg.Size)*2*time.Millisecond
	for pause := 2 * time.Millisecond; ; pause = min(2*pause, longest) {
		if node, err := f.attempt(ctx); node != nil || err != nil {
			return node, err
		}
		if !sleep(ctx, pause) {
			break
		}
	}
	if errors.Is(ctx.Err(), context.Canceled) {
		return nil, ctx.Err()
	}
	return nil, f.stuck
}

func (f *follower) noSeed(cause error) {
	f.stuck = &MissingError{Ranks: []int{0}, notes: []string{fmt.Sprintf("it should listen at %s: %v", f.at, cause)}}
}

// attempt returns a node, an error that no retry would cure, or neither.
func (f *follower) attempt(ctx context.Context) (*Node, error) {
	a, local, remote, err := f.greet(ctx, "")
	if err != nil {
		return nil, nil
	}
	if a.Refusal != "" {
		f.stuck = fmt.Errorf("refused at %s: %s", f.at, printable(a.Refusal, maxNote))
		if a.Wait || f.refusedAt.IsZero() {
			f.refusedAt = time.Now()
		}
		if a.Running && time.Since(f.refusedAt) < handover {
			return nil, nil
		}
		return nil, f.stuck
	}

	f.noSeed(errors.New("it answered, but did not send the roster"))

	// Nothing is bound before the seed answers, so no free port that this rank
	// picks can be the one that rank 0 is about to need.
	p := f.cfg.followerPlace(f.at, local)
	if err := f.cfg.mayListen(p.bind); err != nil {
		return nil, err
	}
	if !f.self.Addr.IsValid() {
		if f.self, err = f.cfg.describe(p); err != nil {
			return nil, err
		}
	}
	f.self.ID = newID()
	node := &Node{}
	if node.network, err = listen(p, 0, remote.Addr()); err != nil {
		return nil, fmt.Errorf("listening for gossip: %w", err)
	}
	v, err := f.await(ctx, node, a.Session, remote)
	if v.Members == nil {
		node.Close()
		return nil, err
	}
	node.roster = v.roster(a.Session, remote.Addr())
	return node, nil
}

// expired also sees a deadline that a socket has met before ctx's own timer.
func expired(ctx context.Context) bool {
	deadline, ok := ctx.Deadline()
	return ctx.Err() != nil || ok && !time.Now().Before(deadline)
}

// greet asks the seed for admission. id is that of this rank's node, if it has one.
func (f *follower) greet(joining context.Context, id string) (a answer, local netip.Addr, remote netip.AddrPort, err error) {
	defer func() {
		// An attempt that the deadline cut short says less than the one before.
		if err != nil && (!expired(joining) || f.stuck == nil) {
			f.noSeed(err)
		}
	}()
	g := f.cfg.greeting()
	g.ID = id
	ctx, cancel := context.WithTimeout(joining, streamTimeout)
	defer cancel()
	conn, err := f.dial(ctx)
	if err != nil {
		return a, local, remote, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	if json.NewEncoder(conn).Encode(g) != nil || readJSON(conn, &a) != nil ||
		a.Refusal == "" && len(a.Session) != len(newID()) {
		return a, local, remote, errForeign
	}
	return a, addrOf(conn.LocalAddr()).Addr(), addrOf(conn.RemoteAddr()), nil
}

// dial tries the seed's addresses in the order in which rank 0 does.
func (f *follower) dial(ctx context.Context) (net.Conn, error) {
	ips, err := f.at.resolve(ctx)
	if err != nil {
		return nil, err
	}
	dialer := net.Dialer{Timeout: streamTimeout / time.Duration(len(ips)+1)}
	var failures []string
	for _, ip := range ips {
		conn, err := dialer.DialContext(ctx, "tcp", netip.AddrPortFrom(ip, f.at.port).String())
		if err == nil {
			return conn, nil
		}
		failures = append(failures, err.Error())
	}
	return nil, errors.New(strings.Join(failures, ", "))
}

// await gossips until the seed's roster is whole and has this rank in it. A view
// without members and without an error means that the rank must greet again.
func (f *follower) await(ctx context.Context, node *Node, session string, seed netip.AddrPort) (view, error) {
	in := &inbox{cfg: f.cfg, final: make(chan struct{})}
	if err := node.start(f.cfg, session, f.self, &delegate{receive: in.receive}, nil); err != nil {
		return view{}, err
	}
	node.network.serve(nil)
	// memberlist's calls take no context; this ends their streams.
	defer context.AfterFunc(ctx, node.network.end)()

	slow := 400*time.Millisecond + time.Duration(f.cfg.Size)*10*time.Millisecond
	for vacant := 0; !in.latest().final(); {
		if _, err := node.list.Join([]string{seed.String()}); err != nil {
			// A seed that is only overloaded may already count this node in.
			if a, _, _, err := f.greet(ctx, f.self.ID); err == nil && a.Session != session {
				break
			}
		} else if v := in.latest(); v.IDs != nil && v.IDs[f.cfg.Rank] == f.self.ID {
			vacant = 0
			f.waitingFor(v)
		} else if vacant++; v.IDs != nil && v.IDs[f.cfg.Rank] == "" && vacant <= maxVacant {
			f.waitingFor(v)
		} else {
			break
		}
		select {
		case <-time.After(slow):
		case <-in.final:
		case <-ctx.Done():
			return view{}, nil
		}
	}
	switch v := in.latest(); {
	case !v.final() || v.IDs[f.cfg.Rank] != f.self.ID:
		return view{}, nil
	case v.Ended:
		return view{}, v.missing()
	default:
		return v, nil
	}
}

func (f *follower) waitingFor(v view) {
	missing := v.missing()
	missing.Ranks = slices.DeleteFunc(missing.Ranks, func(r int) bool { return r == f.cfg.Rank })
	if len(missing.Ranks) > 0 {
		f.stuck = missing
	}
}

// inbox holds the seed's latest view. A final one is never replaced.
type inbox struct {
	cfg   Config
	final chan struct{}

	mu   sync.Mutex
	view view
}

func (in *inbox) receive(buf []byte) {
	v, err := parseView(buf, in.cfg.Size)
	if err != nil {
		in.cfg.Logger.Warn("ignoring a bad view of the job", "error", err)
		return
	}
	in.mu.Lock()
	defer in.mu.Unlock()
	if !in.view.final() {
		in.view = v
		if v.final() {
			close(in.final)
		}
	}
}

func (in *inbox) latest() view {
	in.mu.Lock()
	defer in.mu.Unlock()
	return in.view
}
