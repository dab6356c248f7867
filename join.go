// Package mxcomm turns separately started processes into a group that exchanges
// compressed tensors. Call [Join] on every rank; package all2all has the
// collectives.
package mxcomm

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/internal/engine/discover"
	"github.com/mxcomm/mxcomm/internal/engine/exchange"
	"github.com/mxcomm/mxcomm/internal/engine/survey"
	"github.com/mxcomm/mxcomm/internal/metrics"
	"github.com/mxcomm/mxcomm/topology/gossip"
	"github.com/mxcomm/mxcomm/transport"
	"github.com/mxcomm/mxcomm/transport/grpcnet"
)

// Join finds the job's other ranks, which may start in any order, connects to
// each, and returns once every pair is connected. A rank that is missing or
// unreachable at the deadline is named in a *transport.Error. ctx bounds only
// the joining.
//
// Close the group before the process exits: that delivers its last messages. A
// failed group stays failed; close it and call Join again for a new one.
func Join(ctx context.Context, cfg Config) (*all2all.Group, error) {
	s, err := cfg.resolve()
	if err != nil {
		return nil, err
	}
	group, err := join(ctx, s)
	if err != nil {
		return nil, fmt.Errorf("rank %d of %d could not join: %w", s.Rank, s.WorldSize, err)
	}
	return group, nil
}

func join(ctx context.Context, s settings) (_ *all2all.Group, err error) {
	start := time.Now()
	log := s.Logger.With("rank", s.Rank)
	var services closers
	defer func() {
		if err != nil {
			services.Close()
		}
	}()
	var meter *metrics.Server
	if s.MetricsAddr != "" {
		if meter, err = metrics.Listen(s.MetricsAddr); err != nil {
			return nil, err
		}
		services = append(services, meter)
		log.Info("serving metrics", "address", meter.Addr())
	}

	var link transport.Transport
	if s.WorldSize == 1 {
		link = transport.InProcess(1)[0]
	} else {
		var node *gossip.Node
		if link, node, err = connect(ctx, s); err != nil {
			return nil, err
		}
		services = append(services, node)
	}
	if meter != nil {
		link = meter.Time(link)
	}
	link = owner{link, sync.OnceValue(append(closers{link}, services...).Close)}
	group := all2all.NewGroup(link, all2all.Config{Timeout: s.Timeout, Logger: s.Logger, CacheBytes: s.CacheBytes})
	if err := findNeighbours(ctx, group, s); err != nil {
		services = closers{group}
		return nil, err
	}
	if meter != nil {
		meter.Report(group)
	}
	attachAuto(group, s.Auto, s.Logger)
	log.Info("joined", "size", s.WorldSize, "time", time.Since(start))
	return group, nil
}

func findNeighbours(ctx context.Context, group *all2all.Group, s settings) error {
	ctx, cancel := context.WithTimeout(ctx, s.JoinTimeout)
	defer cancel()
	core := (*exchange.Group)(group)
	if err := core.ShareMemory(ctx, survey.HostID(""), s.route); err != nil {
		return err
	}
	core.SetLocator(discover.Locator(core, s.Domain, s.Logger))
	return core.Locate(ctx, exchange.Host{})
}

func connect(ctx context.Context, s settings) (transport.Transport, *gossip.Node, error) {
	ctx, cancel := context.WithTimeout(ctx, s.JoinTimeout)
	defer cancel()
	log := s.Logger.With("rank", s.Rank)
	var listener *net.TCPListener
	node, err := gossip.Join(ctx, gossip.Config{
		Rank: s.Rank, Size: s.WorldSize, Seed: s.Seed, Job: s.Job,
		Secret: []byte(s.Secret), Insecure: s.Insecure, DataAddr: s.dataAddr, Logger: log,
		Listen: func(ip netip.Addr) (_ uint16, err error) {
			if listener, err = net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(ip, s.dataPort))); err != nil {
				return 0, err
			}
			return listener.Addr().(*net.TCPAddr).AddrPort().Port(), nil
		},
	})
	if err != nil {
		if listener != nil {
			listener.Close()
		}
		if missing, ok := errors.AsType[*gossip.MissingError](err); ok {
			err = &transport.Error{Kind: transport.Timeout, Rank: missing.Ranks[0], Reporter: s.Rank, Detail: missing.Error()}
		}
		return nil, nil, err
	}
	roster := node.Roster()
	peers := make([]grpcnet.Peer, len(roster.Members))
	for r, m := range roster.Members {
		peers[r] = grpcnet.Peer{Addr: m.Addr.String(), Host: m.Host}
	}
	link, err := grpcnet.Connect(ctx, listener, grpcnet.Config{
		Rank: s.Rank, Peers: peers, Session: roster.Session,
		Secret: []byte(s.Secret), Certificates: s.certificates, Timeout: s.Timeout, Logger: log,
	})
	if err != nil {
		node.Close()
		return nil, nil, err
	}
	return link, node, nil
}

// owner is a transport whose Close also ends the services beside it.
type owner struct {
	transport.Transport
	close func() error
}

func (o owner) Close() error { return o.close() }

type closers []io.Closer

func (cs closers) Close() error {
	var err error
	for _, c := range cs {
		err = errors.Join(err, c.Close())
	}
	return err
}
