package main

import (
	"bytes"
	"encoding/json"
	"io"
	"text/tabwriter"
)

// printJSON writes v as the command's one JSON value.
func printJSON(w io.Writer, v any) error {
	enc := json.NewEncoder(w)
	enc.SetIndent("", "  ")
	return enc.Encode(v)
}

// printTable aligns the tab-separated lines that fill writes.
func printTable(w io.Writer, fill func(table *bytes.Buffer)) error {
	var lines bytes.Buffer
	fill(&lines)
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	if _, err := lines.WriteTo(table); err != nil {
		return err
	}
	return table.Flush()
}
