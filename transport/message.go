package transport

import (
	"math/bits"
	"sync"
)

const (
	// Spare is the capacity that a new Message has beyond its length, where a
	// transport can append a checksum without a copy.
	Spare = 64
	// MaxMessage is the length of the longest Message, in bytes.
	MaxMessage = 1<<maxClass - Spare

	// Capacities are powers of two. They start above 1024 because gRPC never
	// gives a smaller buffer back.
	minClass = 11
	maxClass = 22
)

// Message is a pooled buffer. Whoever holds it either sends or releases it,
// once, and does not touch it afterwards.
type Message struct {
	// Data may be resliced and appended to within its capacity.
	Data []byte

	backing []byte
}

var pools [maxClass + 1]sync.Pool

// NewMessage returns a message of size bytes, at most MaxMessage. They hold
// leftovers from earlier use: the caller writes every one.
func NewMessage(size int) *Message {
	class := max(minClass, bits.Len(uint(size+Spare-1)))
	m, ok := pools[class].Get().(*Message)
	if !ok {
		m = &Message{backing: make([]byte, 1<<class)}
	}
	m.Data = m.backing[:size]
	return m
}

// Release returns the message to its pool.
func (m *Message) Release() {
	m.Data = nil
	pools[bits.Len(uint(len(m.backing)-1))].Put(m)
}
