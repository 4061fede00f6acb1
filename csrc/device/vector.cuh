// A row's elements, several to one memory access, to and from fp32.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "kernels/movers.h"

namespace hybrid_ep {

// The built-in type that moves this many bytes in one access.
template <int kBytes>
using Word = std::conditional_t<
    kBytes == 16, uint4,
    std::conditional_t<kBytes == 8, uint2,
                       std::conditional_t<kBytes == 4, uint32_t,
                                          std::conditional_t<kBytes == 2, uint16_t, uint8_t>>>>;

template <Type kType, int kBytes>
struct Vector {
  static constexpr int kSize = kBytes / (kType == kFloat32 ? 4 : 2);
  static constexpr int kParts = (kBytes + 3) / 4;
  float values[kSize];

  __device__ static Vector unpack(Word<kBytes> word) {
    uint32_t parts[kParts] = {};
    memcpy(parts, &word, kBytes);
    Vector vector;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if constexpr (kType == kFloat32) {
        vector.values[i] = __uint_as_float(parts[i]);
      } else if constexpr (kType == kBfloat16) {
        vector.values[i] = __uint_as_float(i % 2 ? parts[i / 2] & 0xffff0000u : parts[i / 2] << 16);
      } else {
        vector.values[i] = __half2float(__ushort_as_half(parts[i / 2] >> (i % 2 * 16)));
      }
    }
    return vector;
  }

  __device__ Word<kBytes> pack() const {
    uint32_t parts[kParts];
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      if constexpr (kType == kFloat32) {
        parts[i] = __float_as_uint(values[i]);
      } else if constexpr (kType == kBfloat16) {
        const __nv_bfloat162 pair =
            __floats2bfloat162_rn(values[2 * i], values[(2 * i + 1) % kSize]);
        memcpy(&parts[i], &pair, 4);
      } else {
        const __half2 pair = __floats2half2_rn(values[2 * i], values[(2 * i + 1) % kSize]);
        memcpy(&parts[i], &pair, 4);
      }
    }
    Word<kBytes> word;
    memcpy(&word, parts, kBytes);
    return word;
  }

  // For results of arithmetic, whose NaN is a quiet one and so survives the loss of its low bits.
  __device__ Word<kBytes> pack_toward_zero() const {
    if constexpr (kType == kFloat32) {
      return pack();
    } else {
      uint32_t parts[kParts];
#pragma unroll
      for (int i = 0; i < kParts; ++i) {
        const float low = values[2 * i], high = values[(2 * i + 1) % kSize];
        if constexpr (kType == kBfloat16) {
          parts[i] = __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
        } else {
          const __half2 pair = __halves2half2(__float2half_rz(low), __float2half_rz(high));
          memcpy(&parts[i], &pair, 4);
        }
      }
      Word<kBytes> word;
      memcpy(&word, parts, kBytes);
      return word;
    }
  }

  __device__ void add(Word<kBytes> word, float weight) {
    const Vector addend = unpack(word);
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] = fmaf(addend.values[i], weight, values[i]);
  }
};

// A weight as it lies in memory. Converting it only when it is used lets the load run ahead.
struct RawWeight {
  uint64_t bits = 0;

  RawWeight() = default;

  __device__ RawWeight(const Weights& weights, int row) {
    if (!weights.data || row < 0) return;
    if (weights.type == kFloat32) {
      bits = static_cast<const uint32_t*>(weights.data)[row];
    } else if (weights.type == kFloat64) {
      bits = static_cast<const uint64_t*>(weights.data)[row];
    } else {
      bits = static_cast<const uint16_t*>(weights.data)[row];
    }
  }

  // Returns 1 for a slot, and where there are no weights.
  __device__ float value(const Weights& weights, int row) const {
    if (!weights.data || row < 0) return 1.0f;
    if (weights.type == kFloat32) return __uint_as_float(bits);
    if (weights.type == kFloat64) return static_cast<float>(__longlong_as_double(bits));
    if (weights.type == kBfloat16) return __uint_as_float(bits << 16);
    return __half2float(__ushort_as_half(bits));
  }
};

__device__ inline float load_weight(const Weights& weights, int row) {
  return RawWeight(weights, row).value(weights, row);
}

__device__ inline void store_weight(const Weights& weights, int row, float value) {
  switch (weights.type) {
    case kBfloat16:
      static_cast<__nv_bfloat16*>(weights.data)[row] = __float2bfloat16(value);
      break;
    case kFloat16:
      static_cast<__half*>(weights.data)[row] = __float2half(value);
      break;
    case kFloat32:
      static_cast<float*>(weights.data)[row] = value;
      break;
    case kFloat64:
      static_cast<double*>(weights.data)[row] = value;
      break;
  }
}

// The widest access that the kernels which compute have, for rows of a type and an alignment.
inline int access_bytes(Type type, int alignment) {
  return alignment == 16 ? 16 : alignment >= 4 || type == kFloat32 ? 4 : 2;
}

// Picks `Family<type, access_bytes>::kernel()`.
template <template <Type, int> class Family>
auto select_kernel(Type type, int alignment) {
  const int bytes = access_bytes(type, alignment);
  if (type == kFloat32) {
    return bytes == 16 ? Family<kFloat32, 16>::kernel() : Family<kFloat32, 4>::kernel();
  }
  if (type == kFloat16) {
    if (bytes == 16) return Family<kFloat16, 16>::kernel();
    return bytes == 4 ? Family<kFloat16, 4>::kernel() : Family<kFloat16, 2>::kernel();
  }
  if (bytes == 16) return Family<kBfloat16, 16>::kernel();
  return bytes == 4 ? Family<kBfloat16, 4>::kernel() : Family<kBfloat16, 2>::kernel();
}

template <template <Type, int> class Family>
void load_kernels(const Launcher& launcher) {
  for (Type type : {kBfloat16, kFloat16, kFloat32}) {
    for (int alignment : {2, 4, 16}) launcher.load(select_kernel<Family>(type, alignment));
  }
}

}  // namespace hybrid_ep
