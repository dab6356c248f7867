//go:build linux

// Package faults breaks running jobs of real processes.
package faults

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/mxcomm/mxcomm"
	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/test/internal/ranks"
	"github.com/mxcomm/mxcomm/topology/gossip"
	"github.com/mxcomm/mxcomm/transport/grpcnet"
)

func TestMain(m *testing.M) {
	ranks.Main(m, map[string]func() error{"endless": endless, "proxied": proxied, "directed": directed})
}

func number(name string) int {
	n, _ := strconv.Atoi(os.Getenv(name))
	return n
}

// endless exchanges until the group fails.
func endless() error {
	g, err := mxcomm.Join(context.Background(), mxcomm.Config{JoinTimeout: ranks.Hang})
	if err != nil {
		return err
	}
	return exchangeForever(g)
}

func exchangeForever(g *all2all.Group) error {
	if os.Getenv("HEIR") == strconv.Itoa(g.Rank()) {
		if err := forkHeir(); err != nil {
			return err
		}
	}
	sizes := rand.New(rand.NewPCG(uint64(number("SEED")), 0))
	for step := 0; ; step++ {
		values := 1 + sizes.IntN(2000)
		if step%16 == 15 {
			values = 500_000 // two chunks a peer
		}
		if err := ranks.Exchange(context.Background(), g, step, values); err != nil {
			ranks.ReportError("failed", err)
			if number("SEED")%2 == 0 {
				return nil // without Close, as after log.Fatal
			}
			return g.Close()
		}
		if step == 0 {
			ranks.Report("running", nil)
		}
	}
}

// forkHeir starts a child that holds all of this process's sockets, as a forked
// data loader does. It lives until the test closes this rank's input.
func forkHeir() error {
	files := []uintptr{0}
	entries, err := os.ReadDir("/proc/self/fd")
	if err != nil {
		return err
	}
	for _, e := range entries {
		if target, _ := os.Readlink("/proc/self/fd/" + e.Name()); strings.HasPrefix(target, "socket:") {
			if fd, _ := strconv.Atoi(e.Name()); fd > 2 {
				files = append(files, uintptr(fd))
			}
		}
	}
	if len(files) < number("WORLD_SIZE") {
		return fmt.Errorf("found only %d sockets", len(files)-1)
	}
	cat, err := exec.LookPath("cat")
	if err != nil {
		return err
	}
	_, err = syscall.ForkExec(cat, []string{cat}, &syscall.ProcAttr{Files: files})
	return err
}

// proxied is endless, with the test choosing the addresses that it connects to.
func proxied() error {
	ctx := context.Background()
	rank, secret := number("RANK"), []byte(os.Getenv("MXCOMM_SECRET"))
	timeout, err := time.ParseDuration(os.Getenv("MXCOMM_TIMEOUT"))
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	node, err := gossip.Join(ctx, gossip.Config{
		Rank: rank, Size: number("WORLD_SIZE"), Seed: "127.0.0.1:" + os.Getenv("MASTER_PORT"), Secret: secret,
		Listen: func(netip.Addr) (uint16, error) { return listener.Addr().(*net.TCPAddr).AddrPort().Port(), nil },
	})
	if err != nil {
		return err
	}
	defer node.Close()
	var peers []grpcnet.Peer
	for _, m := range node.Roster().Members {
		peers = append(peers, grpcnet.Peer{Addr: m.Addr.String(), Host: m.Host})
	}
	ranks.Report("roster", peers)
	ranks.Await(&peers)
	link, err := grpcnet.Connect(ctx, listener, grpcnet.Config{Rank: rank, Peers: peers, Session: node.Roster().Session, Secret: secret, Timeout: timeout})
	if err != nil {
		return err
	}
	return exchangeForever(all2all.NewGroup(link, all2all.Config{Timeout: timeout}))
}

// directed makes an exchange of each size that the test tells it, until a zero.
func directed() error {
	g, err := mxcomm.Join(context.Background(), mxcomm.Config{JoinTimeout: ranks.Hang})
	if err != nil {
		return err
	}
	defer g.Close()
	for step := 0; ; step++ {
		var values int
		ranks.Report("idle", nil)
		if ranks.Await(&values); values == 0 {
			return nil
		}
		if err := ranks.Exchange(context.Background(), g, step, values); err != nil {
			return err
		}
	}
}
