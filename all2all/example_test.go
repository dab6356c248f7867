package all2all_test

import (
	"context"
	"fmt"
	"sync"

	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/transport"
)

// Two ranks in one process. Rank 0 looks up one column and rank 1 two; each
// trains on one row.
func ExampleGroup_Pooled() {
	layout := all2all.Layout{Batch: []int{1, 1}, Dims: []int{1, 2}}
	embeddings := [][]float32{{1, 4}, {2, 3, 5.9, 6}}
	out := [][]float32{make([]float32, 3), make([]float32, 3)}

	var ranks sync.WaitGroup
	for rank, link := range transport.InProcess(2) {
		ranks.Go(func() {
			group := all2all.NewGroup(link, all2all.Config{})
			defer group.Close()
			pooled, err := group.Pooled(layout)
			if err == nil {
				err = pooled.Forward(context.Background(), out[rank], embeddings[rank])
			}
			if err != nil {
				fmt.Println(err)
			}
		})
	}
	ranks.Wait()
	fmt.Println(out)
	// Output: [[1 2 3] [4 6 6]]
}
