/* Plans and the codec auto, for the Python package. Unlike mxcomm.h this is no
 * public interface: it changes with that package, which is built with it.
 *
 * Errors are as in mxcomm.h. A handle lives until mxcomm_release.
 */
#ifndef MXCOMM_ENGINE_H
#define MXCOMM_ENGINE_H

#include "mxcomm.h"

enum { MXCOMM_EXCHANGE, MXCOMM_POOLED, MXCOMM_REDUCE_SCATTER, MXCOMM_ALL_GATHER, MXCOMM_ALL_REDUCE, MXCOMM_BUCKET,
       MXCOMM_BROADCAST };

/* What plan.Params and plan.Link describe. */
typedef struct {
  int64_t collective, rank, ranks;
  uint64_t policy; /* a handle, or 0 for the codec delta */
  uint64_t salt;
  int64_t source, target; /* types */
  int64_t verbatim;       /* 0, or the bytes of a value that no kernel reads */
  int64_t min_bytes, feedback, on_gpu;
  int64_t round_bytes, min_chunk, max_chunk, pair_chunk, lag, ahead, collectives, apart, inner;
  double factor;
  uint64_t domains; /* a handle, or 0 for one domain */
} mxcomm_call;

/* What the steps of a plan work on. */
typedef struct {
  void *dst, *src, *residual, *workspace, *stream;
  int64_t dst_length, src_length; /* in values */
  uint64_t steps[2], seed;
  double residual_factor;
  int32_t platform, device;
  uint64_t bases; /* a handle of mxcomm_bases, which has lent some for this call; or 0 */
} mxcomm_memory;

/* Answers a question of resolver.go, with text that lives until the next one.
 * NULL means that the caller has failed, and knows why. */
typedef const char *(*mxcomm_ask)(const char *question, const char *text);

/* Plans a call on two layouts, of so many words each, which layout.go reads. The
 * table gets the plan's handle and its own length, and if it has room the rest,
 * which table.go lists. */
char *mxcomm_plan(const mxcomm_call *call, const int64_t *send, int64_t send_words,
                  const int64_t *recv, int64_t recv_words, int64_t *table, int64_t room);

/* Runs the kernels of one step. */
char *mxcomm_step(uint64_t plan, int64_t step, const mxcomm_memory *memory);

/* Gives, in JSON, what a plan sends and, with `legs`, what each peer must agree to. */
char *mxcomm_account(uint64_t plan, int32_t legs, char **text);

/* Gives a handle of the policy of one codec. */
char *mxcomm_fixed(const char *codec, uint64_t *policy);

/* Checks the name of a codec, or of a choice that the ranks make together. */
char *mxcomm_check_name(const char *name);

/* Gives a handle of what one group has found out, with its plan file, which may be "". */
uint64_t mxcomm_resolver(const char *plan_file);

/* Gives a handle of the policy for auto or fp8. All ranks call it together. */
char *mxcomm_resolve(uint64_t resolver, const char *name, int32_t rank, int32_t ranks,
                     int32_t platform, int32_t device, mxcomm_ask ask, uint64_t *policy);

/* Gives a handle of the ranks' domains, and in `numbers` each rank's, counted from 0 in the
 * order of their first ranks. `stated` may be "". All ranks call it together. */
char *mxcomm_domains(const char *stated, int32_t rank, int32_t ranks, int32_t platform,
                     mxcomm_ask ask, int64_t *numbers, uint64_t *domains);

/* Gives a text that is equal among the ranks of one domain, for mxcomm_free. It asks nothing of other ranks. */
char *mxcomm_label(const char *stated, int32_t platform, int32_t probe, mxcomm_ask ask, char **label);

/* `peers` is a handle, or 0 if no two ranks share a domain. `whole` is 1 if all do. */
typedef struct {
  uint64_t peers;
  int64_t round_bytes, whole;
} mxcomm_gpu_peers_answer;

/* Maps the GPU memory of this rank's domain, whose waits may take so many seconds.
 * All ranks call it together. Without `ask`, a rank receives what it sends. */
