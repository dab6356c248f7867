//go:build unix

package kernel

import (
	"os"
	"regexp"
	"testing"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

func TestFamilyIsTheOneThatLinuxReports(t *testing.T) {
	info, err := os.ReadFile("/proc/cpuinfo")
	if err != nil {
		t.Skip(err)
	}
	want := regexp.MustCompile(`vendor_id\s*: AuthenticAMD\ncpu family\s*: 25\n`).Match(info)
	if got := isZen3Or4(); got != want {
		t.Errorf("got %t, want %t", got, want)
	}
}

func TestZen4EncodesMX4WithAVX2(t *testing.T) {
	for _, c := range []struct {
		codec                string
		zen4, decode, narrow bool
	}{
		{"mx4:16", true, false, true},
		{"mx4:16", false, false, false},
		{"mx4:16", true, true, false},
		{"mx4:16:stochastic", true, false, false},
		{"int8:32", true, false, false},
	} {
		var wide, narrow int
		k := kernel{simd: counting(newAVX512(), &wide)}
		k.simd.narrow, k.simd.narrowMX4 = counting(newAVX2(), &narrow), c.zen4
		s, p := mustParse(c.codec), format.Piece{Rows: 1, Cols: 4096}
		k.run(&Job{Spec: s, Decode: c.decode, Data: make([]byte, s.Size(1, p.Cols)), Tensor: make([]byte, 4*p.Cols), Factor: 1, Terms: 1}, []format.Piece{p})
		if (narrow > 0) != c.narrow || (wide > 0) == c.narrow {
			t.Errorf("%+v: %d calls of AVX2 and %d of AVX-512", c, narrow, wide)
		}
	}
}
