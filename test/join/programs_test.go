//go:build linux

// Package join starts jobs of real processes as clusters do, and as they do by mistake.
package join

import (
	"context"
	"fmt"
	"os"
	"testing"

	"github.com/mxcomm/mxcomm"
	"github.com/mxcomm/mxcomm/test/internal/ranks"
)

func TestMain(m *testing.M) {
	ranks.Main(m, map[string]func() error{
		"once": func() error { return job(func() {}) },
		"held": func() error {
			return job(func() {
				ranks.Report("running", nil)
				ranks.Await(nil)
			})
		},
		"again": func() error {
			for range 10 {
				if err := job(func() {}); err != nil {
					return err
				}
			}
			return nil
		},
	})
}

// job joins, checks that its peers have the same TEAM, and exchanges before and
// after between.
func job(between func()) error {
	ctx := context.Background()
	g, err := mxcomm.Join(ctx, mxcomm.Config{})
	if err != nil {
		return err
	}
	defer g.Close()
	teams, err := g.Share(ctx, []byte(os.Getenv("TEAM")))
	if err != nil {
		return err
	}
	for r, team := range teams {
		if string(team) != os.Getenv("TEAM") {
			return fmt.Errorf("rank %d is of team %q", r, team)
		}
	}
	if err := ranks.Exchange(ctx, g, 1, 1000); err != nil {
		return err
	}
	between()
	return ranks.Exchange(ctx, g, 2, 100_000)
}

func running(job ...*ranks.Process) {
	for _, p := range job {
		p.Next("running")
	}
}

func finish(job ...*ranks.Process) {
	for _, p := range job {
		p.Tell(nil)
	}
	ranks.Succeeds(job...)
}
