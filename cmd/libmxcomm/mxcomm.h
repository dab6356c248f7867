/* The mxcomm codecs, for C and for any language that can call C.
 *
 * A function that can fail returns NULL on success, or else a message that the
 * caller releases with mxcomm_free. Any thread may call at any time, except in
 * a child that was forked after the library was loaded.
 *
 * Codecs go by name, such as "mx4:8" or "e4m3fn:row".
 */
#ifndef MXCOMM_H
#define MXCOMM_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Rises when a declaration here changes; new functions do not raise it.
 * Compare it with mxcomm_abi_version() before any other call. */
#define MXCOMM_ABI_VERSION 1

enum { MXCOMM_FLOAT32 = 0, MXCOMM_BFLOAT16 = 1, MXCOMM_FLOAT16 = 2 };
enum { MXCOMM_CPU = 0, MXCOMM_CUDA = 1, MXCOMM_HIP = 2 };

/* Rows of a tensor, counted in values. Groups never span rows. */
typedef struct {
  int64_t offset, rows, cols, stride;
} mxcomm_piece;

/* A tensor and the encoding of its pieces, which lie back to back. Both are on
 * one device. Zero is a default for every field after size. A call on the CPU
 * finishes on return; a call on a GPU only enqueues on the stream. */
typedef struct {
  void *values;
  int64_t length; /* values in the tensor */
  void *encoded;
  int64_t size;   /* encoded bytes, exactly */
  void *stream;   /* CUstream or hipStream_t */
  int32_t dtype;
  int32_t platform;
  int32_t device; /* the GPU's index */

  /* Encoding only. With a residual of `length` values, the call encodes
   * x = values + residual_factor * residual and stores x's error there. */
  float residual_factor; /* 0 means 1 */
  float *residual;
  uint64_t step; /* varies the draws of a seeded stochastic codec */

  /* Decoding only. `encoded` holds `terms` encodings of the pieces, which are
   * summed in order, multiplied by factor, then stored or added. */
  int64_t terms; /* 0 means 1 */
  float factor;  /* 0 means 1 */
  int32_t add;
} mxcomm_job;

uint32_t mxcomm_abi_version(void);

/* Releases a message or a name that this library returned. */
void mxcomm_free(char *text);

/* Gives a codec's canonical name, which the caller releases, and the values in
 * one of its groups: 0 where a group is a whole row. */
char *mxcomm_describe(const char *codec, char **name, int64_t *group);

/* Gives the encoded bytes of one piece. */
char *mxcomm_size(const char *codec, int64_t rows, int64_t cols, int64_t *size);

/* Names the kernel that serves a device; the caller releases the name. The
 * first call of any kind for a GPU opens and tests it, which cannot be captured
 * in a graph. */
char *mxcomm_kernel(int32_t platform, int32_t device, char **name);

char *mxcomm_encode(const char *codec, const mxcomm_job *job,
                    const mxcomm_piece *pieces, int64_t count);
char *mxcomm_decode(const char *codec, const mxcomm_job *job,
                    const mxcomm_piece *pieces, int64_t count);

#ifdef __cplusplus
}
#endif

#endif
