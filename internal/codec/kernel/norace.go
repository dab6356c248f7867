//go:build !race

package kernel

import "github.com/mxcomm/mxcomm/internal/codec/format"

func (*Job) tellRaceDetector(format.Piece, int) {}
