//go:build cgo

package main

import (
	"encoding/binary"
	"testing"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// Whatever the words say, no piece may lie outside the tensor whose length the layout gives.
func FuzzLayout(f *testing.F) {
	for _, words := range [][]int64{
		{runs, 0, 0, 0, 2, 1, 5, 7, 0, 5}, {rows, 3, 12, 20, 2, 0, 1, 0, 4, 8}, {columns, 4, 0, 30, 2, 0, 8, 12},
		{matrices, 0, 0, 0, 2, 0, 1, 2, 3, 4, 5, 6, 7, 8}, {segments, 0, 0, 0, 3, 1, 1, 2, 3, 1, 3, 9, 9, 9},
	} {
		var data []byte
		for _, word := range words {
			data = binary.AppendVarint(data, word)
		}
		f.Add(data)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		var words []int
		for word, n := binary.Varint(data); n > 0; word, n = binary.Varint(data) {
			words, data = append(words, int(word)), data[n:]
		}
		l, err := readLayout(words, 2)
		if err != nil {
			return
		}
		for _, r := range l.unrounded {
			if r.Start < 0 || r.Start > r.End || r.End > l.Values {
				t.Fatalf("the exact range %v is not within %d values", r, l.Values)
			}
		}
		if l.kind == segments {
			return
		}
		for rank := range 2 {
			if err := (format.Spec{}).Check(l.Of(rank), l.Values, 4*l.Count(rank), 1); err != nil {
				t.Fatal(err)
			}
		}
	})
}
