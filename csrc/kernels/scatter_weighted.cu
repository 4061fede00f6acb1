// The backward pass of a weighted combine: reads each token's gradient once, and makes both the
// rows' and the weights' gradients from it.
#include "device/mover.cuh"

namespace hybrid_ep {
namespace {

constexpr int kThreads = 512;
constexpr int kWords = 6;

// A warp for each item, so that a dot product is summed in one fixed order.
template <Type kType, int kBytes>
__global__ void __launch_bounds__(kThreads, 1)
    scatter_weighted_kernel(const WeightedScatterParams params) {
  using Values = Vector<kType, kBytes>;
  using Part = Chunk<kBytes, kWords>;
  const ScatterParams& p = params.scatter;
  if (poison_if_failed(p.guard)) return;
  const Weights& dots = params.dots;
  const int dot_bytes = dots.type == kFloat64 ? 8 : dots.type == kFloat32 ? 4 : 2;
  zero_padding<kBytes>(p, static_cast<char*>(dots.data), dot_bytes);

  for (int index = grid_warp_id(); index < p.table.count; index += grid_warps()) {
    const Item item = load_item(p.table, index);
    for (int first = 0; first < item.count; first += 32) {
      // Lane i keeps the i-th row's index, weight and dot product.
      const int my_row = load_entry(p.table, item, first + lane_id());
      const float my_weight = load_weight(params.weights, my_row);
      float my_dot = 0;
      for (int offset = 0; offset < p.row_bytes; offset += Part::kMaxBytes) {
        const int bytes = p.row_bytes - offset;
        Part token;
        token.load(p.from.of(item) + offset, bytes);
        for (int i = 0; i < min(32, item.count - first); ++i) {
          const int row = __shfl_sync(kAllLanes, my_row, i);
          const float weight = __shfl_sync(kAllLanes, my_weight, i);
          Part part;
          part.load(params.rows.row(row) + offset, dots.data ? bytes : 0);
          float dot = 0;
#pragma unroll
          for (int word = 0; word < kWords; ++word) {
            Values gradient = Values::unpack(token.words[word]);
            const Values saved = Values::unpack(part.words[word]);
#pragma unroll
            for (int k = 0; k < Values::kSize; ++k) {
              dot = fmaf(gradient.values[k], saved.values[k], dot);
              gradient.values[k] *= weight;
            }
            part.words[word] = gradient.pack();
          }
          part.store(p.out.row(row) + offset, bytes);
          dot = warp_sum(dot);
          if (i == lane_id()) my_dot += dot;
        }
      }
      if (dots.data && my_row >= 0) store_weight(dots, my_row, my_dot);
    }
  }
}

template <Type kType, int kBytes>
struct Family {
  static Kernel<WeightedScatterParams> kernel() { return scatter_weighted_kernel<kType, kBytes>; }
};

}  // namespace

void scatter_rows_weighted(const WeightedScatterParams& params, const Launcher& launcher) {
  const ScatterParams& p = params.scatter;
  const int alignment =
      common_alignment(p.row_bytes, {p.from.local, p.from.windows, p.out, params.rows});
  launcher.launch(select_kernel<Family>(params.type, alignment), params,
                  int64_t{p.table.count} + p.padding.count, kThreads);
}

void load_scatter_weighted(const Launcher& launcher) { load_kernels<Family>(launcher); }

}  // namespace hybrid_ep
