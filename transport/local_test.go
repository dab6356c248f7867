package transport_test

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/mxcomm/mxcomm/transport"
)

func ExampleInProcess() {
	ctx := context.Background()
	ranks := transport.InProcess(2)
	msg := transport.NewMessage(5)
	copy(msg.Data, "hello")
	if err := ranks[0].Send(ctx, 1, msg); err != nil {
		panic(err)
	}
	got, err := ranks[1].Recv(ctx, 0)
	if err != nil {
		panic(err)
	}
	defer got.Release()
	fmt.Println(string(got.Data))
	// Output: hello
}

func TestMessagesOutliveTheirSender(t *testing.T) {
	ranks := transport.InProcess(3)
	ranks[0].Enter(transport.Call{Seq: 7, Name: "barrier"})
	if err := ranks[0].Send(t.Context(), 1, transport.NewMessage(3)); err != nil {
		t.Fatal(err)
	}
	ranks[0].Close()
	if msg, err := ranks[1].Recv(t.Context(), 0); err != nil || len(msg.Data) != 3 {
		t.Fatalf("got %v, %v", msg, err)
	}
	_, err := ranks[1].Recv(t.Context(), 0)
	var failure *transport.Error
	if !errors.As(err, &failure) || failure.Kind != transport.Closed || failure.Rank != 0 || failure.LastCall.Seq != 7 {
		t.Fatalf("got %v, want rank 0 closed after call 7", err)
	}
	if other := ranks[2].Err(); !errors.Is(other, err) {
		t.Fatalf("rank 2 got %v, want %v", other, err)
	}
}

func TestFirstFailureStays(t *testing.T) {
	ranks := transport.InProcess(2)
	first := ranks[0].Fail(transport.Error{Kind: transport.Timeout, Rank: 1})
	second := ranks[1].Fail(transport.Error{Kind: transport.Aborted, Rank: 1})
	if !errors.Is(second, first) || !errors.Is(second, context.DeadlineExceeded) {
		t.Fatalf("got %v after %v", second, first)
	}
}

func TestMessagesHaveSpareRoom(t *testing.T) {
	for _, size := range []int{0, 1, 2048 - transport.Spare, 2049 - transport.Spare, 1 << 20, transport.MaxMessage} {
		for range 2 {
			m := transport.NewMessage(size)
			if len(m.Data) != size || cap(m.Data) < size+transport.Spare {
				t.Fatalf("size %d: length %d, capacity %d", size, len(m.Data), cap(m.Data))
			}
			m.Data = m.Data[size/2:]
			m.Release()
		}
	}
}
