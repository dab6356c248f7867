// A gate is the kernel with which the ranks of peer memory synchronize. It is one
// block, with a thread for each member: each rank that maps this one's memory. It
// tells the peers what the stream has done, and holds the stream until they have
// done their part. Steps are counted in device memory, so a graph can replay it.
//
// A gate that fails sends every peer a failure notice before the stream moves on,
// because later encodes then write to slots that are not free. Peers look for that
// notice after they decode and before they post, so no overwritten byte is kept
// or passed on.
#pragma once
#include "../base.h"

#if !defined(__NVPTX__) && !defined(__AMDGCN__)
#include <unistd.h>
#endif

namespace {

constexpr u32 max_members = block_threads, slots = 4;

// A Mailbox holds the signals that one peer writes to this rank.
struct alignas(128) Mailbox {
  u64 posted[slots];    // the peer's latest post: its bytes << 32 | its step
  u64 digest, balance;  // the header of the peer's current call
  u32 released[slots];  // the last of this rank's steps that the peer has read
  u32 notice;           // why the peer failed: a Cause << 8 | the member that it blames
};

// Control is a rank's state in device memory.
struct Control {
  Mailbox mailboxes[max_members];
  u64 remote_mailboxes[max_members];  // the address of this rank's Mailbox at each peer
  u32 sent[max_members][slots], received[max_members][slots];
  u32 failed, in_call, waits;
};

// Why a gate failed. Where several causes apply, a notice names the one listed last.
enum Cause : u32 { none, gave_up, stopped, unread, unsent, unbalanced, bad_length, bad_step, other_call, overlapped };

// A Finding is what a failed gate found wrong with one member.
struct Finding {
  u32 cause, expected, found;
};

// Status is in host memory, where the gates and the host's watchdog both reach it.
struct Status {
  u64 waiting;  // a waiting gate's timeout << 32 | the number of its wait, or 0
  u32 stop;     // The host sets it to make a waiting gate fail.
  u32 failed;
  u32 held;    // A failed gate is holding its stream.
  u32 resume;  // The host sets it to let failed gates end.
  Finding findings[max_members];
  u32 notices[max_members];  // the peers' notices, which a gate copies here while it holds its stream
};

// Ranks that take turns on one GPU must not spin in a gate, so their streams first
// wait on these words of host memory. The gate alone decides what has arrived.
struct WakeFlags {
  u32 posted[slots], free[slots];
};

// PeerActions are what a gate does for one peer, in the order of the last four fields.
struct PeerActions {
  u32 post_bytes, await_bytes;
  u8 release;      // a bit for each slot
  u8 post, await;  // a slot + 1, or 0
  u8 acquire;      // a bit for each slot
};

enum Flag : u32 {
  begins_call = 1,
  ends_call = 2,
  posts_header = 4,
  awaits_header = 8,
  checks_balance = 16,        // The balances must add up to zero, because every rank is a member.
  checks_stop = 32,           // Read Status::stop even without waiting: the host may have aborted NCCL.
  precedes_stream_wait = 64,  // The stream waits for WakeFlags next, and the watchdog must time that.
  holds_on_failure = 128,     // After a failure, hold the stream until the host sets Status::resume.
};

struct Gate {
  u64 control, status;
  u64 wake_flags;  // 0, or the WakeFlags of all pairs, by receiver and sender
  u64 digest, balance;
  u64 result, result_bytes;  // memory to fill with NaN if the link has failed
  u32 members, me, flags, timeout_ms;
  PeerActions actions[max_members];
};

// These two order memory across all GPUs and the host.
template <class T> DEVICE T load_acquire(const T &word) { return __atomic_load_n(&word, __ATOMIC_ACQUIRE); }
template <class T> DEVICE void store_release(T &word, T value) { __atomic_store_n(&word, value, __ATOMIC_RELEASE); }
// These two order nothing.
template <class T> DEVICE T load_relaxed(const T &word) { return __atomic_load_n(&word, __ATOMIC_RELAXED); }
template <class T> DEVICE void store_relaxed(T &word, T value) { __atomic_store_n(&word, value, __ATOMIC_RELAXED); }

// On the tests' stand-in driver a gate runs on the CPU, and must leave the core to its peers.
DEVICE void back_off() {
#if !defined(__NVPTX__) && !defined(__AMDGCN__)
  if (thread_index() == 0) usleep(50);
#endif
}

struct Votes {
  bool waiting, faulty;
};

// Returns the logical or of all threads' votes.
DEVICE Votes vote(Votes own) {
  SHARED u32 cast[2];
  barrier();
  if (thread_index() < 2) cast[thread_index()] = 0;
  barrier();
  if (own.waiting) store_relaxed(cast[0], 1u);
  if (own.faulty) store_relaxed(cast[1], 1u);
  barrier();
  return {cast[0] != 0, cast[1] != 0};
}

// A GateThread serves one peer. The thread with this rank's own index talks to the host.
struct GateThread {
  const Gate &a;
  Control &c;
  Status &status;
  const u32 member;
  const bool self, peer;
  PeerActions pending;
  Finding finding = {};
  u64 balance = 0;
  bool announced = false;

