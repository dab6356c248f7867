package transport

import (
	"context"
	"fmt"
	"strings"
)

// Kind says what ended a group.
type Kind string

// The kinds of failure.
const (
	// Lost: the rank's process or connection ended.
	Lost Kind = "lost"
	// Timeout: the rank did not do its part by the deadline.
	Timeout Kind = "timeout"
	// Unreachable: the rank lives, but its link to the reporter carries nothing.
	Unreachable Kind = "unreachable"
	// Corrupt: the reporter got bytes from the rank that fail their checks.
	Corrupt Kind = "corrupt"
	// Mismatch: the rank and the reporter disagree on a call or a setting.
	Mismatch Kind = "mismatch"
	// Aborted: the rank gave up, on bad arguments or an error of its own.
	Aborted Kind = "aborted"
	// Canceled: the rank's context was canceled.
	Canceled Kind = "canceled"
	// Closed: the rank closed its group, and was still needed.
	Closed Kind = "closed"
)

// Error is the first failure of a group, as every rank gets it.
type Error struct {
	Kind Kind
	// Rank is the rank at fault.
	Rank int
	// Host is where Rank runs; empty in one process.
	Host string
	// LastCall is the last collective that Rank is known to have started.
	LastCall Call
	// Reporter is the rank that noticed. A faulty link lies between the two.
	Reporter int
	// Detail says what was expected and found.
	Detail string
}

func (e *Error) Error() string {
	var b strings.Builder
	fmt.Fprintf(&b, "%s: rank %d", e.Kind, e.Rank)
	if e.Host != "" {
		fmt.Fprintf(&b, " on %s", e.Host)
	}
	if e.LastCall.Seq == 0 {
		b.WriteString(" (no call yet")
	} else {
		fmt.Fprintf(&b, " (last call: #%d, %s", e.LastCall.Seq, e.LastCall.Name)
	}
	if e.Reporter != e.Rank {
		fmt.Fprintf(&b, "; reported by rank %d", e.Reporter)
	}
	fmt.Fprintf(&b, "): %s", e.Detail)
	return b.String()
}

// Is matches a Timeout with context.DeadlineExceeded, and Canceled with
// context.Canceled.
func (e *Error) Is(target error) bool {
	return e.Kind == Timeout && target == context.DeadlineExceeded ||
		e.Kind == Canceled && target == context.Canceled
}
