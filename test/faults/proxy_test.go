//go:build linux

package faults

import (
	"net"
	"sync"
	"testing"
)

// proxy carries one link, and damages it on demand.
type proxy struct {
	listener net.Listener

	mu     sync.Mutex
	conns  []net.Conn
	silent bool
	flip   *flip
}

// flip changes one byte, offset bytes into what next travels in one direction.
type flip struct {
	upstream bool
	offset   int
	mask     byte
}

func newProxy(t *testing.T, target string) *proxy {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	p := &proxy{listener: listener}
	t.Cleanup(p.reset)
	go func() {
		client, err := listener.Accept()
		if err != nil {
			return
		}
		server, err := net.Dial("tcp", target)
		if err != nil {
			client.Close()
			return
		}
		p.change(func() { p.conns = []net.Conn{client, server} })
		go p.carry(server, client, true)
		p.carry(client, server, false)
	}()
	return p
}

func (p *proxy) change(f func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	f()
}

func (p *proxy) carry(dst, src net.Conn, upstream bool) {
	buf := make([]byte, 64<<10)
	for {
		n, err := src.Read(buf)
		var silent bool
		p.change(func() {
			silent = p.silent
			if f := p.flip; f != nil && f.upstream == upstream {
				if f.offset < n {
					buf[f.offset] ^= f.mask
					p.flip = nil
				}
				f.offset -= n
			}
		})
		if silent {
			return
		}
		// A failed write shows again as the end of the other direction.
		_, _ = dst.Write(buf[:n])
		if err != nil {
			_ = dst.(*net.TCPConn).CloseWrite()
			return
		}
	}
}

func (p *proxy) partition() { p.change(func() { p.silent = true }) }

func (p *proxy) corrupt(f flip) { p.change(func() { p.flip = &f }) }

func (p *proxy) reset() {
	p.listener.Close()
	p.change(func() {
		for _, c := range p.conns {
			c.Close()
		}
	})
}
