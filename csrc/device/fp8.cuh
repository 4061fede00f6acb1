// FP8 (e4m3) quantisation, eight values to a lane. hybrid_ep/_cpu/fp8.py gives the same bits.
#pragma once

#include <cuda_fp8.h>

#include <cfloat>

#include "device/vector.cuh"
#include "device/warp.cuh"

namespace hybrid_ep {

constexpr int kWarpValues = 32 * 8;
constexpr int kBlockLanes = kBlockValues / 8;

__host__ __device__ inline int scale_bytes(int hidden) {
  return 4 * ceil_div(hidden, kBlockValues);
}

// If kAligned, the hidden size is a multiple of eight, and the row suits the widest access.
template <int kValueBytes, bool kAligned>
struct EightValues {
  static constexpr int kBytes = 8 * kValueBytes;
  static constexpr int kAccess = !kAligned ? kValueBytes : kBytes < 16 ? kBytes : 16;
  static constexpr int kAccesses = kBytes / kAccess;
  Word<kAccess> words[kAccesses];

  // Values past the row's end become zero.
  __device__ void load(const char* row, int first, int hidden) {
    const auto* const from = reinterpret_cast<const Word<kAccess>*>(row + first * kValueBytes);
#pragma unroll
    for (int i = 0; i < kAccesses; ++i) {
      words[i] = first + (kAligned ? 0 : i) < hidden ? from[i] : Word<kAccess>{};
    }
  }

  __device__ void store(char* row, int first, int hidden) const {
    auto* const to = reinterpret_cast<Word<kAccess>*>(row + first * kValueBytes);
#pragma unroll
    for (int i = 0; i < kAccesses; ++i) {
      if (first + (kAligned ? 0 : i) < hidden) to[i] = words[i];
    }
  }
};

// One lane's eight values of a block, and the block's scale.
struct Quantised {
  uint2 values;
  float scale;
};

// A whole warp quantises two blocks. `bits` are this lane's eight values of kType.
template <Type kType, typename Bits>
__device__ Quantised quantise(const Bits& bits) {
  using Part = Vector<kType, 16>;
  uint4 words[8 / Part::kSize];
  memcpy(words, &bits, sizeof(words));
  float values[8], largest = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float value = Part::unpack(words[i / Part::kSize]).values[i % Part::kSize];
    // An infinity becomes NaN, which the maximum ignores, so its neighbours keep their precision.
    values[i] = fmaf(value, 0.0f, value);
    largest = fmaxf(largest, fabsf(values[i]));
  }
#pragma unroll
  for (int distance = kBlockLanes / 2; distance > 0; distance /= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, distance));
  }
  // The floor keeps the reciprocal finite.
  const float scale = fmaxf(__fdiv_rn(largest, 448.0f), FLT_MIN), reciprocal = __frcp_rn(scale);
  __nv_fp8x2_storage_t pairs[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair{values[2 * i] * reciprocal, values[2 * i + 1] * reciprocal};
    pairs[i] = __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3);
  }
  Quantised result{{}, scale};
  memcpy(&result.values, pairs, sizeof(pairs));
  return result;
}

template <Type kType, typename Bits>
__device__ void dequantise(const Quantised& quantised, Bits& bits) {
  using Part = Vector<kType, 16>;
  __nv_fp8x2_storage_t pairs[4];
  memcpy(pairs, &quantised.values, sizeof(pairs));
  Part parts[8 / Part::kSize];
#pragma unroll
  for (int i = 0; i < 8; i += 2) {
    const float2 pair = __half22float2(__nv_cvt_fp8x2_to_halfraw2(pairs[i / 2], __NV_E4M3));
    parts[i / Part::kSize].values[i % Part::kSize] = pair.x * quantised.scale;
    parts[i / Part::kSize].values[i % Part::kSize + 1] = pair.y * quantised.scale;
  }
  uint4 words[8 / Part::kSize];
#pragma unroll
  for (int i = 0; i < 8 / Part::kSize; ++i) words[i] = parts[i].pack();
  memcpy(&bits, words, sizeof(words));
}

}  // namespace hybrid_ep
