package format

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

const (
	defaultGroup = 32
	minGroup     = 8
	maxMX4Group  = 32
	maxGroup     = 4096

	validNames = "none, bf16, fp16, mx4[:8|16|32][:even|floor|ceil|nearest|stochastic[=SEED]], " +
		"rot2, rot3, rot4, rot5, rot6, rot8, and e4m3fn, e5m2, e4m3fnuz, e5m2fnuz, fp8 or int8 with [:GROUP|:row]"
)

// Parse reads FORMAT[:GROUP][:OPTION], in any letter case and with any spaces
// around the parts.
func Parse(name string) (Spec, error) {
	s, err := parse(strings.Split(strings.ToLower(name), ":"))
	if err != nil {
		return Spec{}, fmt.Errorf("codec %.80q: %w; valid codecs are %s", name, err, validNames)
	}
	return s, nil
}

func parse(parts []string) (Spec, error) {
	for i := range parts {
		parts[i] = strings.TrimSpace(parts[i])
	}
	kind := slices.Index(kindNames[:], parts[0])
	if parts[0] == "fp8" {
		kind = int(E4M3FN)
	}
	if parts[0] == "auto" {
		return Spec{}, errors.New("auto picks a codec for each link, so only an exchange takes it")
	}
	if parts[0] == "delta" {
		return Spec{}, errors.New("delta takes no options, and sends changes from a base that the receivers keep, so it serves only an all-gather or a broadcast")
	}
	if kind < 0 {
		return Spec{}, errors.New("unknown format")
	}
	s, rest := Spec{kind: Kind(kind)}, parts[1:]
	if s.kind.Rotated() {
		s.group = RotatedGroup
	} else if s.kind >= MX4 {
		s.group = defaultGroup
	}
	if len(rest) > 0 && (s.kind.Scaled() || s.kind == MX4 && startsWithDigit(rest[0])) {
		if err := s.parseGroup(rest[0]); err != nil {
			return Spec{}, err
		}
		rest = rest[1:]
	}
	if len(rest) > 0 && s.kind == MX4 {
		if err := s.parseRounding(rest[0]); err != nil {
			return Spec{}, err
		}
		rest = rest[1:]
	}
	if len(rest) > 0 {
		return Spec{}, fmt.Errorf("unexpected %.40q", ":"+rest[0])
	}
	return s, nil
}

func startsWithDigit(s string) bool { return s != "" && '0' <= s[0] && s[0] <= '9' }

func (s *Spec) parseGroup(text string) error {
	if text == "row" {
		s.group = 0
		return nil
	}
	limit := uint64(maxGroup)
	if s.kind == MX4 {
		limit = maxMX4Group
	}
	g, err := strconv.ParseUint(text, 10, 16)
	if err != nil || g < minGroup || g > limit || g&(g-1) != 0 {
		return fmt.Errorf("group %.40q is not a power of two from %d to %d", text, minGroup, limit)
	}
	s.group = uint16(g)
	return nil
}

func (s *Spec) parseRounding(text string) error {
	word, seed, seeded := strings.Cut(text, "=")
	r := slices.Index(roundingNames[:], strings.TrimSpace(word))
	if r < 0 || seeded && rounding(r) != stochastic {
		return fmt.Errorf("unknown option %.40q", text)
	}
	s.rounding, s.seeded = rounding(r), seeded
	if seeded {
		var err error
		if s.seed, err = strconv.ParseUint(strings.TrimSpace(seed), 10, 64); err != nil {
			return fmt.Errorf("seed %.40q is not a whole number from 0 to 2^64-1", seed)
		}
	}
	return nil
}

// String is the canonical name, which Parse reads back.
func (s Spec) String() string {
	name := s.kind.String()
	switch {
	case s.kind < MX4 || s.kind.Rotated():
		return name
	case s.group == 0:
		return name + ":row"
	}
	name += ":" + strconv.Itoa(int(s.group))
	if s.rounding != even {
		name += ":" + roundingNames[s.rounding]
	}
	if s.seeded {
		name += "=" + strconv.FormatUint(s.seed, 10)
	}
	return name
}
