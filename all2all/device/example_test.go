package device_test

import (
	"context"
	"fmt"
	"log"

	"github.com/mxcomm/mxcomm"
	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/all2all/device"
	"github.com/mxcomm/mxcomm/compress/gpu"
)

// Every rank averages a gradient in GPU memory, over NCCL.
func Example() {
	ctx := context.Background()
	d, err := mxcomm.OpenGPU("cuda")
	if err != nil {
		log.Fatal(err)
	}
	defer d.Close()
	group, err := mxcomm.Join(ctx, mxcomm.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer group.Close()
	onGPU, err := device.NewGroup(ctx, group, d, device.NCCL)
	if err != nil {
		log.Fatal(err)
	}

	const values, stream = 1 << 20, gpu.Stream(0)
	memory, err := d.Alloc(4 * values)
	if err != nil {
		log.Fatal(err)
	}
	grads := gpu.Tensor{Ptr: memory.Ptr, Len: values}
	if err := d.Upload(stream, memory, make([]byte, memory.Len)); err != nil {
		log.Fatal(err)
	}
	if err := onGPU.AllReduce(ctx, stream, grads, grads, all2all.WithMean()); err != nil {
		log.Fatal(err)
	}
	if err := onGPU.Wait(ctx); err != nil {
		log.Fatal(err)
	}
	fmt.Println(group.Stats(), d.Free(memory))
}
