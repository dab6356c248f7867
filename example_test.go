package mxcomm_test

import (
	"context"
	"fmt"
	"log"
	"net"
	"sync"

	"github.com/mxcomm/mxcomm"
	"github.com/mxcomm/mxcomm/all2all"
)

// Two goroutines stand in for two processes. Under a launcher, each process
// calls Join with the zero Config.
func ExampleJoin() {
	free, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	free.Close()

	ctx := context.Background()
	results := make([][]float32, 2)
	var wg sync.WaitGroup
	for rank := range 2 {
		wg.Go(func() {
			group, err := mxcomm.Join(ctx, mxcomm.Config{Rank: rank, WorldSize: 2, Seed: free.Addr().String(), Secret: "example"})
			if err != nil {
				log.Fatal(err)
			}
			defer group.Close()
			results[rank] = make([]float32, 2)
			mine := []float32{float32(1 + 2*rank), float32(2 + 2*rank)}
			splits := all2all.Splits{Send: []int{1, 1}, Recv: []int{1, 1}}
			if err := group.AllToAll(ctx, results[rank], mine, splits, all2all.WithCodec("mx4:8")); err != nil {
				log.Fatal(err)
			}
		})
	}
	wg.Wait()
	fmt.Println(results)
	// Output: [[1 3] [2 4]]
}
