// Package lab makes several hosts on one Linux machine out of network
// namespaces, joined at a chosen link speed and cut off from everything else.
//
// The namespaces have no names and touch none of the machine's interfaces. They
// and every process in them end with Close, or with the process that made them,
// however it ends.
package lab

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"

	"github.com/mxcomm/mxcomm/internal/tool/bitrate"
)

// Interface is the name of each host's link.
const Interface = "lab0"

const maxHosts = 128

// ErrUnavailable marks a machine that lacks the tools or the rights for a lab.
var ErrUnavailable = errors.New("cannot make hosts out of network namespaces")

// Config describes a lab.
type Config struct {
	Hosts int
	Rate  bitrate.Rate // of each host's link, each way; 0 leaves it unshaped
}

// Lab is a set of hosts.
type Lab struct {
	tools tools
	hub   *namespace // holds the switch and, without root, owns the user namespace
	hosts []*namespace
}

// New makes the hosts. Without root's rights, it needs user namespaces.
func New(ctx context.Context, cfg Config) (_ *Lab, err error) {
	if cfg.Hosts < 1 || cfg.Hosts > maxHosts {
		return nil, fmt.Errorf("a lab has 1 to %d hosts, not %d", maxHosts, cfg.Hosts)
	}
	l := &Lab{}
	if l.tools, err = findTools(); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrUnavailable, err)
	}
	defer func() {
		if err != nil {
			l.Close()
		}
	}()
	if l.hub, err = l.tools.newNamespace(nil, "switch"); err != nil {
		return nil, fmt.Errorf("%w: %w (this takes root, or a kernel that lets users make user namespaces)", ErrUnavailable, err)
	}
	for i := range cfg.Hosts {
		// A host is named by its address, so that the name resolves without DNS.
		host, err := l.tools.newNamespace(l.hub, l.Addr(i))
		if err != nil {
			return nil, err
		}
		l.hosts = append(l.hosts, host)
	}
	if err := l.connect(ctx, cfg.Rate); err != nil {
		if ctx.Err() != nil {
			return nil, context.Cause(ctx)
		}
		return nil, fmt.Errorf("%w: %w", ErrUnavailable, err)
	}
	return l, nil
}

// Addr is a host's IPv4 address, and its name.
func (l *Lab) Addr(host int) string { return fmt.Sprintf("10.77.0.%d", host+1) }

// Command prepares a program to run on a host. Its Process is the program
// itself, so signals reach it.
func (l *Lab) Command(ctx context.Context, host int, name string, args ...string) *exec.Cmd {
	return l.tools.command(ctx, l.hosts[host], name, args...)
}

// Close kills whatever still runs on the hosts and removes them.
func (l *Lab) Close() {
	for _, host := range l.hosts {
		host.close()
	}
	if l.hub != nil {
		l.hub.close()
	}
	l.hosts, l.hub = nil, nil
}

// Counters is the traffic of one host's link since the lab was made. Headers
// count once for each batch of up to 64 KiB that the kernel sends.
type Counters struct {
	Host          string `json:"host"`
	SentBytes     int64  `json:"sent_bytes"`
	ReceivedBytes int64  `json:"received_bytes"`
}

// Counters reads every host's interface.
func (l *Lab) Counters() ([]Counters, error) {
	counters := make([]Counters, len(l.hosts))
	for i, host := range l.hosts {
		path := fmt.Sprintf("/proc/%d/net/dev", host.pid())
		table, err := os.ReadFile(path)
		if err != nil {
			return nil, err
		}
		// Eight columns for receiving, then eight for sending, each with bytes first.
		_, row, _ := strings.Cut(string(table), Interface+":")
		columns := strings.Fields(row)
		if len(columns) < 16 {
			return nil, fmt.Errorf("host %s has lost its interface %s", l.Addr(i), Interface)
		}
		received, err1 := strconv.ParseInt(columns[0], 10, 64)
		sent, err2 := strconv.ParseInt(columns[8], 10, 64)
		if err := errors.Join(err1, err2); err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
		counters[i] = Counters{l.Addr(i), sent, received}
	}
	return counters, nil
}
