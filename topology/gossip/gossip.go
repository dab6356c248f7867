// Package gossip finds the ranks of a job from one seed address, through
// HashiCorp's memberlist. There is no server to run: rank 0 listens at the
// seed address, and ranks start in any order. Most programs call mxcomm.Join
// instead.
package gossip

import (
	"context"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"time"

	"github.com/hashicorp/memberlist"

	"github.com/mxcomm/mxcomm/topology"
)

// maxSize keeps the roster well inside memberlist's limit on a message.
const maxSize = 4096

// Config describes one rank of a job.
type Config struct {
	// Rank is this rank's number, from 0, and Size the number of ranks.
	Rank, Size int
	// Seed is the host and port where rank 0 listens, on TCP and UDP.
	Seed string
	// Job is a name that all ranks must agree on. It may be empty.
	Job string
	// Secret encrypts gossip and keeps strangers out. Without one, addresses
	// beyond loopback are refused, unless Insecure is set.
	Secret   []byte
	Insecure bool
	// DataAddr is the address of this host that carries data. By default it is
	// the one that routes to the seed.
	DataAddr netip.Addr
	// Listen opens this rank's data listener and returns its port. It is called
	// at most once, when the address is known. The zero Addr means all of them.
	Listen func(netip.Addr) (port uint16, err error)
	// Logger receives progress. Nil logs nothing.
	Logger *slog.Logger
}

// Node is a rank that has joined. Until it is closed it keeps gossiping, and so
// defends its rank against a duplicate.
type Node struct {
	roster  topology.Roster
	list    *memberlist.Memberlist
	network *network
}

// Join returns when all ranks have joined. If ctx's deadline comes first, the
// error is a *MissingError.
func Join(ctx context.Context, cfg Config) (*Node, error) {
	switch {
	case cfg.Size < 1 || cfg.Size > maxSize:
		return nil, fmt.Errorf("the world size is %d; it must be from 1 to %d", cfg.Size, maxSize)
	case cfg.Rank < 0 || cfg.Rank >= cfg.Size:
		return nil, fmt.Errorf("rank %d is outside a world of size %d", cfg.Rank, cfg.Size)
	case len(cfg.Job) > maxJob:
		return nil, fmt.Errorf("the job name has %d bytes; the limit is %d", len(cfg.Job), maxJob)
	case cfg.Listen == nil:
		return nil, errors.New("gossip.Config.Listen is nil")
	}
	at, err := parseSeed(cfg.Seed)
	if err != nil {
		return nil, err
	}
	if cfg.Logger == nil {
		cfg.Logger = slog.New(slog.DiscardHandler)
	}
	if cfg.Rank == 0 {
		return lead(ctx, cfg, at)
	}
	return follow(ctx, cfg, at)
}

// Roster returns the job's ranks, with addresses that are valid on this host.
func (n *Node) Roster() topology.Roster { return n.roster }

// Close stops gossiping and frees the ports. It waits for no peer.
func (n *Node) Close() error {
	if n.list == nil {
		return n.network.Shutdown()
	}
	return n.list.Shutdown()
}

// start gossips on the node's network. The session is memberlist's label, so
// packets of other groups, even earlier ones at the same port, are dropped.
func (n *Node) start(cfg Config, session string, self member, d *delegate, events memberlist.EventDelegate) error {
	meta, err := json.Marshal(self)
	if err != nil {
		return err
	}
	d.meta = meta
	// The local profile declares busy nodes dead.
	c := memberlist.DefaultLANConfig()
	// The roster comes from the seed, so a large group can afford to gossip slowly.
	slowdown := time.Duration(1 + cfg.Size/8)
	c.ProbeInterval, c.GossipInterval = c.ProbeInterval*slowdown, c.GossipInterval*slowdown
	c.Name, c.Label, c.Transport = self.ID, session, n.network
	c.Delegate, c.Events = d, events
	c.SecretKey = cfg.key("gossip")
	c.EnableCompression = false
	c.Logger = slog.NewLogLogger(cfg.Logger.Handler(), slog.LevelDebug)
	n.list, err = memberlist.Create(c)
	return err
}

// key derives a key for one purpose from the secret; it is nil without one.
func (c Config) key(purpose string) []byte {
	if len(c.Secret) == 0 {
		return nil
	}
	key, err := hkdf.Key(sha256.New, c.Secret, nil, "mxcomm "+purpose, 32)
	if err != nil {
		panic(err) // only for lengths that SHA-256 cannot give
	}
	return key
}

// describe opens the data listener and returns this rank's entry, without ID.
func (c Config) describe(p place) (member, error) {
	if c.DataAddr.IsValid() {
		p = place{bind: c.DataAddr, advertise: c.DataAddr}
	}
	if err := c.mayListen(p.bind); err != nil {
		return member{}, err
	}
	host, err := os.Hostname()
	if err != nil {
		return member{}, err
	}
	port, err := c.Listen(p.bind)
	if err != nil {
		return member{}, fmt.Errorf("listening for data: %w", err)
	}
	return member{Member: topology.Member{
		Rank: c.Rank, Host: printable(host, maxHost), PID: os.Getpid(), Addr: netip.AddrPortFrom(p.advertise, port),
	}}, nil
}

func newID() string { return rand.Text()[:16] }

// delegate carries a rank's entry, and the seed's view of the job.
type delegate struct {
	meta    []byte
	tell    func() []byte // on the seed
	receive func([]byte)  // on the others
}

func (d *delegate) NodeMeta(int) []byte                 { return d.meta }
func (d *delegate) GetBroadcasts(int, int) [][]byte     { return nil }
func (d *delegate) MergeRemoteState(buf []byte, _ bool) { d.NotifyMsg(buf) }

func (d *delegate) NotifyMsg(buf []byte) {
	if d.receive != nil {
		d.receive(buf)
	}
}

func (d *delegate) LocalState(join bool) []byte {
	if !join || d.tell == nil {
		return nil
	}
	return d.tell()
}
