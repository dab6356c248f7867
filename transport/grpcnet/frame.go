package grpcnet

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"hash/crc32"
	"strings"

	"github.com/mxcomm/mxcomm/transport"
)

// version changes with any change to frames, controls, flow control or the
// payloads of a call.
const version = "3"

// A frame is a payload, the name of the sender's call, and a trailer:
//
//	credit u64, call number u64, name length u8, kind u8, CRC-32C u32
//
// The fields follow the payload so that they fit a message's spare room.
const (
	trailerSize = 22
	maxCallName = transport.Spare - trailerSize
	maxFrame    = transport.MaxMessage + transport.Spare
	maxControl  = 64 << 10
	// maxDetail leaves room in a control for JSON's worst escaping.
	maxDetail = maxControl / 8
)

type frameKind uint8

const (
	dataFrame    frameKind = iota
	controlFrame           // JSON; an empty one is a heartbeat
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

type frame struct {
	msg  *transport.Message
	kind frameKind
	// credit is the total cost of the messages that the sender's caller has taken.
	credit uint64
	call   transport.Call
}

// seal turns msg into the bytes of a stream's frame number n. The checksum
// starts from n, so it also shows a frame that was lost or repeated.
func (f *frame) seal(n uint32) {
	name := f.call.Name[:min(len(f.call.Name), maxCallName)]
	b := append(f.msg.Data, name...)
	b = binary.LittleEndian.AppendUint64(b, f.credit)
	b = binary.LittleEndian.AppendUint64(b, f.call.Seq)
	b = append(b, byte(len(name)), byte(f.kind))
	f.msg.Data = binary.LittleEndian.AppendUint32(b, crc32.Update(n, castagnoli, b))
}

// open undoes seal.
func (f *frame) open(n uint32) error {
	b := f.msg.Data
	if len(b) < trailerSize {
		return fmt.Errorf("frame %d has %d bytes; the least is %d", n, len(b), trailerSize)
	}
	body, trailer := b[:len(b)-trailerSize], b[len(b)-trailerSize:]
	want := binary.LittleEndian.Uint32(trailer[18:])
	if got := crc32.Update(n, castagnoli, b[:len(b)-4]); got != want {
		return fmt.Errorf("frame %d has checksum %08x and should have %08x", n, got, want)
	}
	size, kind := len(body)-int(trailer[16]), frameKind(trailer[17])
	if size < 0 || size > transport.MaxMessage || kind > controlFrame || kind == controlFrame && size > maxControl {
		return fmt.Errorf("frame %d has kind %d and a payload of %d bytes", n, kind, size)
	}
	f.kind = kind
	f.credit = binary.LittleEndian.Uint64(trailer)
	f.call.Seq = binary.LittleEndian.Uint64(trailer[8:])
	if f.call.Name != string(body[size:]) { // saves an allocation a frame
		f.call.Name = string(body[size:])
	}
	f.msg.Data = body[:size]
	return nil
}

// control is the payload of a control frame. At most one field is set.
type control struct {
	// Ready: the sender has a stream to every rank.
	Ready *ready `json:",omitempty"`
	Probe *probe `json:",omitempty"`
	// Failure and Goodbye are a stream's last frame.
	Failure *transport.Error `json:",omitempty"`
	Goodbye bool             `json:",omitempty"`
}

type ready struct{ Process processID }

func (c control) message() *transport.Message {
	if c == (control{}) {
		return transport.NewMessage(0)
	}
	if c.Failure != nil && len(c.Failure.Detail) > maxDetail {
		short := *c.Failure
		short.Detail = strings.ToValidUTF8(short.Detail[:maxDetail], "") + "..."
		c.Failure = &short
	}
	b, err := json.Marshal(c)
	if err != nil {
		panic(err) // a control is strings and numbers
	}
	msg := transport.NewMessage(len(b))
	copy(msg.Data, b)
	return msg
}

func parseControl(b []byte, size int) (control, error) {
	var c control
	if len(b) == 0 {
		return c, nil
	}
	if err := json.Unmarshal(b, &c); err != nil {
		return c, err
	}
	var ranks []int
	if p := c.Probe; p != nil {
		ranks = append([]int{p.Asker, p.Via, p.Target}, p.Awaits...)
	}
	for _, r := range ranks {
		if r < 0 || r >= size {
			return c, fmt.Errorf("a probe names rank %d of %d", r, size)
		}
	}
	return c, nil
}
