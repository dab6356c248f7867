package gossip

import (
	"context"
	"fmt"
	"strings"
)

// MissingError says which ranks had not joined by the deadline. It matches
// context.DeadlineExceeded.
type MissingError struct {
	// Ranks is in order and never empty. A rank that never reached the seed
	// can only name rank 0.
	Ranks []int

	notes []string
}

func (v view) missing() *MissingError {
	e := &MissingError{notes: v.Notes}
	for r, id := range v.IDs {
		if id == "" {
			e.Ranks = append(e.Ranks, r)
		}
	}
	return e
}

func (e *MissingError) Unwrap() error { return context.DeadlineExceeded }

func (e *MissingError) Error() string {
	const most = 16
	var names []string
	for _, r := range e.Ranks[:min(len(e.Ranks), most)] {
		names = append(names, fmt.Sprint("rank ", r))
	}
	text := strings.Join(names, ", ")
	if len(e.Ranks) > most {
		text += fmt.Sprintf(" and %d more", len(e.Ranks)-most)
	}
	return strings.Join(append([]string{text + " did not join in time"}, e.notes...), "; ")
}
