module github.com/mxcomm/mxcomm/internal/codec/kernel/gen

go 1.26.0