  DEVICE GateThread(const Gate &a)
      : a(a), c(*(Control *)a.control), status(*(Status *)a.status), member(thread_index()), self(member == a.me),
        peer(member < a.members && !self), pending(a.actions[member]) {}

  DEVICE Mailbox &inbox() const { return c.mailboxes[member]; }
  DEVICE Mailbox &outbox() const { return *(Mailbox *)c.remote_mailboxes[member]; }
  DEVICE WakeFlags &wake_flags(u32 at, u32 from) const { return ((WakeFlags *)a.wake_flags)[at * a.members + from]; }

  DEVICE void record(Cause cause, u32 expected = 0, u32 found = 0) {
    if (cause > finding.cause) finding = {cause, expected, found};
  }

  // Host memory is slow, so only a gate that has to wait tells the watchdog.
  DEVICE void announce_wait() {
    store_relaxed(status.waiting, u64(a.timeout_ms) << 32 | ++c.waits);
    announced = true;
  }

  DEVICE void enter() {
    if (!self) return;
    if (a.flags & precedes_stream_wait) announce_wait();
    if (a.flags & begins_call && c.in_call) record(overlapped);
    c.in_call = !(a.flags & ends_call);
  }

  DEVICE void check_for_failure(bool ask_host) {
    if (self && ask_host && load_relaxed(status.stop)) record(stopped);
    if (peer && load_relaxed(inbox().notice)) record(gave_up);
  }

  DEVICE void release_and_post() {
    UNROLL for (u32 slot = 0; slot < slots; slot++) {
      if (!(pending.release >> slot & 1)) continue;
      store_release(outbox().released[slot], c.received[member][slot]);
      if (a.wake_flags) store_release(wake_flags(member, a.me).free[slot], 1u);
    }
    if (!pending.post) return;
    const u32 slot = pending.post - 1;
    if (a.flags & posts_header) store_relaxed(outbox().digest, a.digest), store_relaxed(outbox().balance, a.balance);
    if (a.wake_flags) store_relaxed(wake_flags(a.me, member).free[slot], 0u);
    store_release(outbox().posted[slot], u64(pending.post_bytes) << 32 | ++c.sent[member][slot]);
    if (a.wake_flags) store_release(wake_flags(member, a.me).posted[slot], 1u);
  }

  // Takes the awaited post if it has arrived, and checks its step, length and header.
  DEVICE void try_receive() {
    const u32 slot = pending.await - 1, step = c.received[member][slot] + 1;
    const u64 post = load_acquire(inbox().posted[slot]);
    if (u32(post) == step - 1) return;
    c.received[member][slot] = step, pending.await = 0;
    if (a.wake_flags) store_relaxed(wake_flags(a.me, member).posted[slot], 0u);
    if (u32(post) != step) record(bad_step, step, u32(post));
    if (post >> 32 != pending.await_bytes) record(bad_length, pending.await_bytes, post >> 32);
    if (!(a.flags & awaits_header)) return;
    if (load_relaxed(inbox().digest) != a.digest) record(other_call);
    balance = load_relaxed(inbox().balance);
  }

