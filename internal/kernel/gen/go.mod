module github.com/mxcomm/mxcomm/internal/kernel/gen

go 1.26.0
