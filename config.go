package mxcomm

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/mxcomm/mxcomm/internal/engine/peer"
	"github.com/mxcomm/mxcomm/transport"
	"github.com/mxcomm/mxcomm/transport/grpcnet"
)

const defaultTimeout = 5 * time.Minute

// Config holds the settings of [Join]. A zero field takes its value from the
// environment variable named beside it, so under a launcher the zero Config
// is all that is needed.
type Config struct {
	// Rank, from 0, and WorldSize come from RANK and WORLD_SIZE, or from Open
	// MPI or Slurm. If WorldSize is set here, Rank is used even when it is 0.
	Rank, WorldSize int
	// Seed is the HOST:PORT where rank 0 listens: MXCOMM_SEED, or MASTER_ADDR and
	// MASTER_PORT. torchrun keeps that port for itself, so there it is
	// MASTER_PORT+1000.
	Seed string
	// Job is a name that all ranks must share: MXCOMM_JOB, or the launcher's.
	Job string
	// DataAddr is the IP address or the interface that carries this rank's data:
	// MXCOMM_DATA_ADDR. The default is the address that routes to the seed.
	DataAddr string

	// Secret encrypts all traffic and keeps strangers out: MXCOMM_SECRET, or the
	// file that MXCOMM_SECRET_FILE names. Space around it is ignored.
	Secret string
	// Insecure allows listening beyond loopback with no secret: MXCOMM_INSECURE.
	Insecure bool
	// CertFile, KeyFile and CAFile are PEM files for the data connections' mutual
	// TLS, in place of the certificate derived from Secret: MXCOMM_TLS_CERT,
	// MXCOMM_TLS_KEY and MXCOMM_TLS_CA. Gossip still uses Secret.
	CertFile, KeyFile, CAFile string

	// Timeout bounds each call, and a peer's silence: MXCOMM_TIMEOUT, or 5 minutes.
	Timeout time.Duration
	// JoinTimeout bounds Join: MXCOMM_JOIN_TIMEOUT, or Timeout.
	JoinTimeout time.Duration

	// Logger receives logs. The default is none, or standard error if MXCOMM_LOG
	// is debug, info, warn or error.
	Logger *slog.Logger
	// MetricsAddr is the HOST:PORT that serves Prometheus metrics at /metrics.
	// The default is none, or MXCOMM_METRICS_ADDR with the rank's number on its
	// host added to the port.
	MetricsAddr string

	// Domain labels the ranks that a fast link joins, between which reductions send
	// each value once: MXCOMM_DOMAIN. All ranks give one or none, and the same on all
	// keeps reductions flat. The default is the host, or over NCCL the NVLink clique.
	Domain string
	// Route is MXCOMM_ROUTE. With "auto", the default, the ranks of a host share memory
	// where they can. "network" turns that off, and with "peer" it is an error if they cannot.
	Route string
	// CacheBytes caps the bases of the codec delta on each host: MXCOMM_CACHE, such as
	// 20GiB, or a quarter of the available memory. Below 0, or with MXCOMM_CACHE=0, none are kept.
	CacheBytes int64
	// Auto tunes the codec "auto".
	Auto AutoConfig
}

// settings is a Config with its defaults filled in and its files read.
type settings struct {
	Config
	route        peer.Choice
	dataAddr     netip.Addr
	dataPort     uint16
	certificates *grpcnet.Certificates
}

func (c Config) resolve() (settings, error) {
	s := settings{Config: c}
	l, err := c.launch()
	if err != nil {
		return s, err
	}
	s.Rank, s.WorldSize = l.rank, l.size
	switch {
	case l.size < 1 || l.size > transport.MaxRanks:
		return s, fmt.Errorf("the world size is %d; it must be from 1 to %d", l.size, transport.MaxRanks)
	case l.rank < 0 || l.rank >= l.size:
		return s, fmt.Errorf("the rank is %d; with world size %d it must be from 0 to %d", l.rank, l.size, l.size-1)
	}
	s.Domain = given(c.Domain, "MXCOMM_DOMAIN")
	if s.route, err = peer.ParseChoice(given(c.Route, "MXCOMM_ROUTE")); err != nil {
		return s, err
	}
	s.Job = cmp.Or(given(c.Job, "MXCOMM_JOB"), l.job)
	if s.Seed = given(c.Seed, "MXCOMM_SEED"); s.Seed == "" && l.size > 1 {
		if s.Seed, err = l.seed(); err != nil {
			return s, err
		}
	}
	err = errors.Join(s.readSecret(), s.readCertificates(), s.readTimeouts(), s.readLogger(), s.readCache(), s.readData(l), s.readMetrics(l))
	return s, err
}

func env(name string) string { return strings.TrimSpace(os.Getenv(name)) }

