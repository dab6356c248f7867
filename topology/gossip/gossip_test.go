package gossip

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"math"
	"net"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"
	"unicode"

	"github.com/hashicorp/memberlist"

	"github.com/mxcomm/mxcomm/internal/testutil/porttest"
	"github.com/mxcomm/mxcomm/topology"
)

var nodeCount = flag.Int("nodes", 24, "ranks in the test of the roster")

func config(rank, size, port int) Config {
	return Config{
		Rank: rank, Size: size, Seed: fmt.Sprint("127.0.0.1:", port), Secret: []byte("test"),
		Listen: func(netip.Addr) (uint16, error) { return uint16(1000 + rank), nil },
	}
}

func TestAllRanksGetOneRoster(t *testing.T) {
	size := *nodeCount
	port := porttest.Free(t)
	nodes, errs := make([]*Node, size), make([]error, size)
	var wg sync.WaitGroup
	for r := size - 1; r >= 0; r-- {
		wg.Go(func() { nodes[r], errs[r] = Join(t.Context(), config(r, size, port)) })
	}
	wg.Wait()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
	for r, node := range nodes {
		defer node.Close()
		roster := node.Roster()
		if m := roster.Members[r]; m.Rank != r || m.Addr.String() != fmt.Sprint("127.0.0.1:", 1000+r) || !reflect.DeepEqual(roster, nodes[0].Roster()) {
			t.Errorf("rank %d has %v", r, roster)
		}
	}
}

func TestOverloadedSeedLosesNoRank(t *testing.T) {
	port := porttest.Free(t)
	at := seedAddr{"127.0.0.1", uint16(port)}
	cfg := config(0, 3, port)
	cfg.Logger = slog.New(slog.DiscardHandler)
	s := newSeed(cfg)
	if err := s.start(t.Context(), at); err != nil {
		t.Fatal(err)
	}
	defer s.node.Close()
	nodes, errs := make([]*Node, 3), make([]error, 3)
	var wg sync.WaitGroup
	wg.Go(func() { nodes[1], errs[1] = Join(t.Context(), config(1, 3, port)) })
	for s.view().IDs[1] == "" {
		time.Sleep(10 * time.Millisecond)
	}
	id := s.view().IDs[1]
	// With no room for streams, the seed drops a few of rank 1's polls.
	for range maxStreams {
		s.node.network.slots <- struct{}{}
	}
	time.Sleep(time.Second)
	for range maxStreams {
		<-s.node.network.slots
	}
	wg.Go(func() { nodes[2], errs[2] = Join(t.Context(), config(2, 3, port)) })
	wg.Wait()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
	defer nodes[1].Close()
	defer nodes[2].Close()
	if got := nodes[1].list.LocalNode().Name; got != id {
		t.Errorf("rank 1 gave up its node %s for %s", id, got)
	}
}

func TestGivingUpFreesThePort(t *testing.T) {
	port := porttest.Free(t)
	for range 2 {
		ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		_, err := Join(ctx, config(0, 30, port))
		cancel()
		e, ok := errors.AsType[*MissingError](err)
		if !ok || len(e.Ranks) != 29 || !errors.Is(err, context.DeadlineExceeded) || !strings.Contains(err.Error(), "rank 16 and 13 more") {
			t.Fatal(err)
		}
	}
	for rank := range 2 {
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(50*time.Millisecond, cancel)
		if _, err := Join(ctx, config(rank, 2, port)); !errors.Is(err, context.Canceled) {
			t.Errorf("rank %d got %v", rank, err)
		}
	}
}

func TestBadSeeds(t *testing.T) {
	for _, seed := range []string{"", "host", ":1", "host:0", "host:65536", "::1:5", "0.0.0.0:5", "[fe80::1%eth0]:5"} {
		if _, err := parseSeed(seed); err == nil || !strings.Contains(err.Error(), fmt.Sprintf("%q", seed)) {
			t.Errorf("%q: got %v", seed, err)
		}
	}
}

func TestOtherVersionIsRefused(t *testing.T) {
	own := config(0, 2, 1).greeting()
	other := config(1, 2, 1).greeting()
	if refusal := own.refusal(other); refusal != "" {
		t.Fatal(refusal)
	}
	other.Version++
	if refusal := own.refusal(other); !strings.Contains(refusal, "rank 0 speaks 1 and rank 1 speaks 2") {
		t.Fatal(refusal)
	}
}

func TestLongestEntryFitsMemberlist(t *testing.T) {
	for _, letter := range []string{"<", `"`, "é"} {
		meta, err := json.Marshal(member{ID: newID(), Member: topology.Member{
			Rank: maxSize, Host: printable(strings.Repeat(letter, 1000), maxHost), PID: math.MaxInt32,
			Addr: netip.MustParseAddrPort("[1111:2222:3333:4444:5555:6666:7777:8888]:65535"),
		}})
		if err != nil || len(meta) > memberlist.MetaMaxSize {
			t.Errorf("%s: %d bytes, %v", letter, len(meta), err)
		}
	}
}

// FuzzMetadata hands the same bytes to everything that reads from the network.
func FuzzMetadata(f *testing.F) {
	const entry = `{"Rank":%d,"Host":"h","PID":1,"Addr":"127.0.0.1:5","ID":"%s"}`
	f.Add(fmt.Appendf(nil, entry, 1, "b"))
	f.Add(fmt.Appendf(nil, `{"IDs":["a","b"],"Members":[`+entry+`,`+entry+`]}`, 0, "a", 1, "b"))
	f.Add([]byte(`{"IDs":["a",""],"Notes":["\u001b[2J"],"Ended":true}`))
	f.Add([]byte(`{"Version":1,"Job":"\u001b","Rank":1,"Size":2}`))
	f.Fuzz(func(t *testing.T, b []byte) {
		cfg := Config{Size: 2, Logger: slog.New(slog.DiscardHandler)}
		s := newSeed(cfg)
		var texts []string
		var g greeting
		if readJSON(bytes.NewReader(b), &g) == nil {
			texts = append(texts, s.admit(g).Refusal)
		}
		node := &memberlist.Node{Name: "b", Addr: net.IPv4(127, 0, 0, 1), Port: 1, Meta: b}
		s.NotifyJoin(node)
		if _, err := parseView(s.encode(), 2); err != nil {
			t.Fatalf("the seed's own view is bad: %v", err)
		}
		s.NotifyLeave(node)
		texts = append(texts, s.notes...)
		if v, err := parseView(b, 2); err == nil {
			texts = append(texts, v.missing().Error())
			for _, m := range v.roster("s", netip.MustParseAddr("192.0.2.1")).Members {
				texts = append(texts, m.Host)
			}
		}
		if slices.ContainsFunc(texts, func(s string) bool { return strings.ContainsFunc(s, unicode.IsControl) }) {
			t.Fatalf("control characters in %q", texts)
		}
	})
}
