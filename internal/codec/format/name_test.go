package format

import (
	"strings"
	"testing"
)

var canonicalNames = map[string]string{
	"none": "none", " BF16\n": "bf16", "fp16": "fp16",
	"mx4": "mx4:32", "MX4 : 8 : Even": "mx4:8", "mx4:floor": "mx4:32:floor", "mx4:16:ceil": "mx4:16:ceil",
	"mx4:16:stochastic": "mx4:16:stochastic", "mx4:8:stochastic = 0": "mx4:8:stochastic=0",
	"mx4:stochastic=18446744073709551615": "mx4:32:stochastic=18446744073709551615",
	"fp8":                                 "e4m3fn:32", "fp8:ROW": "e4m3fn:row", "e5m2:4096": "e5m2:4096",
	"e4m3fnuz:8": "e4m3fnuz:8", "e5m2fnuz": "e5m2fnuz:32", "int8:row": "int8:row", " ROT4": "rot4", "rot8": "rot8",
}

var badNames = map[string]string{
	"": "unknown format", "auto:0.03": "only an exchange", "mx8": "unknown format", "e4m3": "unknown format",
	"mx4:64": "from 8 to 32", "mx4:12": "power of two", "int8:8192": "from 8 to 4096", "int8:4": "from 8 to 4096",
	"int8:-8": "power of two", "fp8:": "power of two", "mx4:row": `option "row"`, "mx4:8:up": `option "up"`,
	"mx4:floor=1": "option", "mx4:stochastic=": "seed", "mx4:stochastic=-1": "seed",
	"bf16:8": `unexpected ":8"`, "mx4:floor:8": `unexpected ":8"`, "int8:8:floor": `unexpected ":floor"`,
	"rot7": "unknown format", "rot4:128": `unexpected ":128"`,
}

func TestParse(t *testing.T) {
	for name, want := range canonicalNames {
		if s, err := Parse(name); err != nil || s.String() != want {
			t.Errorf("%q is %v, %v; want %s", name, s, err, want)
		}
	}
	for name, want := range badNames {
		_, err := Parse(name)
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Fatalf("%q gave %v; want an error with %q", name, err, want)
		}
		for _, valid := range append(kindNames[:], roundingNames[:]...) {
			if !strings.Contains(err.Error(), valid) {
				t.Fatalf("%v does not list %s", err, valid)
			}
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, names := range []map[string]string{canonicalNames, badNames} {
		for name := range names {
			f.Add(name)
		}
	}
	f.Fuzz(func(t *testing.T, name string) {
		s, err := Parse(name)
		if err != nil {
			if len(err.Error()) > 2000 {
				t.Errorf("the error has %d bytes", len(err.Error()))
			}
			return
		}
		if again, err := Parse(s.String()); err != nil || again != s || s.Size(1, 1) <= 0 {
			t.Errorf("%q is %v of size %d, which parses as %v, %v", name, s, s.Size(1, 1), again, err)
		}
	})
}
