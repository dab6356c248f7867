// Command libmxcomm is the codecs as a shared library, declared in mxcomm.h,
// with the engine for the Python package, in engine.h:
//
//	go build -buildmode=c-shared -o libmxcomm.so ./cmd/libmxcomm
package main

func main() {}
