package exchange

import (
	"bytes"
	"testing"

	"github.com/mxcomm/mxcomm/internal/engine/peer/shm"
)

func TestHeaderBytes(t *testing.T) {
	got := header{shm.Header{Seq: 1, Digest: 2, Balance: 3, Values: 4}, "hi"}.appendTo(nil)
	want := []byte{0: 1, 8: 2, 16: 3, 24: 4, 32: 2, 36: 'h', 37: 'i'}
	if !bytes.Equal(got, want) {
		t.Fatalf("got %x, want %x", got, want)
	}
}

func FuzzHeader(f *testing.F) {
	f.Add(append(header{shm.Header{Seq: 1}, "barrier"}.appendTo(nil), 1, 2, 3))
	f.Add(bytes.Repeat([]byte{0xFF}, headerSize))
	f.Fuzz(func(t *testing.T, message []byte) {
		h, payload, err := parseHeader(message)
		if err != nil {
			return
		}
		if again := append(h.appendTo(nil), payload...); !bytes.Equal(again, message) {
			t.Fatalf("%x parsed as %x", message, again)
		}
		contrast(h.text, string(payload))
	})
}
