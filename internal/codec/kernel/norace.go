//go:build !race

package kernel

import "github.com/mxcomm/mxcomm/internal/codec/format"

func (*Call) tellRaceDetector(format.Piece, int) {}
