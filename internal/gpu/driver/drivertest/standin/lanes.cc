// Runs a kernel's blocks one by one, with a fiber for each thread. Each wave
// runs as far ahead of the next as barriers allow, so a missing one shows.
#include <setjmp.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>

#include "base.h"
#include "standin.h"

namespace {

struct Meeting {
  u32 arrived, round;
};

struct Fiber {
  jmp_buf context;
  const Meeting *awaited;
  u32 round;
  bool done;
};

Fiber fibers[block_threads];
jmp_buf scheduler;
Meeting block_meeting, wave_meetings[block_threads / 32];
u32 offers[2][block_threads];
u32 thread, block, band, wave_lanes;
Kernel kernel;
const void *parameter;

// swapcontext would make a system call at every switch.
__attribute__((noinline)) void jump(jmp_buf from, jmp_buf to) {
  if (!_setjmp(from)) _longjmp(to, 1);
}

void fiber_main() {
  for (;;) {
    jump(fibers[thread].context, scheduler);
    kernel(parameter);
    fibers[thread].done = true;
  }
}

bool start_fibers() {
  static char stacks[block_threads][32 << 10];
  for (thread = 0; thread < block_threads; thread++) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stacks[thread];
    context.uc_stack.ss_size = sizeof stacks[thread];
    makecontext(&context, fiber_main, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
  }
  return true;
}

void meet(Meeting &meeting, u32 threads) {
  Fiber &self = fibers[thread];
  self.awaited = &meeting;
  self.round = meeting.round;
  if (++meeting.arrived == threads) meeting.arrived = 0, meeting.round++;
  jump(self.context, scheduler);
}

// Reports whether any lane could run.
bool step_wave(u32 first) {
  bool ran = false;
  for (thread = first; thread < first + wave_lanes; thread++) {
    Fiber &fiber = fibers[thread];
    if (fiber.done || (fiber.awaited && fiber.awaited->round == fiber.round)) continue;
    fiber.awaited = nullptr;
    jump(scheduler, fiber.context);
    ran = true;
  }
  return ran;
}

}  // namespace

u32 thread_index() { return thread; }
u32 block_index() { return block; }
u32 band_index() { return band; }
void wave_barrier() { meet(wave_meetings[thread / wave_lanes], wave_lanes); }
void barrier() { meet(block_meeting, block_threads); }

u32 exchange(u32 x, u32 mask) {
  Meeting &meeting = wave_meetings[thread / wave_lanes];
  u32 *offer = offers[meeting.round % 2];
  offer[thread] = x;
  meet(meeting, wave_lanes);
  return offer[thread ^ (mask % wave_lanes)];
}

bool run_grid(Kernel k, const void *p, unsigned blocks, unsigned bands, unsigned threads, unsigned lanes) {
  static const bool started = start_fibers();
  if (!started || threads != block_threads) return false;
  kernel = k, parameter = p, wave_lanes = lanes;
  for (u32 i = 0; i < blocks * bands; i++) {
    block = i % blocks, band = i / blocks;
    for (Fiber &fiber : fibers) fiber.done = false;
    for (bool ran = true; ran;) {
      ran = false;
      for (u32 first = 0; first < block_threads; first += wave_lanes) {
        while (step_wave(first)) ran = true;
      }
    }
    for (Fiber &fiber : fibers) {
      if (fiber.done) continue;
      fputs("stand-in GPU: some threads wait at a barrier or exchange that others never reach\n", stderr);
      abort();
    }
  }
  return true;
}
