package grpcnet_test

import (
	"context"
	"fmt"
	"log"
	"net"
	"sync"

	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/transport/grpcnet"
)

// A job that already knows its ranks' addresses needs no gossip.
func ExampleConnect() {
	var listeners []net.Listener
	var peers []grpcnet.Peer
	for range 2 {
		l, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			log.Fatal(err)
		}
		listeners, peers = append(listeners, l), append(peers, grpcnet.Peer{Addr: l.Addr().String()})
	}
	ctx := context.Background()
	var wg sync.WaitGroup
	for rank, listener := range listeners {
		wg.Go(func() {
			link, err := grpcnet.Connect(ctx, listener, grpcnet.Config{Rank: rank, Peers: peers, Session: "example", Secret: []byte("example")})
			if err != nil {
				log.Fatal(err)
			}
			group := all2all.NewGroup(link, all2all.Config{})
			defer group.Close()
			all, err := group.Share(ctx, fmt.Append(nil, "rank ", rank))
			if err != nil {
				log.Fatal(err)
			}
			if rank == 0 {
				fmt.Printf("%q\n", all)
			}
		})
	}
	wg.Wait()
	// Output: ["rank 0" "rank 1"]
}