  // Reports whether the peer still has something to do.
  DEVICE bool poll() {
    if (pending.await) try_receive();
    UNROLL for (u32 slot = 0; slot < slots; slot++) {
      if (!(pending.acquire >> slot & 1)) continue;
      const u32 step = c.sent[member][slot], read = load_acquire(inbox().released[slot]);
      if (read != step - 1) pending.acquire &= ~(1 << slot);
      if (read != step - 1 && read != step) record(bad_step, step, read);
    }
    return pending.await || pending.acquire;
  }

  DEVICE void check_balance() {
    SHARED u64 balances[max_members];
    balances[member] = balance;
    barrier();
    if (!self) return;
    u64 sum = a.balance;
    for (u32 m = 0; m < a.members; m++) sum += balances[m];
    if (sum) record(unbalanced);
  }

  // Signals, waits, and reports whether all went well. Every thread gives the same answer.
  DEVICE bool synchronize() {
    enter();
    check_for_failure(a.flags & checks_stop);
    if (vote({false, finding.cause != none}).faulty) return false;
    release_and_post();
    for (u32 tries = 1;; tries++) {
      const Votes votes = vote({poll(), finding.cause != none});
      if (votes.faulty) break;
      if (!votes.waiting) {
        if (!(a.flags & awaits_header && a.flags & checks_balance)) return true;
        check_balance();
        return !vote({false, finding.cause != none}).faulty;
      }
      back_off();
      if (self && tries % 32 == 0 && !announced) announce_wait();
      check_for_failure(tries % 32 == 0);
    }
    if (pending.acquire) record(unread);
    if (pending.await) record(unsent);
    return false;
  }

  // Gives the host all findings, and every peer a notice of the most telling one.
  DEVICE void report_failure() {
    SHARED u32 notices[max_members];
    notices[member] = finding.cause << 8 | member;
    status.findings[member] = finding;
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    barrier();
    u32 notice = 0;
    for (u32 m = 0; m < a.members; m++) notice = greater(notice, notices[m]);
    if (peer) store_release(outbox().notice, notice);
    if (self && a.flags & holds_on_failure) store_relaxed(status.held, 1u);
    if (self) store_relaxed(c.failed, 1u), store_release(status.failed, 1u);
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
  }

  // Keeps later work on the stream from running while the host ends the process. The host
  // cannot count on the driver meanwhile, so the gate itself shows it the peers' notices.
  DEVICE void hold_stream() {
    if (self) store_relaxed(status.held, 1u);
    while (vote({self && !load_relaxed(status.resume), false}).waiting) {
      if (peer) store_relaxed(status.notices[member], load_relaxed(inbox().notice));
      back_off();
    }
  }
};

// Bytes of all ones are NaN in every type, and under every codec.
DEVICE void fill_with_nan(u64 start, u64 bytes) {
  const u32 ones[4] = {~0u, ~0u, ~0u, ~0u}, t = thread_index();
  const u64 head = lesser(-start % 16, bytes), tail = head + (bytes - head) / 16 * 16, edge = t < head ? t : tail + t - head;
  store<1>(edge < bytes, start + edge, ones);
  for (u64 at = head + 16 * t; at < tail; at += 16 * block_threads) store<16>(true, start + at, ones);
}

DEVICE void run_gate(const Gate &a) {
  GateThread thread(a);
  bool failed = vote({false, thread.self && load_relaxed(thread.c.failed)}).faulty;
  if (!failed && (failed = !thread.synchronize())) thread.report_failure();
  const bool wait_is_over = failed || !(a.flags & precedes_stream_wait);
  if (thread.self && (thread.announced || a.wake_flags) && wait_is_over) store_relaxed(thread.status.waiting, u64(0));
  if (!failed) return;
  if (a.flags & holds_on_failure) thread.hold_stream();
  fill_with_nan(a.result, a.result_bytes);
}

}  // namespace
