// Package bitrate reads and prints link speeds.
package bitrate

import (
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"
)

// Rate is a speed in bits a second.
type Rate float64

const (
	slowest = 1e3
	fastest = 1e15
)

// A small b is bits and a capital B bytes. Spellings that could be either, such
// as GBPS, do not match.
var syntax = regexp.MustCompile(`^(\d+\.?\d*|\.\d+) *(?:([kKmMgGtT])(i?))?(?:((?i:bits?(?:/s|/sec|ps)?|be)|b(?:/s|ps)?)|(B/s|Bps|(?i:bytes?/s)))?$`)

// Parse reads a speed such as 100Gbit, 2.5 Gb/s, 400G, 25GbE or 900GB/s.
func Parse(text string) (Rate, error) {
	m := syntax.FindStringSubmatch(strings.Join(strings.Fields(text), " "))
	if m == nil || m[2]+m[4]+m[5] == "" {
		return 0, fmt.Errorf("%q is not a link speed: give a number and a unit, such as 100Mbit, 2.5Gbit or 50GB/s", text)
	}
	rate, _ := strconv.ParseFloat(m[1], 64) // too many digits give infinity, which is refused below
	if m[2] != "" {
		base := 1000.0
		if m[3] != "" {
			base = 1024
		}
		rate *= math.Pow(base, float64(1+strings.Index("kmgt", strings.ToLower(m[2]))))
	}
	if m[5] != "" {
		rate *= 8
	}
	if rate < slowest || rate > fastest {
		return 0, fmt.Errorf("the link speed %q is not between %v and %v", text, Rate(slowest), Rate(fastest))
	}
	return Rate(rate), nil
}

// String gives three digits and a unit, as in "2.5 Gbit/s".
func (r Rate) String() string {
	rounded, _ := strconv.ParseFloat(strconv.FormatFloat(float64(r), 'g', 3, 64), 64)
	return humanize.SIWithDigits(rounded, 2, "bit/s")
}
