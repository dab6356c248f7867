package plan

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// Normalize returns a codec's or a policy's name as ranks compare it.
func Normalize(name string) string { return strings.ToLower(strings.TrimSpace(name)) }

// ByJob reports whether a name stands for a choice that the ranks make together.
func ByJob(name string) bool { return IsAuto(name) || strings.HasPrefix(Normalize(name), "fp8") }

// IsAuto reports whether a name is auto, with an error limit or without.
func IsAuto(name string) bool {
	kind, _, _ := strings.Cut(name, ":")
	return Normalize(kind) == "auto"
}

// IsDelta reports whether a name is that of the codec delta, which has plans of its own and no policy.
func IsDelta(name string) bool { return Normalize(name) == format.DeltaName }

// CheckName reports a name that no job could resolve to a policy.
func CheckName(name string) (err error) {
	if _, limit, has := strings.Cut(name, ":"); !IsAuto(name) {
		_, err = format.Parse(name)
	} else if has {
		_, err = ParseMaxError(limit)
	}
	return err
}

// ParseMaxError reads an error limit such as 0.03 or 3%.
func ParseMaxError(text string) (float64, error) {
	number, percent := strings.CutSuffix(strings.TrimSpace(text), "%")
	if percent {
		number = strings.TrimSpace(number) + "e-2" // exactly what the fraction would parse to
	}
	limit, err := strconv.ParseFloat(number, 64)
	if err != nil || !(limit >= 0 && limit <= 1) {
		return 0, fmt.Errorf("the error limit %q is not a fraction from 0 to 1, such as 0.03 or 3%%", text)
	}
	return max(limit, 0), nil // not -0
}
