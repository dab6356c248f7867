package bitrate

import "testing"

func TestParse(t *testing.T) {
	for text, want := range map[string]Rate{
		"100Gbit": 100e9, "1gbit": 1e9, " 100\u00a0Mbit/s ": 100e6, "2.5Gbps": 2.5e9, "400G": 400e9, "25GbE": 25e9,
		"100GBIT": 100e9, "10 Gb/s": 10e9, "900GB/s": 7200e9, "1GiB/s": 8 << 30, "64000bit": 64e3, ".5Tbit": 500e9,
	} {
		if got, err := Parse(text); got != want || err != nil {
			t.Errorf("Parse(%q) = %v, %v; want %v", text, got, err, want)
		}
	}
	for _, text := range []string{"", "100", "100000", "fast", "0gbit", "-1gbit", "1,5Gbit", "10GBPS", "10GB", "NaNGbit", "9999Tbit"} {
		if got, err := Parse(text); err == nil {
			t.Errorf("Parse(%q) = %v, want an error", text, got)
		}
	}
}

func TestString(t *testing.T) {
	for rate, want := range map[Rate]string{1e9: "1 Gbit/s", 100e6: "100 Mbit/s", 27.349e9: "27.3 Gbit/s", 999.9e6: "1 Gbit/s", 4.35e9: "4.35 Gbit/s"} {
		if got := rate.String(); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add("2.5 Gbit/s")
	f.Fuzz(func(t *testing.T, text string) {
		rate, err := Parse(text)
		if err != nil || rate > fastest/2 {
			return
		}
		if again, err := Parse(rate.String()); err != nil || again < 0.99*rate || again > 1.01*rate {
			t.Errorf("%q is %v, which reads back as %v, %v", text, rate, again, err)
		}
	})
}
