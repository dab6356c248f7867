/* Uses the library as a C program would, and exits with 1 at the first surprise. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "mxcomm.h"

#define CHECK(condition)                                                       \
  do {                                                                         \
    if (!(condition)) {                                                        \
      printf("line %d: %s\n", __LINE__, #condition);                           \
      exit(1);                                                                 \
    }                                                                          \
  } while (0)

static int succeeds(char *message) {
  if (message) puts(message);
  return !message;
}

static int fails(char *message, const char *text) {
  int found = message && strstr(message, text);
  if (!found) puts(message ? message : "no error");
  mxcomm_free(message);
  return found;
}

/* The test links a stand-in for the HIP runtime, whose memory is the host's. */
int hipSetDevice(int device);
int hipMalloc(void **memory, size_t size);

int main(void) {
  CHECK(mxcomm_abi_version() == MXCOMM_ABI_VERSION);

  char *name;
  int64_t group, size;
  CHECK(succeeds(mxcomm_describe(" MX4 ", &name, &group)));
  CHECK(strcmp(name, "mx4:32") == 0 && group == 32);
  mxcomm_free(name);
  CHECK(succeeds(mxcomm_kernel(MXCOMM_CPU, 0, &name)) && name[0]);
  mxcomm_free(name);
  CHECK(succeeds(mxcomm_size("mx4:8", 2, 3, &size)) && size == 10);

  /* The last three columns of a 2 x 4 matrix. */
  float values[8] = {9, 0.5f, -1, 6, 9, 3, 12, -8};
  const unsigned char want[10] = {0xA1, 0x07, 0, 0, 127, 0x73, 0x0E, 0, 0, 128};
  unsigned char bytes[10];
  const mxcomm_piece piece = {1, 2, 3, 4};
  const mxcomm_job job = {.values = values, .length = 8, .encoded = bytes, .size = 10};
  CHECK(succeeds(mxcomm_encode("mx4:8", &job, &piece, 1)));
  CHECK(memcmp(bytes, want, sizeof want) == 0);

  mxcomm_job other = job;
  other.platform = MXCOMM_HIP, other.device = 1, other.factor = 2;
  CHECK(succeeds(mxcomm_kernel(MXCOMM_HIP, 1, &name)) && strstr(name, "hip"));
  mxcomm_free(name);
  CHECK(!hipSetDevice(1) && !hipMalloc(&other.values, sizeof values) && !hipMalloc(&other.encoded, 10));
  memcpy(other.values, values, sizeof values);
  CHECK(succeeds(mxcomm_encode("mx4:8", &other, &piece, 1)));
  CHECK(memcmp(other.encoded, want, sizeof want) == 0);
  CHECK(succeeds(mxcomm_decode("mx4:8", &other, &piece, 1)));
  CHECK(((float *)other.values)[7] == -16);

  other = job;
  other.factor = 2, other.add = 1;
  CHECK(succeeds(mxcomm_decode("mx4:8", &other, &piece, 1)));
  CHECK(values[0] == 9 && values[1] == 1.5f && values[4] == 9 && values[7] == -24);

  const mxcomm_job empty = {0};
  CHECK(succeeds(mxcomm_encode("mx4:8", &empty, NULL, 0)));

  CHECK(fails(mxcomm_encode("mx5", &job, &piece, 1), "mx5"));
  CHECK(fails(mxcomm_encode("mx4:16", &job, &piece, 1), "18"));
  CHECK(fails(mxcomm_encode(NULL, &job, &piece, 1), "null"));
  CHECK(fails(mxcomm_encode("mx4:8", NULL, &piece, 1), "null"));
  CHECK(fails(mxcomm_decode("mx4:8", &job, NULL, 1), "null"));
  CHECK(fails(mxcomm_decode("mx4:8", &job, &piece, -1), "negative"));
  CHECK(fails(mxcomm_size("none", INT64_MAX, 2, &size), "too large"));
  CHECK(fails(mxcomm_size("none", 1, 1, NULL), "null"));
  other = job, other.values = NULL;
  CHECK(fails(mxcomm_decode("mx4:8", &other, &piece, 1), "null"));
  other = job, other.length = 7;
  CHECK(fails(mxcomm_decode("mx4:8", &other, &piece, 1), "piece"));
  other = job, other.dtype = 256;
  CHECK(fails(mxcomm_encode("mx4:8", &other, &piece, 1), "unknown dtype"));
  other = job, other.platform = 7;
  CHECK(fails(mxcomm_encode("mx4:8", &other, &piece, 1), "unknown platform"));
  /* No slice can be this long, and the panic must come back as a message. */
  CHECK(fails(mxcomm_encode("mx4:8", &job, &piece, INT64_MAX), "panic"));
  return 0;
}