// given returns a field of Config, or else its environment variable.
func given(field, name string) string { return cmp.Or(strings.TrimSpace(field), env(name)) }

func (s *settings) readTimeouts() (err error) {
	if s.Timeout, err = duration(s.Timeout, "MXCOMM_TIMEOUT", defaultTimeout); err == nil {
		s.JoinTimeout, err = duration(s.JoinTimeout, "MXCOMM_JOIN_TIMEOUT", s.Timeout)
	}
	return err
}

func duration(field time.Duration, name string, standard time.Duration) (time.Duration, error) {
	text := env(name)
	if field < 0 {
		return 0, fmt.Errorf("a timeout of %v is negative", field)
	}
	if field > 0 || text == "" {
		return cmp.Or(field, standard), nil
	}
	// A bare number is refused: NCCL's are in milliseconds, and PyTorch's in seconds.
	d, err := time.ParseDuration(strings.ToLower(strings.ReplaceAll(text, " ", "")))
	if err != nil || d <= 0 {
		return 0, fmt.Errorf("%s is %q; give a positive time with its unit, such as 30s or 10m", name, text)
	}
	return d, nil
}

func (s *settings) readCache() error {
	text := env("MXCOMM_CACHE")
	if s.CacheBytes != 0 || text == "" {
		return nil
	}
	// A comma could be a decimal point, or stand between thousands.
	bytes, err := humanize.ParseBytes(text)
	if err != nil || bytes > math.MaxInt64 || strings.Contains(text, ",") {
		return fmt.Errorf("MXCOMM_CACHE is %q; give a size such as 500MB or 20GiB", text)
	}
	s.CacheBytes = cmp.Or(int64(bytes), -1)
	return nil
}

func (s *settings) readLogger() error {
	if s.Logger != nil {
		return nil
	}
	s.Logger = slog.New(slog.DiscardHandler)
	text := env("MXCOMM_LOG")
	if text == "" || strings.EqualFold(text, "off") {
		return nil
	}
	var level slog.Level
	if level.UnmarshalText([]byte(strings.Replace(strings.ToLower(text), "warning", "warn", 1))) != nil {
		return fmt.Errorf("MXCOMM_LOG is %q; use debug, info, warn, error or off", text)
	}
	s.Logger = slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: level}))
	return nil
}

func (s *settings) readData(l launch) (err error) {
	if text := env("MXCOMM_DATA_PORT"); text != "" {
		if s.dataPort, err = l.ownPort("MXCOMM_DATA_PORT", text); err != nil {
			return err
		}
	}
	text := given(s.DataAddr, "MXCOMM_DATA_ADDR")
	if text == "" {
		return nil
	}
	if ip, err := netip.ParseAddr(strings.Trim(text, "[]")); err == nil && routable(ip) {
		s.dataAddr = ip.Unmap()
		return nil
	}
	nic, err := net.InterfaceByName(text)
	if err != nil {
		return fmt.Errorf("the data address (MXCOMM_DATA_ADDR) %q is neither an IP address that peers can reach nor an interface of this host", text)
	}
	addrs, err := nic.Addrs()
	if err != nil {
		return fmt.Errorf("interface %s: %w", text, err)
	}
	for _, addr := range addrs {
		p, err := netip.ParsePrefix(addr.String())
		if err == nil && routable(p.Addr()) && (!s.dataAddr.IsValid() || s.dataAddr.Is6() && p.Addr().Is4()) {
			s.dataAddr = p.Addr()
		}
	}
	if !s.dataAddr.IsValid() {
		return fmt.Errorf("interface %s (MXCOMM_DATA_ADDR) has no address that peers can reach", text)
	}
	return nil
}

func routable(ip netip.Addr) bool {
	return !ip.IsUnspecified() && (ip.Is4() || !ip.IsLinkLocalUnicast())
}

func (s *settings) readMetrics(l launch) error {
	text := env("MXCOMM_METRICS_ADDR")
	if s.MetricsAddr = strings.TrimSpace(s.MetricsAddr); s.MetricsAddr != "" || text == "" {
		return nil
	}
	host, digits, err := net.SplitHostPort(text)
	if err != nil {
		host, digits = "127.0.0.1", text
	}
	port, err := l.ownPort("MXCOMM_METRICS_ADDR", digits)
	s.MetricsAddr = net.JoinHostPort(host, strconv.Itoa(int(port)))
	return err
}

// ownPort gives each rank of a host its own port, counting up from a setting.
func (l launch) ownPort(name, digits string) (uint16, error) {
	port, err := strconv.Atoi(digits)
	if highest := math.MaxUint16 - l.localRank; err != nil || port < 1 || port > highest {
		return 0, fmt.Errorf("%s has the port %q; it must be a number from 1 to %d", name, digits, highest)
	}
	return uint16(port + l.localRank), nil
}
