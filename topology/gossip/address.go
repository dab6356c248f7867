package gossip

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"syscall"
)

type seedAddr struct {
	host string
	port uint16
}

func parseSeed(s string) (seedAddr, error) {
	host, digits, err := net.SplitHostPort(s)
	if err != nil || host == "" {
		return seedAddr{}, fmt.Errorf("the seed address %q is not HOST:PORT or [IPV6]:PORT", s)
	}
	port, err := strconv.ParseUint(digits, 10, 16)
	if err != nil || port == 0 {
		return seedAddr{}, fmt.Errorf("the seed address %q needs a port from 1 to 65535", s)
	}
	if ip, err := netip.ParseAddr(host); err == nil && (ip.IsUnspecified() || ip.Is6() && ip.IsLinkLocalUnicast()) {
		return seedAddr{}, fmt.Errorf("the seed address %q does not identify a host to other ranks: use an address or the name of rank 0's host", s)
	}
	return seedAddr{host, uint16(port)}, nil
}

func (s seedAddr) String() string { return net.JoinHostPort(s.host, strconv.Itoa(int(s.port))) }

// named reports whether other hosts may resolve the seed differently than this
// one does. Debian, for one, maps a host's own name to 127.0.1.1.
func (s seedAddr) named() bool {
	_, err := netip.ParseAddr(s.host)
	return err != nil && !strings.EqualFold(strings.TrimSuffix(s.host, "."), "localhost")
}

// resolve lists the seed's addresses: loopback last, and IPv4 before IPv6.
func (s seedAddr) resolve(ctx context.Context) ([]netip.Addr, error) {
	ips, err := net.DefaultResolver.LookupNetIP(ctx, "ip", s.host)
	if err != nil {
		return nil, err
	}
	for i, ip := range ips {
		ips[i] = ip.Unmap()
	}
	ips = slices.DeleteFunc(ips, func(ip netip.Addr) bool { return ip.Is6() && ip.IsLinkLocalUnicast() })
	if len(ips) == 0 {
		return nil, fmt.Errorf("%s has only link-local addresses", s.host)
	}
	order := func(ip netip.Addr) int {
		if ip.IsLoopback() {
			return 1000 + ip.BitLen()
		}
		return ip.BitLen()
	}
	slices.SortStableFunc(ips, func(a, b netip.Addr) int { return cmp.Compare(order(a), order(b)) })
	return ips, nil
}

// place is where a rank listens and what it tells others. The zero bind means
// every address. Advertising loopback means "on the seed's host": see localize.
type place struct{ bind, advertise netip.Addr }

func (c Config) mayLeaveLoopback() bool { return len(c.Secret) > 0 || c.Insecure }

func (c Config) mayListen(ip netip.Addr) error {
	if ip.IsLoopback() || c.mayLeaveLoopback() {
		return nil
	}
	return fmt.Errorf("listening beyond loopback (the seed is %s) needs a secret: "+
		"make one with `openssl rand -hex 32` and give it to every rank in MXCOMM_SECRET, or in a file named by MXCOMM_SECRET_FILE; "+
		"on a network that you trust, --insecure or MXCOMM_INSECURE=1 runs without", c.Seed)
}

// seedPlace chooses rank 0's place among the seed's addresses. foreign is set
// if none belongs to this host, which is right only behind a forwarded port.
func (c Config) seedPlace(at seedAddr, ips []netip.Addr) (p place, foreign bool, err error) {
	if i := slices.IndexFunc(ips, isLocal); i >= 0 {
		if !at.named() || !c.mayLeaveLoopback() {
			return place{ips[i], ips[i]}, false, nil
		}
		return place{advertise: netip.AddrFrom4([4]byte{127, 0, 0, 1})}, false, nil
	}
	// Connecting a UDP socket picks a route and sends nothing.
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(ips[0], at.port)))
	if err != nil {
		return place{}, true, fmt.Errorf("rank 0 must run on the seed's host, but %s is not an address of this one: %w", at.host, err)
	}
	defer conn.Close()
	return place{advertise: addrOf(conn.LocalAddr()).Addr()}, true, nil
}

// followerPlace is the place of a rank whose connection to the seed left from local.
func (c Config) followerPlace(at seedAddr, local netip.Addr) place {
	if local.IsLoopback() && at.named() && c.mayLeaveLoopback() {
		return place{advertise: local}
	}
	return place{local, local}
}

// localize makes an advertised address valid for a rank that reaches the seed at via.
func localize(addr netip.AddrPort, via netip.Addr) netip.AddrPort {
	if addr.Addr().IsLoopback() && via.IsValid() && !via.IsLoopback() {
		return netip.AddrPortFrom(via, addr.Port())
	}
	return addr
}

func isLocal(ip netip.Addr) bool {
	conn, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(ip, 0)))
	if err != nil {
		return !errors.Is(err, syscall.EADDRNOTAVAIL) && !errors.Is(err, syscall.EAFNOSUPPORT)
	}
	conn.Close()
	return true
}

// addrOf converts a TCP or UDP address.
func addrOf(a net.Addr) netip.AddrPort {
	ap := a.(interface{ AddrPort() netip.AddrPort }).AddrPort()
	return netip.AddrPortFrom(ap.Addr().Unmap(), ap.Port())
}
