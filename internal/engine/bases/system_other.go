//go:build !linux

package bases

func keepFromChildren([]byte) {}