char *mxcomm_gpu_peers(uint64_t domains, int32_t rank, int32_t ranks, int32_t platform, int32_t device,
                       double seconds, mxcomm_ask ask, mxcomm_gpu_peers_answer *answer);

/* Enqueues a whole call. Its waits, and those of later greetings, may take so many
 * seconds each. peer_gpu.go has the questions. */
char *mxcomm_gpu_peers_run(uint64_t peers, uint64_t plan, uint64_t digest, const mxcomm_memory *memory,
                           double seconds, mxcomm_ask ask);

/* Enqueues a call that moves nothing. */
char *mxcomm_gpu_peers_greet(uint64_t peers, uint64_t stream);

/* Gives the failure of any call that has run; or, with `hang_up`, makes all ranks' calls fail. */
char *mxcomm_gpu_peers_check(uint64_t peers, int32_t hang_up);

/* `shared` is a handle, or 0 if no other rank shares memory with this one. */
typedef struct {
  uint64_t shared;
  int64_t cell, lag;
} mxcomm_shared_answer;

/* Maps the shared memory of this rank's host, and flags each rank that is among
 * its `members`. `lag` is that of the link between hosts. All ranks call it together. */
char *mxcomm_shared(const char *route, int32_t rank, int32_t ranks, int32_t lag, int32_t threads,
                    mxcomm_ask ask, mxcomm_shared_answer *answer, int64_t *members);

/* A group on one host may AGREE on a call, and then RUN it. Otherwise a call is
 * a BIND, and then the three parts of each peer.Step. */
enum { MXCOMM_AGREE, MXCOMM_RUN, MXCOMM_BIND, MXCOMM_ARRIVE, MXCOMM_COMPUTE, MXCOMM_DEPART };
enum { MXCOMM_FAILED, MXCOMM_DONE, MXCOMM_MISMATCH, MXCOMM_LOST, MXCOMM_CORRUPT };

typedef struct {
  int64_t outgoing, incoming, in_place; /* as in peer.Workspace */
  int64_t outcome, peer;                /* written here, since a signal can lose Python the result */
  double seconds;                       /* that a wait may take */
} mxcomm_shared_state;

/* Only RUN and COMPUTE need the memory. */
char *mxcomm_shared_do(uint64_t shared, uint64_t plan, int32_t action, int64_t step,
                       const mxcomm_memory *memory, mxcomm_shared_state *state);

/* Ends the peers' waits for this rank. */
void mxcomm_shared_hang_up(uint64_t shared);

/* Gives a handle of a cap on the bases of the codec delta: a share of so many bytes, or, if
 * those are negative, of a quarter of the host's available memory. */
char *mxcomm_budget(int64_t bytes, int64_t shares, uint64_t *budget);

/* Gives the bytes that bases take now, or the most that they have taken. */
int64_t mxcomm_budget_used(uint64_t budget, int32_t peak);

/* Is shared with the library for as long as a group's bases live. */
typedef struct {
  int64_t asserts;           /* as in gpubases.Call */
  int64_t stride, own, sent; /* with the arrivals, as in bases.Lengths */
  int64_t count, arrivals[];
} mxcomm_bases_state;

/* Gives a handle of a group's bases for the tensors of one device. */
char *mxcomm_bases(uint64_t budget, int32_t platform, int32_t device, int32_t on_gpu,
                   mxcomm_bases_state *state, uint64_t *bases);

/* Chooses the bases for a call, by a key or else by so many values in host memory. All ranks
 * call it together. It may ask "poll" with a number, for all ranks' in a JSON list. */
char *mxcomm_bases_lend(uint64_t bases, uint64_t plan, uint64_t key, const void *values, int64_t count, mxcomm_ask ask);

/* Gives the Bytes, Between and Uncached of the latest call's bases.Lease. */
void mxcomm_bases_sent(uint64_t bases, int64_t *counts);

/* Gives the length of delta's message for so many values in host memory. The base then holds the values. */
char *mxcomm_delta_length(const void *values, void *base, int64_t count, int32_t dtype, int64_t *length);

void mxcomm_release(const int64_t *handles, int64_t count);

/* Limits the threads of each call on the CPU. */
void mxcomm_threads(int32_t threads);

#endif
