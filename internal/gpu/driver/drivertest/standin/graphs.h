// The part of driver.cc that captures one stream's kernels and waits into a CUDA
// graph, and replays them with the arguments that they had.
#pragma once

namespace {

typedef std::vector<std::function<int()>> Graph;

Graph *graph;
char *captured_stream;

bool captures(char *stream) { return graph && stream == captured_stream; }

}  // namespace

extern "C" {

IN_CONTEXT(cuStreamGetCaptureInfo_v2, hipStreamGetCaptureInfo_v2, (char *stream, int *status, u64 *id, void *, void *, void *),
           *status = captures(stream); *id = u64(graph))

int cuStreamBeginCapture_v2(char *stream, int) { return graph = new Graph, captured_stream = stream, capturing = 1, success; }
int cuStreamEndCapture(char *, Graph **made) { return *made = graph, graph = nullptr, capturing = 0, success; }
int cuGraphInstantiateWithFlags(Graph **runnable, Graph *g, u64) { return *runnable = g, success; }

int cuGraphLaunch(Graph *g, char *) {
  for (const auto &node : *g) {
    if (const int status = node()) return status;
  }
  return success;
}

}  // extern "C"
