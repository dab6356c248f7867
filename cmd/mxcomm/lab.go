package main

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/mxcomm/mxcomm/internal/tool/bitrate"
	"github.com/mxcomm/mxcomm/internal/tool/lab"
)

type labOptions struct {
	hosts, ranksPerHost int
	rate                string
	json                bool
}

type labReport struct {
	LinkBitsPerSecond bitrate.Rate   `json:"link_bits_per_second,omitempty"`
	Seconds           float64        `json:"seconds"`
	Hosts             []lab.Counters `json:"hosts"`
	Stdout            []string       `json:"stdout"` // of each rank
}

func init() {
	var o labOptions
	cmd := &cobra.Command{
		Use:   "lab [flags] [-- COMMAND [ARG...]]",
		Short: "Run a job on several hosts made of network namespaces",
		Long: `Make several hosts on this machine, joined at a chosen link speed, run COMMAND
once for each rank, and print what crossed each host's interface.

Each rank gets RANK, LOCAL_RANK, WORLD_SIZE, MASTER_ADDR, MASTER_PORT and
MXCOMM_SECRET. With no COMMAND, the ranks run examples/multinode inside a clone
of mxcomm, and "mxcomm run" anywhere else.

It needs Linux, iproute2, and root or user namespaces. The hosts share this
machine's files, reach only each other, and leave nothing behind.`,
		Example: `  mxcomm lab --hosts 2 --rate 1gbit
  mxcomm lab --hosts 4 --rate 100mbit -- mxcomm run --forward bf16 --backward bf16
  mxcomm lab --hosts 2 --ranks-per-host 2 -- python train.py`,
		RunE: o.run,
	}
	flags := cmd.Flags()
	flags.SetInterspersed(false) // flags after COMMAND are its own
	flags.IntVar(&o.hosts, "hosts", 2, "number of hosts")
	flags.IntVar(&o.ranksPerHost, "ranks-per-host", 1, "ranks on each host")
	flags.StringVar(&o.rate, "rate", "unshaped", "speed of each host's link, each way, such as 100mbit or 1gbit")
	flags.BoolVar(&o.json, "json", false, "print the counters and each rank's standard output as JSON")
	rootCmd.AddCommand(cmd)
}

func (o *labOptions) run(cmd *cobra.Command, command []string) (err error) {
	ctx, cfg := cmd.Context(), lab.Config{Hosts: o.hosts}
	if !strings.EqualFold(o.rate, "unshaped") {
		if cfg.Rate, err = bitrate.Parse(o.rate); err != nil {
			return fmt.Errorf("--rate: %w", err)
		}
	}
	hosts, err := lab.New(ctx, cfg)
	if err != nil {
		return err
	}
	defer hosts.Close()
	if len(command) == 0 {
		dir, err := os.MkdirTemp("", "mxcomm-lab-")
		if err != nil {
			return err
		}
		defer os.RemoveAll(dir)
		if command, err = defaultLabCommand(ctx, dir, cmd.ErrOrStderr()); err != nil {
			return err
		}
	}

	var outputs []*bytes.Buffer
	stdout := func(int) io.Writer {
		if !o.json {
			return cmd.OutOrStdout()
		}
		outputs = append(outputs, new(bytes.Buffer))
		return outputs[len(outputs)-1]
	}
	start := time.Now()
	if err := hosts.Run(ctx, lab.Job{Command: command, RanksPerHost: o.ranksPerHost, Stdout: stdout, Stderr: cmd.ErrOrStderr()}); err != nil {
		for _, output := range outputs {
			fmt.Fprint(cmd.ErrOrStderr(), output)
		}
		return err
	}
	report := labReport{LinkBitsPerSecond: cfg.Rate, Seconds: time.Since(start).Seconds()}
	if report.Hosts, err = hosts.Counters(); err != nil {
		return err
	}
	if !o.json {
		return printTable(cmd.OutOrStdout(), report.table)
	}
	for _, output := range outputs {
		report.Stdout = append(report.Stdout, output.String())
	}
	return printJSON(cmd.OutOrStdout(), report)
}

func (r labReport) table(table *bytes.Buffer) {
	link := "unshaped"
	if r.LinkBitsPerSecond != 0 {
		link = r.LinkBitsPerSecond.String()
	}
	fmt.Fprintf(table, "\nInterface counters after %.1f s, links %s:\nhost\tbytes sent\tbytes received\n", r.Seconds, link)
	total := lab.Counters{Host: "total"}
	for _, c := range r.Hosts {
		total.SentBytes += c.SentBytes
		total.ReceivedBytes += c.ReceivedBytes
	}
	for _, c := range append(slices.Clip(r.Hosts), total) {
		fmt.Fprintf(table, "%s\t%s\t%s\n", c.Host, humanize.Comma(c.SentBytes), humanize.Comma(c.ReceivedBytes))
	}
}

// defaultLabCommand builds the example into dir if there is a clone and Go. It
// does so out here, because the hosts cannot download modules.
func defaultLabCommand(ctx context.Context, dir string, log io.Writer) ([]string, error) {
	clone := findClone()
	if _, err := exec.LookPath("go"); err != nil || clone == "" {
		fmt.Fprintln(log, `Each rank runs "mxcomm run". In a clone of mxcomm, with Go, it would run examples/multinode.`)
		self, err := os.Executable()
		return []string{self, "run"}, err
	}
	fmt.Fprintln(log, "Each rank runs examples/multinode.")
	program := filepath.Join(dir, "multinode")
	build := exec.CommandContext(ctx, "go", "build", "-buildvcs=false", "-o", program, "./examples/multinode")
	build.Dir, build.Stderr = clone, log
	build.Env = append(os.Environ(), "GOTMPDIR="+dir) // an interrupted build leaves its work behind
	if err := build.Run(); err != nil {
		return nil, fmt.Errorf("building examples/multinode: %w", err)
	}
	return []string{program}, nil
}

// findClone returns the root of the clone that holds the working directory, if any.
func findClone() string {
	dir, _ := os.Getwd()
	for ; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if mod, err := os.ReadFile(filepath.Join(dir, "go.mod")); err == nil {
			if regexp.MustCompile(`(?m)^module github.com/mxcomm/mxcomm\s`).Match(mod) {
				return dir
			}
			break
		}
	}
	return ""
}
