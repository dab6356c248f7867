// A gate is one block, with a thread for each rank that maps this one's memory.
// It tells peers what the stream has done, and holds the stream until they have
// done their part. Steps are counted in device memory, so a graph can replay it.
//
// A gate that fails tells every peer before the stream moves on, since later
// encodes then write to slots that are not free. Peers look for that notice after
// they decode and before they post, so no spoilt byte is kept or passed on.
#pragma once
#include "../base.h"

#if !defined(__NVPTX__) && !defined(__AMDGCN__)
#include <unistd.h>
#endif

namespace {

constexpr u32 max_members = block_threads, slots = 4;

// What one peer writes to this rank.
struct alignas(128) Box {
  u64 letters[slots];  // a post's bytes << 32 | its step
  u64 digest, balance;
  u32 released[slots];  // the last of this rank's steps that the peer has read
  u32 notice;           // why it gave up: a Cause << 8 | a member
};

struct Control {
  Box boxes[max_members];
  u64 theirs[max_members];  // the address of this rank's Box at each peer
  u32 sent[max_members][slots], received[max_members][slots];
  u32 failed, in_call, waits;
};

// A notice names the last that applies.
enum Cause : u32 { none, gave_up, stopped, unread, unsent, unbalanced, bad_length, bad_step, other_call, overlapped };

struct Finding {
  u32 cause, expected, found;
};

// In host memory.
struct Status {
  u64 waiting;  // a gate's patience << 32 | the number of its wait, or 0
  u32 stop;     // set by the host
  u32 failed;
  Finding findings[max_members];
};

// Ranks that take turns on one GPU must not spin, so their streams wait on these
// words of host memory first. The gate alone decides what has arrived.
struct Bells {
  u32 posted[slots], free[slots];
};

// What a gate does for one peer, in this order.
struct Errand {
  u32 post_bytes, await_bytes;
  u8 release;      // a bit for each slot
  u8 post, await;  // a slot + 1, or 0
  u8 acquire;      // a bit for each slot
};

enum Flag : u32 {
  begins = 1,  // a call
  ends = 2,
  posts_header = 4,
  awaits_header = 8,
  sums = 16,   // the balances, because every rank is a member
  wary = 32,   // the host may have ended another link's transfer
  dozes = 64,  // the stream waits for bells next
};

struct Gate {
  u64 control, status, bells;  // bells is 0, or Bells by receiver and sender
  u64 digest, balance;
  u64 result, result_bytes;  // become NaN if the link has failed
  u32 members, me, flags, patience;
  Errand errands[max_members];
};

// These order memory across all GPUs and the host.
template <class T> DEVICE T observe(const T &word) { return __atomic_load_n(&word, __ATOMIC_ACQUIRE); }
template <class T> DEVICE void publish(T &word, T value) { __atomic_store_n(&word, value, __ATOMIC_RELEASE); }
// These order nothing.
template <class T> DEVICE T peek(const T &word) { return __atomic_load_n(&word, __ATOMIC_RELAXED); }
template <class T> DEVICE void poke(T &word, T value) { __atomic_store_n(&word, value, __ATOMIC_RELAXED); }

DEVICE void rest() {
#if !defined(__NVPTX__) && !defined(__AMDGCN__)
  if (thread_index() == 0) usleep(50);
#endif
}

struct Votes {
  bool waiting, faulty;
};

// Whether any thread says so.
DEVICE Votes vote(Votes own) {
  SHARED u32 cast[2];
  barrier();
  if (thread_index() < 2) cast[thread_index()] = 0;
  barrier();
  if (own.waiting) poke(cast[0], 1u);
  if (own.faulty) poke(cast[1], 1u);
  barrier();
  return {cast[0] != 0, cast[1] != 0};
}

// One thread's part. That of the rank itself deals with the host.
struct Keeper {
  const Gate &a;
  Control &c;
  Status &status;
  const u32 member;
  const bool self, peer;
  Errand left;
  Finding finding = {};
  u64 balance = 0;
  bool announced = false;

  DEVICE Keeper(const Gate &a)
      : a(a), c(*(Control *)a.control), status(*(Status *)a.status), member(thread_index()), self(member == a.me),
        peer(member < a.members && !self), left(a.errands[member]) {}

  DEVICE Box &box() const { return c.boxes[member]; }
  DEVICE Box &theirs() const { return *(Box *)c.theirs[member]; }
  DEVICE Bells &bells(u32 at, u32 from) const { return ((Bells *)a.bells)[at * a.members + from]; }

  DEVICE void find(Cause cause, u32 expected = 0, u32 found = 0) {
    if (cause > finding.cause) finding = {cause, expected, found};
  }

  // Host memory is slow, so only a gate that has to wait tells the watchdog.
  DEVICE void announce() {
    poke(status.waiting, u64(a.patience) << 32 | ++c.waits);
    announced = true;
  }

