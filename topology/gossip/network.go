package gossip

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/hashicorp/memberlist"
)

const (
	// maxStreams bounds the descriptors that strangers can occupy. A rank that
	// finds no room tries again.
	maxStreams = 512
	// streamTimeout bounds a greeting, and the wait for a stream's first byte.
	streamTimeout = 5 * time.Second
	// errorPause keeps a listener that is out of descriptors from spinning.
	errorPause = 50 * time.Millisecond
)

// network is memberlist's transport. Unlike the stock one, it shares its TCP
// port with greetings, localizes addresses, and ends its streams on Shutdown.
type network struct {
	addr netip.AddrPort // as advertised
	via  netip.Addr     // where this rank reaches the seed
	tcp  *net.TCPListener
	udp  *net.UDPConn

	packets chan *memberlist.Packet
	streams chan net.Conn
	slots   chan struct{}
	life    context.Context
	end     context.CancelFunc
	wg      sync.WaitGroup
}

// listen binds one port number for both TCP and UDP; port 0 picks a free one.
func listen(p place, port uint16, via netip.Addr) (*network, error) {
	for tries := 1; ; tries++ {
		tcp, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(p.bind, port)))
		if err != nil {
			return nil, err
		}
		got := addrOf(tcp.Addr()).Port()
		udp, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(p.bind, got)))
		if err != nil {
			tcp.Close()
			if port == 0 && tries < 20 && errors.Is(err, syscall.EADDRINUSE) {
				continue
			}
			return nil, err
		}
		n := &network{
			addr: netip.AddrPortFrom(p.advertise, got), via: via, tcp: tcp, udp: udp,
			packets: make(chan *memberlist.Packet), streams: make(chan net.Conn), slots: make(chan struct{}, maxStreams),
		}
		n.life, n.end = context.WithCancel(context.Background())
		return n, nil
	}
}

// serve starts reading. greet, which may be nil, answers greetings.
func (n *network) serve(greet func(net.Conn)) {
	n.wg.Go(n.readPackets)
	n.wg.Go(func() {
		for n.life.Err() == nil {
			conn, err := n.tcp.Accept()
			if err != nil {
				sleep(n.life, errorPause)
				continue
			}
			select {
			case n.slots <- struct{}{}:
				s := n.track(conn, func() { <-n.slots })
				n.wg.Go(func() { n.route(s, greet) })
			default:
				conn.Close()
			}
		}
	})
}

// route tells a greeting from a memberlist stream by its first byte.
func (n *network) route(s *stream, greet func(net.Conn)) {
	first := make([]byte, 1)
	if s.SetDeadline(time.Now().Add(streamTimeout)) != nil {
		s.Close()
		return
	}
	if _, err := io.ReadFull(s.Conn, first); err != nil {
		s.Close()
		return
	}
	s.reader = io.MultiReader(bytes.NewReader(first), s.Conn)
	if first[0] == '{' {
		if greet != nil {
			greet(s)
		}
		s.Close()
		return
	}
	select {
	case n.streams <- s:
	case <-n.life.Done():
		s.Close()
	}
}

func (n *network) readPackets() {
	buf := make([]byte, 1<<16)
	for n.life.Err() == nil {
		size, from, err := n.udp.ReadFrom(buf)
		if err != nil {
			sleep(n.life, errorPause)
			continue
		}
		if size == 0 {
			continue
		}
		select {
		case n.packets <- &memberlist.Packet{Buf: bytes.Clone(buf[:size]), From: from, Timestamp: time.Now()}:
		case <-n.life.Done():
		}
	}
}

// stream is a connection that does not outlive its network.
type stream struct {
	net.Conn
	reader  io.Reader
	release func()
}

func (n *network) track(conn net.Conn, released func()) *stream {
	stop := context.AfterFunc(n.life, func() { conn.Close() })
	return &stream{conn, conn, sync.OnceFunc(func() { stop(); released() })}
}

func (s *stream) Read(p []byte) (int, error) { return s.reader.Read(p) }

func (s *stream) Close() error {
	s.release()
	return s.Conn.Close()
}

func (n *network) PacketCh() <-chan *memberlist.Packet { return n.packets }
func (n *network) StreamCh() <-chan net.Conn           { return n.streams }

func (n *network) FinalAdvertiseAddr(string, int) (net.IP, int, error) {
	return n.addr.Addr().AsSlice(), int(n.addr.Port()), nil
}

func (n *network) WriteTo(b []byte, addr string) (time.Time, error) {
	to, err := netip.ParseAddrPort(addr)
	if err == nil {
		_, err = n.udp.WriteToUDPAddrPort(b, localize(to, n.via))
	}
	return time.Now(), err
}

func (n *network) DialTimeout(addr string, timeout time.Duration) (net.Conn, error) {
	to, err := netip.ParseAddrPort(addr)
	if err != nil {
		return nil, err
	}
	conn, err := (&net.Dialer{Timeout: timeout}).DialContext(n.life, "tcp", localize(to, n.via).String())
	if err != nil {
		return nil, err
	}
	return n.track(conn, func() {}), nil
}

func (n *network) Shutdown() error {
	n.end()
	err := errors.Join(n.tcp.Close(), n.udp.Close())
	n.wg.Wait()
	return err
}

// sleep reports whether d passed before ctx ended.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
