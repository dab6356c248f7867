//go:build cgo

package main

import (
	"errors"
	"fmt"
	"slices"

	"github.com/mxcomm/mxcomm/internal/engine/plan"
)

// A layout travels as words: its kind, height, width and stride, the number of
// sizes and the number of exact ranges; then the sizes, then the start and end of
// each range of values that no codec may round, then any more. A stride other than
// 0 is that of a matrix whose rows lie apart. The kinds are:
const (
	// Each rank has its size of values.
	runs = iota
	// Each rank has its size times height rows of width. More are the widths of features in a row.
	rows
	// Each rank has its size of columns, of height rows.
	columns
	// Each rank has its size of matrices. More are the heights of all, then their widths.
	matrices
	// The sizes are those of a flat tensor's segments. More are their names' hashes.
	segments
)

const layoutHead = 6

type layout struct {
	plan.Layout
	kind        int
	sizes, more []int
	unrounded   []plan.Range
}

func (l layout) features() []int {
	if l.kind == rows {
		return l.more
	}
	return nil
}

var errLayout = errors.New("a layout is malformed or too large")

func readLayout(words []int, ranks int) (l layout, err error) {
	if len(words) < layoutHead || words[4] < 0 || words[4] > len(words)-layoutHead {
		return l, errLayout
	}
	height, width, stride, rest := words[1], words[2], words[3], words[layoutHead+words[4]:]
	if words[5] < 0 || words[5] > len(rest)/2 {
		return l, errLayout
	}
	bounds := rest[:2*words[5]]
	l = layout{kind: words[0], sizes: words[layoutHead:][:words[4]], more: rest[len(bounds):]}
	if l.kind == segments {
		ranks = len(l.sizes)
	}
	if !fits(height, width) || !fits(stride, 1) {
		return l, errLayout
	}
	total, err := plan.Total("a list of sizes", l.sizes, ranks, max(height, 1)*max(width, 1))
	if err != nil {
		return l, err
	}
	more, err := plan.Total("a list of widths", l.more, len(l.more), 1)
	if err != nil {
		return l, err
	}
	switch {
	case l.kind == runs:
		l.Layout = plan.Runs(l.sizes)
	case l.kind == rows && len(l.more) > 0 && more != width:
		return l, fmt.Errorf("features that are %d wide in all do not fill rows of %d", more, width)
	case l.kind == rows:
		l.Layout = plan.Rows(l.sizes, height, width)
	case l.kind == columns:
		l.Layout, width = plan.Columns(l.sizes, height), total
	case l.kind == matrices && len(l.more) == 2*total && matricesFit(l.more[:total], l.more[total:]):
		l.Layout = plan.Matrices(l.sizes, l.more[:total], l.more[total:])
	case l.kind == segments && len(l.more) == len(l.sizes):
		l.Values = total
	default:
		return l, errLayout
	}
	if len(bounds) > 0 && (stride != 0 || !slices.IsSorted(bounds) || bounds[0] < 0 || bounds[len(bounds)-1] > l.Values) {
		return l, errLayout
	}
	for pair := range slices.Chunk(bounds, 2) {
		l.unrounded = append(l.unrounded, plan.Range{Start: pair[0], End: pair[1]})
	}
	if stride != 0 && l.Values != 0 {
		if l.kind != rows && l.kind != columns || stride < width || !fits(l.Values/width, stride) {
			return l, errLayout
		}
		l.Layout = l.Spread(width, stride)
	}
	return l, nil
}

func fits(rows, cols int) bool {
	return rows >= 0 && cols >= 0 && max(rows, 1) <= maxValues/max(cols, 1)
}

func matricesFit(heights, widths []int) bool {
	values := 0
	for i, height := range heights {
		if values += height * widths[i]; !fits(height, widths[i]) || values > maxValues {
			return false
		}
	}
	return true
}
