// Command mxcomm runs compressed exchanges, measures what they save and shows
// the topology.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"runtime/debug"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
)

// Each command's file adds it to rootCmd or benchCmd.
var rootCmd = &cobra.Command{
	Use:           "mxcomm",
	Short:         "Compressed collective communication",
	SilenceUsage:  true,
	SilenceErrors: true,
}

func main() {
	if build, ok := debug.ReadBuildInfo(); ok {
		rootCmd.Version = build.Main.Version
	}
	if err := rootCmd.ExecuteContext(untilSignal()); err != nil {
		fmt.Fprintln(os.Stderr, "mxcomm:", strings.TrimPrefix(err.Error(), "mxcomm: "))
		os.Exit(1)
	}
}

// untilSignal returns a context that ends when the process is asked to.
func untilSignal() context.Context {
	ctx := context.Background()
	// Asking for SIGHUP would undo nohup. A closing terminal can send it twice,
	// from the shell and from the kernel, so it stays caught.
	if !signal.Ignored(syscall.SIGHUP) {
		ctx, _ = signal.NotifyContext(ctx, syscall.SIGHUP)
	}
	ctx, stop := signal.NotifyContext(ctx, os.Interrupt, syscall.SIGTERM)
	// The first signal lets a command clean up; a second one ends it.
	context.AfterFunc(ctx, stop)
	return ctx
}
