// FP8 (e4m3) quantisation, eight values to a lane. hybrid_ep/_cpu/fp8.py gives the same bits.
#pragma once

#include <cuda_fp8.h>

#include <cfloat>

#include "device/vector.cuh"
#include "device/warp.cuh"

namespace hybrid_ep {

constexpr int kWarpValues = 32 * 8;
constexpr int kBlockLanes = kBlockValues / 8;
constexpr int kQuarterLanes = kBlockLanes / 4;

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

// The e8m0 of `largest / 448`, rounded up, from the bits of a finite fp32 magnitude. 448 is
// 1.75 * 2^8, and the sum carries into the exponent just when the significand is over 1.75.
__host__ __device__ constexpr int scale_exponent(int largest) {
  const int exponent = ((largest + 0x1fffff) >> 23) - 8;
  return exponent > 0 ? exponent : 0;
}

// The fp32 bits of an e8m0. The least, 2^-127, is a subnormal.
__host__ __device__ constexpr int e8m0_bits(int exponent) {
  return exponent << 23 > 1 << 22 ? exponent << 23 : 1 << 22;
}

static_assert(e8m0_bits(scale_exponent(0x43e00000)) == 0x3f800000, "448 has a scale of 1");
static_assert(e8m0_bits(scale_exponent(0x43e00001)) == 0x40000000, "and the next value, of 2");
static_assert(e8m0_bits(scale_exponent(0)) == 0x00400000, "zero has 2^-127");
static_assert(e8m0_bits(scale_exponent(0x7f7fffff)) == 0x7b800000, "FLT_MAX has 2^120");

// A block's scales travel as one word: an fp32 or, if they are powers of two, an e8m0 for each
// quarter of the block. So one kernel serves MXFP8 and the blockwise recipe, whose four are equal.
template <bool kPowers>
using ScaleWord = std::conditional_t<kPowers, uint32_t, float>;

template <bool kPowers>
struct Scaling {
  ScaleWord<kPowers> word;
  float reciprocal;  // of this lane's scale
};

// The place in a word of the e8m0 for this lane's values.
__device__ inline int own_shift() { return lane_id() % kBlockLanes / kQuarterLanes * 8; }
__device__ inline int own_exponent(uint32_t word) { return word >> own_shift() & 0xff; }

// The largest in each run of so many lanes.
template <int kLanes>
__device__ float largest_of(float largest) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, distance));
  }
  return largest;
}

// A whole warp calls this, with the largest magnitude of each lane.
template <bool kPowers>
__device__ Scaling<kPowers> choose_scaling(float largest, Recipe recipe);

template <>
__device__ inline Scaling<false> choose_scaling(float largest, Recipe) {
  // The floor keeps the reciprocal finite.
  const float scale = fmaxf(__fdiv_rn(largest_of<kBlockLanes>(largest), 448.0f), FLT_MIN);
  return {scale, __frcp_rn(scale)};
}

template <>
__device__ inline Scaling<true> choose_scaling(float largest, Recipe recipe) {
  const uint32_t exponent = scale_exponent(__float_as_int(largest_of<kQuarterLanes>(largest)));
  uint32_t word = exponent * (recipe == kMxfp8 ? 1u << own_shift() : 0x01010101u);
#pragma unroll
  for (int distance = kQuarterLanes; distance < kBlockLanes; distance *= 2) {
    const uint32_t other = __shfl_xor_sync(kAllLanes, word, distance);
    word = recipe == kMxfp8 ? word | other : max(word, other);
  }
  // No exponent is over 247, so the reciprocal is a normal number.
  return {word, __int_as_float((254 - own_exponent(word)) << 23)};
}

// One lane's eight values of a block, and the block's scales.
template <bool kPowers>
struct Quantised {
  uint2 values;
  ScaleWord<kPowers> scales;
};

// A whole warp quantises two blocks. `bits` are this lane's eight values of kType. kPowers is
// `scales_are_powers(recipe)`.
template <Type kType, bool kPowers, typename Bits>
__device__ Quantised<kPowers> quantise(const Bits& bits, Recipe recipe) {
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
  const auto [word, reciprocal] = choose_scaling<kPowers>(largest, recipe);
  __nv_fp8x2_storage_t pairs[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair{values[2 * i] * reciprocal, values[2 * i + 1] * reciprocal};
    pairs[i] = __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3);
  }
  Quantised<kPowers> result{{}, word};
  memcpy(&result.values, pairs, sizeof(pairs));
  return result;
}

__device__ inline float restore(float value, float scale) { return value * scale; }

// With a power of two for its scale, a value is restored exactly, unless it was among its type's
// largest and has been rounded up past them. Rounding toward zero keeps that one finite.
__device__ inline float restore(float value, uint32_t exponents) {
  return __fmul_rz(value, __int_as_float(e8m0_bits(own_exponent(exponents))));
}

template <Type kType, bool kPowers, typename Bits>
__device__ void dequantise(const Quantised<kPowers>& quantised, Bits& bits) {
  using Part = Vector<kType, 16>;
  __nv_fp8x2_storage_t pairs[4];
  memcpy(pairs, &quantised.values, sizeof(pairs));
  Part parts[8 / Part::kSize];
#pragma unroll
  for (int i = 0; i < 8; i += 2) {
    const float2 pair = __half22float2(__nv_cvt_fp8x2_to_halfraw2(pairs[i / 2], __NV_E4M3));
    parts[i / Part::kSize].values[i % Part::kSize] = restore(pair.x, quantised.scales);
    parts[i / Part::kSize].values[i % Part::kSize + 1] = restore(pair.y, quantised.scales);
  }
  uint4 words[8 / Part::kSize];
#pragma unroll
  for (int i = 0; i < 8 / Part::kSize; ++i) {
    words[i] = kPowers ? parts[i].pack_toward_zero() : parts[i].pack();
  }
  memcpy(&bits, words, sizeof(words));
}

}  // namespace hybrid_ep
