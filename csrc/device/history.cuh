// Keeps a `History`. One thread does so for each call, and a buffer's calls never overlap. Mirrored
// by `History.record` in hybrid_ep/_core/counters.py.
#pragma once

#include "counters.h"
#include "device/ptx.cuh"

namespace hybrid_ep {

// True for one number in `odds`.
__device__ inline bool is_chosen(uint32_t number, Counter odds) {
  uint32_t hash = number * 0x9E3779B1u;
  hash = (hash ^ hash >> 15) * 0x85EBCA6Bu;
  return hash * odds >> 32 == 0;
}

// The rows are null unless the call is a dispatch or a combine's backward pass. No load here
// depends on another, so the thread waits for memory once.
__device__ inline void record_call(History& history, const Counters& counters,
                                   const int* rows = nullptr, const int* routed_rows = nullptr,
                                   bool forward = false) {
  const Counter now = now_ns(), waited = counters.wait_ns;
  const Counter number = history.dispatches + 1, earlier = history.since_reset;
  const Counter first_at = history.first_at, open = history.open;
  const Counter span = now - history.last_at, wait = waited - history.last_waited_ns;
  const uint32_t real_rows = rows ? *rows : 0, routed = rows ? *routed_rows : 0;

  if (open) {
    history.samples[open - 1].span_ns = max(span, Counter{1});
    history.samples[open - 1].wait_ns = wait;
  }
  if (!first_at) history.first_at = now;
  history.last_at = now;
  history.last_waited_ns = waited;
  history.open = 0;
  if (!rows) return;
  history.dispatches = number;
  history.since_reset = earlier + 1;
  if (!is_chosen(number, earlier / kSamples + 1)) return;
  history.samples[number % kSamples] = {number, real_rows, routed, forward, waited, 0, 0};
  history.open = number % kSamples + 1;
}

}  // namespace hybrid_ep
