// Package launch runs this program again as the ranks of a job on loopback.
package launch

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
)

// MaxRanks bounds a local job: every pair of ranks holds sockets and buffers.
const MaxRanks = 256

const (
	marker = "MXCOMM_LAUNCHED"
	// grace lets the other ranks of a failed job say what they saw.
	grace = 2 * time.Second
)

// IsRank reports whether Run started this process.
func IsRank() bool { return os.Getenv(marker) != "" }

// Results is where a rank writes what its Job.Collect reads.
func Results() *os.File { return os.NewFile(3, "results") }

// WatchLauncher returns a context that ends when the launching process does.
func WatchLauncher(ctx context.Context) context.Context {
	ctx, cancel := context.WithCancel(ctx)
	go func() {
		defer cancel()
		_, _ = io.Copy(io.Discard, os.Stdin) // the launcher holds it open and never writes
	}()
	return ctx
}

// Job is a set of ranks, each with this program's own arguments.
type Job struct {
	Ranks int
	// Env returns a rank's further variables.
	Env func(rank int) []string
	// Collect reads what a rank writes to Results. Calls run at the same time.
	Collect func(rank int, results io.Reader) error
}

// Run starts the ranks and waits for them. Its error holds what failed ranks
// wrote, each distinct text once; what the others wrote goes to logs.
func (j Job) Run(ctx context.Context, logs io.Writer) error {
	if j.Ranks < 1 || j.Ranks > MaxRanks {
		return fmt.Errorf("a local job has 1 to %d ranks, not %d", MaxRanks, j.Ranks)
	}
	port, err := FreePort()
	if err != nil {
		return err
	}
	shared := append(os.Environ(), marker+"=1", "WORLD_SIZE="+strconv.Itoa(j.Ranks), "LOCAL_WORLD_SIZE="+strconv.Itoa(j.Ranks),
		"MXCOMM_SEED=127.0.0.1:"+strconv.Itoa(port), "MXCOMM_DATA_ADDR=127.0.0.1", "MXCOMM_SECRET="+rand.Text())
	running, stop := context.WithCancel(ctx)
	defer stop()
	outputs, errs := make([]bytes.Buffer, j.Ranks), make([]error, j.Ranks)
	var ranks sync.WaitGroup
	for rank := range j.Ranks {
		ranks.Go(func() {
			env := slices.Concat(shared, []string{"RANK=" + strconv.Itoa(rank), "LOCAL_RANK=" + strconv.Itoa(rank)}, j.Env(rank))
			if err := j.runRank(running, rank, env, &outputs[rank]); err != nil && running.Err() == nil {
				errs[rank] = err
				time.AfterFunc(grace, stop)
			}
		})
	}
	ranks.Wait()
	if err := ctx.Err(); err != nil {
		return context.Cause(ctx)
	}
	var failures []string
	for rank, err := range errs {
		if err == nil {
			_, _ = outputs[rank].WriteTo(logs)
			continue
		}
		text := strings.TrimPrefix(strings.TrimSpace(outputs[rank].String()), "mxcomm: ")
		if exit, ok := errors.AsType[*exec.ExitError](err); !ok || !exit.Exited() || text == "" {
			text = strings.TrimSpace(fmt.Sprintf("%s\nrank %d: %v", text, rank, err))
		}
		if !slices.Contains(failures, text) {
			failures = append(failures, text)
		}
	}
	if failures != nil {
		return errors.New(strings.Join(failures, "\n"))
	}
	return nil
}

func (j Job) runRank(ctx context.Context, rank int, env []string, output io.Writer) error {
	program, err := os.Executable()
	if err != nil {
		return err
	}
	results, theirEnd, err := os.Pipe()
	if err != nil {
		return err
	}
	defer results.Close()
	cmd := exec.CommandContext(ctx, program, os.Args[1:]...)
	cmd.Env, cmd.Stdout, cmd.Stderr, cmd.ExtraFiles = env, output, output, []*os.File{theirEnd}
	if _, err = cmd.StdinPipe(); err == nil {
		err = cmd.Start()
	}
	theirEnd.Close()
	if err != nil {
		return err
	}
	collected := j.Collect(rank, results)
	results.Close() // or a rank with more to write would never end
	// Results that stop short are a symptom; the rank's own failure is the cause.
	if err := cmd.Wait(); err != nil && (collected == nil || errors.Is(collected, io.EOF) || errors.Is(collected, io.ErrUnexpectedEOF)) {
		return err
	}
	return collected
}
