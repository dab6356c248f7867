// Package auto resolves the codec names "auto" and "fp8" for a running job,
// whether that is a Go group or a PyTorch one.
package auto

import (
	"fmt"
	"os"
	"strings"

	"github.com/mxcomm/mxcomm/internal/engine/plan"
)

// DefaultMaxError admits every candidate of four bits or more: MX4 reaches 0.112.
const DefaultMaxError = 0.12

// MaxErrorFromEnv returns the limit in MXCOMM_AUTO_MAX_ERROR, or the default.
func MaxErrorFromEnv() (float64, error) { return maxErrorFrom(os.Getenv) }

func maxErrorFrom(getenv func(string) string) (float64, error) {
	text := getenv("MXCOMM_AUTO_MAX_ERROR")
	if strings.TrimSpace(text) == "" {
		return DefaultMaxError, nil
	}
	limit, err := plan.ParseMaxError(text)
	if err != nil {
		return 0, fmt.Errorf("MXCOMM_AUTO_MAX_ERROR: %w", err)
	}
	return limit, nil
}
