// Package auto resolves the codec names "auto" and "fp8" for a running job.
package auto

import (
	"fmt"
	"os"
	"strconv"
	"strings"
)

// DefaultMaxError admits every candidate: MX4 reaches 0.112.
const DefaultMaxError = 0.12

// MaxErrorFromEnv returns the limit in MXCOMM_AUTO_MAX_ERROR, or the default.
func MaxErrorFromEnv() (float64, error) {
	text := os.Getenv("MXCOMM_AUTO_MAX_ERROR")
	if strings.TrimSpace(text) == "" {
		return DefaultMaxError, nil
	}
	limit, err := ParseMaxError(text)
	if err != nil {
		return 0, fmt.Errorf("MXCOMM_AUTO_MAX_ERROR: %w", err)
	}
	return limit, nil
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
