package main

import "github.com/spf13/cobra"

var benchCmd = &cobra.Command{
	Use:   "bench",
	Short: "Measure speed beside a baseline from the same run",
	// Without these two, cobra answers a misspelt benchmark with help and success.
	Args: cobra.NoArgs,
	RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
}

func init() { rootCmd.AddCommand(benchCmd) }
