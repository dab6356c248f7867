package exchange

import (
	"encoding/binary"
	"fmt"

	"github.com/mxcomm/mxcomm/internal/engine/peer/shm"
)

// headerSize is the fixed part of a header, in bytes; the text follows it.
const headerSize = 4*8 + 4

// header leads the first message that a rank sends to each peer in a call.
// Its fields are little-endian, in this order, with the text's length as a
// uint32 before the text.
type header struct {
	shm.Header
	text string // what the digest is a hash of; empty if the group has agreed on it lately
}

func (h header) appendTo(b []byte) []byte {
	for _, field := range [...]uint64{h.Seq, h.Digest, h.Balance, h.Values} {
		b = binary.LittleEndian.AppendUint64(b, field)
	}
	b = binary.LittleEndian.AppendUint32(b, uint32(len(h.text)))
	return append(b, h.text...)
}

// parseHeader splits a first message into its header and its payload.
func parseHeader(b []byte) (header, []byte, error) {
	if len(b) < headerSize {
		return header{}, nil, fmt.Errorf("a first message of %d bytes, too short for a header", len(b))
	}
	le := binary.LittleEndian
	h := header{Header: shm.Header{Seq: le.Uint64(b), Digest: le.Uint64(b[8:]), Balance: le.Uint64(b[16:]), Values: le.Uint64(b[24:])}}
	length, rest := le.Uint32(b[32:]), b[headerSize:]
	if uint64(length) > uint64(len(rest)) {
		return header{}, nil, fmt.Errorf("a header that claims %d bytes of text and holds %d", length, len(rest))
	}
	h.text = string(rest[:length])
	return h, rest[length:], nil
}

// contrast shortens two texts to what shows their first difference.
func contrast(a, b string) (string, string) {
	same := 0
	for same < min(len(a), len(b)) && a[same] == b[same] {
		same++
	}
	return excerpt(a, same), excerpt(b, same)
}

// excerpt keeps the start of a long text and what surrounds offset.
func excerpt(text string, offset int) string {
	const start, around = 100, 60
	if end := max(start, offset) + around; end < len(text) {
		text = text[:end] + "..."
	}
	if offset > start+around {
		text = text[:start] + "..." + text[offset-around:]
	}
	return text
}
