package grpcnet

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/mxcomm/mxcomm/transport"
)

func listen(t *testing.T, size int) ([]net.Listener, []Peer) {
	listeners, peers := make([]net.Listener, size), make([]Peer, size)
	for r := range size {
		l, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { l.Close() })
		listeners[r], peers[r] = l, Peer{Addr: l.Addr().String(), Host: "here"}
	}
	return listeners, peers
}

func group(t *testing.T, size int, secret string) []*Transport {
	listeners, peers := listen(t, size)
	ranks, errs := make([]*Transport, size), make([]error, size)
	var wg sync.WaitGroup
	for r := range size {
		wg.Go(func() {
			ranks[r], errs[r] = Connect(t.Context(), listeners[r], Config{Rank: r, Peers: peers, Session: "s", Secret: []byte(secret)})
		})
	}
	wg.Wait()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
	for _, rank := range ranks {
		t.Cleanup(func() { rank.Close() })
	}
	return ranks
}

func noise(seed, size int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(seed)}).Read(b)
	return b
}

func message(b []byte) *transport.Message {
	msg := transport.NewMessage(len(b))
	copy(msg.Data, b)
	return msg
}

// wantFailure returns the last call that err names.
func wantFailure(t *testing.T, err error, kind transport.Kind, rank int, words string) transport.Call {
	t.Helper()
	e, ok := errors.AsType[*transport.Error](err)
	if !ok || e.Kind != kind || e.Rank != rank || e.Host != "here" || !strings.Contains(e.Detail, words) {
		t.Fatalf("got %v, want %s of rank %d with %q", err, kind, rank, words)
	}
	return e.LastCall
}

func TestMessagesOfEverySize(t *testing.T) {
	sizes := []int{0, 1, 1000, 2048 - transport.Spare, 2049 - transport.Spare, 16 << 10, 256<<10 - transport.Spare, transport.MaxMessage, 7, transport.MaxMessage}
	for _, secret := range []string{"", "secret"} {
		ranks := group(t, 2, secret)
		var wg sync.WaitGroup
		for r, rank := range ranks {
			rank.Enter(transport.Call{Seq: 1, Name: strings.Repeat("long name ", 10)})
			wg.Go(func() {
				for i, size := range sizes {
					if err := rank.Send(t.Context(), 1-r, message(noise(2*i+r, size))); err != nil {
						t.Error(err)
					}
				}
			})
			wg.Go(func() {
				for i, size := range sizes {
					msg, err := rank.Recv(t.Context(), 1-r)
					if err != nil || !bytes.Equal(msg.Data, noise(2*i+1-r, size)) {
						t.Errorf("message %d, of %d bytes, is wrong: %v", i, size, err)
						return
					}
					msg.Release()
				}
			})
		}
		wg.Wait()
	}
}

func TestWireBytesAreWithinOnePercent(t *testing.T) {
	const total = 1 << 20
	for _, secret := range []string{"", "secret"} {
		for _, size := range []int{32 << 10, total} {
			ranks := group(t, 2, secret)
			for range total / size {
				if err := ranks[0].Send(t.Context(), 1, message(noise(0, size))); err != nil {
					t.Fatal(err)
				}
				if _, err := ranks[1].Recv(t.Context(), 0); err != nil {
					t.Fatal(err)
				}
			}
			if got := ranks[0].WireBytes(); got <= total || got > total*101/100 {
				t.Errorf("%d bytes in messages of %d took %d on the wire (secret %q)", total, size, got, secret)
			}
		}
	}
}

// fill sends until the link has no room, and returns how many messages it took.
func fill(t *testing.T, from *Transport, to, size int) int {
	full, cancel := context.WithCancel(t.Context())
	cancel()
	for n := 0; ; n++ {
		if err := from.Send(full, to, message(noise(n, size))); errors.Is(err, context.Canceled) {
			return n
		} else if err != nil || n > maxWindow/minCost {
			t.Fatalf("message %d: %v", n, err)
		}
	}
}

func TestFailurePassesAFullLink(t *testing.T) {
	ranks := group(t, 3, "")
	if got, want := fill(t, ranks[0], 1, 100), maxWindow/minCost; got != want {
		t.Fatalf("the link took %d small messages, want %d", got, want)
	}
	fill(t, ranks[0], 2, 1<<20)
	ranks[0].Enter(transport.Call{Seq: 9, Name: "barrier"})
	detail := strings.Repeat("\x00", 1<<20) // JSON takes six bytes for each
	wantFailure(t, ranks[0].Fail(transport.Error{Kind: transport.Aborted, Detail: detail}), transport.Aborted, 0, detail)
	for _, rank := range ranks[1:] {
		<-rank.Done()
		_, err := rank.Recv(t.Context(), 0)
		if call := wantFailure(t, err, transport.Aborted, 0, "..."); call != (transport.Call{Seq: 9, Name: "barrier"}) {
			t.Errorf("the last call is %v", call)
		}
	}
}

