// A verdict tells what a decode has refused. Its first word is 0, or the sender's
// rank above a Refusal, and the rest is room for a text. DeltaVerdict reads that word.
#pragma once
#include "message.h"

namespace {

// The greatest word stays. Damage also spoils the checksum, so it has the greater number.
enum Refusal : u32 { bad_checksum = 1, damaged = 2 };
constexpr u32 refusal_bits = 2;

DEVICE void refuse(u64 verdict, const Message &m, Refusal why) { raise_to(verdict, m.rank << refusal_bits | why); }

// A Text grows in device memory, and ends with a zero after each addition.
struct Text {
  u64 end;

  DEVICE void add(const char *text) {
    KEEP_LOOP for (u32 i = 0; text[i]; i++) add_letter(text[i]);
  }

  DEVICE void add(u32 number) {
    u32 unit = 1;
    KEEP_LOOP while (number / unit >= 10) unit *= 10;
    KEEP_LOOP for (; unit; unit /= 10) add_letter('0' + number / unit % 10);
  }

 private:
  DEVICE void add_letter(u32 letter) {
    const u32 zero = 0;
    store<1>(true, end++, &letter);
    store<1>(true, end, &zero);
  }
};

// Assertion mirrors deltaAssertion in delta_launch.go. The host supplies the words, so that they are its errors' own.
struct Assertion {
  u64 verdict;
  char before_rank[32], after_rank[2][160];  // These end with a zero. Each Refusal has its own ending.
};

DEVICE void assert_verdict(const Assertion &a) {
  u32 word;
  load<4, Use::update>(thread_index() == 0, a.verdict, &word);
  if (word == 0) return;
  Text text{a.verdict + 4};
  text.add(a.before_rank);
  text.add(word >> refusal_bits);
  text.add(a.after_rank[word % (1 << refusal_bits) != bad_checksum]);
  fail_stream(a.verdict + 4);
}

}  // namespace