  DEVICE void enter() {
    if (!self) return;
    if (a.flags & dozes) announce();
    if (a.flags & begins && c.in_call) find(overlapped);
    c.in_call = !(a.flags & ends);
  }

  DEVICE void listen(bool to_host) {
    if (self && to_host && peek(status.stop)) find(stopped);
    if (peer && peek(box().notice)) find(gave_up);
  }

  DEVICE void signal() {
    UNROLL for (u32 slot = 0; slot < slots; slot++) {
      if (!(left.release >> slot & 1)) continue;
      publish(theirs().released[slot], c.received[member][slot]);
      if (a.bells) publish(bells(member, a.me).free[slot], 1u);
    }
    if (!left.post) return;
    const u32 slot = left.post - 1;
    if (a.flags & posts_header) poke(theirs().digest, a.digest), poke(theirs().balance, a.balance);
    if (a.bells) poke(bells(a.me, member).free[slot], 0u);
    publish(theirs().letters[slot], u64(left.post_bytes) << 32 | ++c.sent[member][slot]);
    if (a.bells) publish(bells(member, a.me).posted[slot], 1u);
  }

  DEVICE void read_letter() {
    const u32 slot = left.await - 1, step = c.received[member][slot] + 1;
    const u64 letter = observe(box().letters[slot]);
    if (u32(letter) == step - 1) return;
    c.received[member][slot] = step, left.await = 0;
    if (a.bells) poke(bells(a.me, member).posted[slot], 0u);
    if (u32(letter) != step) find(bad_step, step, u32(letter));
    if (letter >> 32 != left.await_bytes) find(bad_length, left.await_bytes, letter >> 32);
    if (!(a.flags & awaits_header)) return;
    if (peek(box().digest) != a.digest) find(other_call);
    balance = peek(box().balance);
  }

  // Reports whether the peer still has something to do.
  DEVICE bool poll() {
    if (left.await) read_letter();
    UNROLL for (u32 slot = 0; slot < slots; slot++) {
      if (!(left.acquire >> slot & 1)) continue;
      const u32 step = c.sent[member][slot], read = observe(box().released[slot]);
      if (read != step - 1) left.acquire &= ~(1 << slot);
      if (read != step - 1 && read != step) find(bad_step, step, read);
    }
    return left.await || left.acquire;
  }

  DEVICE void weigh() {
    SHARED u64 balances[max_members];
    balances[member] = balance;
    barrier();
    if (!self) return;
    u64 sum = a.balance;
    for (u32 m = 0; m < a.members; m++) sum += balances[m];
    if (sum) find(unbalanced);
  }

  DEVICE bool pass() {
    enter();
    listen(a.flags & wary);
    if (vote({false, finding.cause != none}).faulty) return false;
    signal();
    for (u32 tries = 1;; tries++) {
      const Votes votes = vote({poll(), finding.cause != none});
      if (votes.faulty) break;
      if (!votes.waiting) {
        if (!(a.flags & awaits_header && a.flags & sums)) return true;
        weigh();
        return !vote({false, finding.cause != none}).faulty;
      }
      rest();
      if (self && tries % 32 == 0 && !announced) announce();
      listen(tries % 32 == 0);
    }
    if (left.acquire) find(unread);
    if (left.await) find(unsent);
    return false;
  }

  DEVICE void give_up() {
    SHARED u32 notices[max_members];
    notices[member] = finding.cause << 8 | member;
    status.findings[member] = finding;
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    barrier();
    u32 notice = 0;
    for (u32 m = 0; m < a.members; m++) notice = greater(notice, notices[m]);
    if (peer) publish(theirs().notice, notice);
    if (self) poke(c.failed, 1u), publish(status.failed, 1u);
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
  }
};

// All ones are NaN in every type, and under every codec.
DEVICE void spoil(u64 start, u64 bytes) {
  const u32 ones[4] = {~0u, ~0u, ~0u, ~0u}, t = thread_index();
  const u64 head = lesser(-start % 16, bytes), tail = head + (bytes - head) / 16 * 16, edge = t < head ? t : tail + t - head;
  store<1>(edge < bytes, start + edge, ones);
  for (u64 at = head + 16 * t; at < tail; at += 16 * block_threads) store<16>(true, start + at, ones);
}

DEVICE void run_gate(const Gate &a) {
  Keeper keeper(a);
  bool failed = vote({false, keeper.self && peek(keeper.c.failed)}).faulty;
  if (!failed && (failed = !keeper.pass())) keeper.give_up();
  if (keeper.self && (keeper.announced || a.bells) && (failed || !(a.flags & dozes))) poke(keeper.status.waiting, u64(0));
  if (failed) spoil(a.result, a.result_bytes);
}

}  // namespace