func TestMessagesOutliveTheirSender(t *testing.T) {
	for sender := range 2 { // gRPC's server, then its client
		ranks := group(t, 2, "secret")
		count := fill(t, ranks[sender], 1-sender, 200_000)
		ranks[sender].Close()
		wantFailure(t, ranks[sender].Err(), transport.Closed, sender, "closed")
		for i := range count {
			if msg, err := ranks[1-sender].Recv(t.Context(), sender); err != nil || !bytes.Equal(msg.Data, noise(i, 200_000)) {
				t.Fatalf("message %d of %d is wrong: %v", i, count, err)
			}
		}
		_, err := ranks[1-sender].Recv(t.Context(), sender)
		wantFailure(t, err, transport.Closed, sender, "still had a call")
	}
}

// Rank 0 waits for 1, which waits for 2, which waits for 3, which does nothing.
func TestBlameFollowsTheChainOfWaits(t *testing.T) {
	ranks := group(t, 4, "")
	over, cancel := context.WithCancel(t.Context())
	cancel()
	for r := range 3 {
		if _, err := ranks[r].Recv(over, r+1); !errors.Is(err, context.Canceled) {
			t.Fatal(err)
		}
	}
	ranks[3].Enter(transport.Call{Seq: 4, Name: "share"})
	_ = ranks[0].Fail(transport.Error{Kind: transport.Timeout, Rank: 1})
	for _, rank := range ranks {
		<-rank.Done()
		if call := wantFailure(t, rank.Err(), transport.Timeout, 3, "waits for no rank"); call.Seq != 4 {
			t.Errorf("the last call is %v", call)
		}
	}
}

func TestOwnTimeoutGoesToASilentPeer(t *testing.T) {
	own := transport.Error{Kind: transport.Timeout, Detail: "the device is late"}
	wantFailure(t, group(t, 3, "")[0].Fail(own), transport.Timeout, 0, own.Detail)

	ranks := group(t, 3, "")
	for l := range ranks[2].each {
		l.socket.mu.Lock() // nothing more leaves rank 2
		defer l.socket.mu.Unlock()
	}
	for !ranks[0].links[2].down() {
		time.Sleep(tick)
	}
	wantFailure(t, ranks[0].Fail(own), transport.Timeout, 2, "answers no rank")
}

func TestSenderThatIgnoresCredit(t *testing.T) {
	ranks := group(t, 2, "")
	for range 5 {
		ranks[0].links[1].outbox <- message(noise(0, 1<<20-transport.Spare))
	}
	<-ranks[1].Done()
	wantFailure(t, ranks[1].Err(), transport.Corrupt, 0, "window")
}

func TestBadArguments(t *testing.T) {
	wantFailure(t, group(t, 2, "")[0].Send(t.Context(), 0, message(nil)), transport.Aborted, 0, "no peer")
	huge := transport.NewMessage(transport.MaxMessage)
	huge.Data = append(huge.Data, 0)
	wantFailure(t, group(t, 2, "")[0].Send(t.Context(), 1, huge), transport.Aborted, 0, "limit")
}

// A caller that does not belong is refused, and the real rank 1 still gets in.
func TestCallersThatDoNotBelong(t *testing.T) {
	listeners, peers := listen(t, 2)
	ours := Config{Peers: peers, Session: "ours", Secret: []byte("right")}
	result := make(chan error)
	connect := func(listener net.Listener, cfg Config) {
		rank, err := Connect(t.Context(), listener, cfg)
		if err == nil {
			rank.Close()
		}
		result <- err
	}
	go connect(listeners[0], ours)
	ours.Rank = 1
	for words, change := range map[string]func(*Config){
		"wrong secret":          func(c *Config) { c.Secret = []byte("wrong") },
		"another job":           func(c *Config) { c.Session = "theirs" },
		"different world sizes": func(c *Config) { c.Peers = append(c.Peers[:2:2], Peer{}) },
		"connecting to":         func(c *Config) { c.Secret = nil },
	} {
		cfg := ours
		change(&cfg)
		own, _ := listen(t, 1)
		go connect(own[0], cfg)
		if err := <-result; err == nil || !strings.Contains(err.Error(), words) {
			t.Errorf("got %v, want %q", err, words)
		}
	}
	go connect(listeners[1], ours)
	if err := errors.Join(<-result, <-result); err != nil {
		t.Fatal(err)
	}
}

func TestPeerThatNeverConnects(t *testing.T) {
	listeners, peers := listen(t, 2)
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	_, err := Connect(ctx, listeners[0], Config{Peers: peers})
	wantFailure(t, err, transport.Timeout, 1, peers[0].Addr)
}
