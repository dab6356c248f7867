//go:build !amd64

package delta

func newKernel() blockKernel { return portable{} }
