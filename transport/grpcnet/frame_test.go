package grpcnet

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"hash/crc32"
	"testing"

	"google.golang.org/grpc/mem"

	"github.com/mxcomm/mxcomm/transport"
)

func sealed(kind frameKind, msg *transport.Message, n uint32) []byte {
	f := frame{msg: msg, kind: kind, credit: 2048, call: transport.Call{Seq: 7, Name: "share"}}
	f.seal(n)
	return msg.Data
}

// Other bytes need another protocol version.
func TestFrameBytes(t *testing.T) {
	const want = "6869" + "7368617265" + "0008000000000000" + "0700000000000000" + "05" + "00" + "c5383b88"
	if got := hex.EncodeToString(sealed(dataFrame, message([]byte("hi")), 3)); got != want || version != "3" {
		t.Errorf("version %s gives %s, want %s", version, got, want)
	}
}

func TestEveryFlippedBitAndWrongNumberIsSeen(t *testing.T) {
	good := sealed(dataFrame, message(noise(0, 40)), 3)
	f := frame{msg: message(good)}
	if err := f.open(3); err != nil || !bytes.Equal(f.msg.Data, noise(0, 40)) || f.credit != 2048 || f.call != (transport.Call{Seq: 7, Name: "share"}) {
		t.Fatalf("got %+v, %v", f, err)
	}
	if (&frame{msg: message(good)}).open(4) == nil {
		t.Error("frame 3 passed for frame 4")
	}
	for bit := range 8 * len(good) {
		f := frame{msg: message(good)}
		if f.msg.Data[bit/8] ^= 1 << (bit % 8); f.open(3) == nil {
			t.Errorf("bit %d went unnoticed", bit)
		}
	}
}

// FuzzFrame gives a link two copies of a frame, with their checksums made right
// so that they reach all that lies behind the check.
func FuzzFrame(f *testing.F) {
	f.Add([]byte{})
	f.Add(sealed(dataFrame, message([]byte("data")), 0))
	for _, c := range []control{
		{}, {Goodbye: true}, {Ready: &ready{}},
		{Failure: &transport.Error{Kind: transport.Lost, Rank: 2, Detail: "gone"}},
		{Probe: &probe{Asker: 1, Via: 1, Target: 0}},
		{Probe: &probe{Asker: 1, Via: 0, Target: 2}},
		{Probe: &probe{Asker: 0, Via: 0, Target: 1, Reply: true, Awaits: []int{2}}},
	} {
		f.Add(sealed(controlFrame, c.message(), 0))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		rank := newTransport(Config{Peers: make([]Peer, 3)})
		l, b := rank.links[1], bytes.Clone(b)
		var received uint64
		for n := range uint32(2) {
			if body := len(b) - 4; body >= 0 {
				binary.LittleEndian.PutUint32(b[body:], crc32.Update(n, castagnoli, b[:body]))
			}
			var got frame
			if (codec{}).Unmarshal(mem.BufferSlice{mem.SliceBuffer(b)}, &got) != nil {
				return
			}
			if last, err := l.accept(&got, n, &received); last || err != nil {
				return
			}
			if got.kind == dataFrame && !bytes.HasPrefix(b, (<-l.inbox).Data) {
				t.Fatal("the payload is not the start of the frame")
			}
		}
	})
}
