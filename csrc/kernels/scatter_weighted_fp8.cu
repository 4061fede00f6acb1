// The backward pass of a weighted combine, with the tokens' gradients as FP8. It moves them as
// scatter_fp8_vectorized.cu does, and makes both of scatter_weighted.cu's results from each piece
// while that is in registers.
#include "device/fp8_pieces.cuh"

namespace hybrid_ep {
namespace {

using namespace fp8_pieces;

struct Params {
  WeightedFp8ScatterParams weighted;
  Pieces pieces;
  Division division;
};

// A whole warp writes the piece, times the row's weight, to each lane's row. Returns the dot
// product of the piece with this lane's saved row.
template <Type kType, bool kPowers, bool kAligned>
__device__ float scatter_weighted(const WeightedFp8ScatterParams& params,
                                  const QuantisedPiece<kType, kPowers, kAligned>& piece,
                                  int my_row) {
  using Held = QuantisedPiece<kType, kPowers, kAligned>;
  using Eight = EightValues<Held::kValueBytes, kAligned>;
  using Part = Vector<kType, 16>;
  constexpr int kWords = 8 / Part::kSize;
  float my_dot = 0;
  for (uint32_t left = __ballot_sync(kAllLanes, my_row != kNoSource); left; left &= left - 1) {
    const int owner = __ffs(left) - 1, row = __shfl_sync(kAllLanes, my_row, owner);
    // The weight and the saved row are in flight together.
    const RawWeight raw(params.weights, row);
    Eight values[Held::kVectors];
#pragma unroll
    for (int i = 0; i < Held::kVectors; ++i) {
      values[i].load(params.rows.row(row), piece.mine(i), params.dots.data ? piece.end : 0);
    }
    const float weight = raw.value(params.weights, row);
    float dot = 0;
#pragma unroll
    for (int i = 0; i < Held::kVectors; ++i) {
      // Past the piece's end, a stage or a window holds anything, NaN included.
      if (piece.mine(i) >= piece.end) continue;
      // Restored again for each row: beside a saved row, registers hold the piece only as FP8.
      uint4 restored[kWords], words[kWords];
      dequantise<kType>(piece.parts[i], restored);
      memcpy(words, &values[i], sizeof(words));
#pragma unroll
      for (int word = 0; word < kWords; ++word) {
        Part gradient = Part::unpack(restored[word]);
        const Part saved = Part::unpack(words[word]);
#pragma unroll
        for (int k = 0; k < Part::kSize; ++k) {
          if (kAligned || piece.mine(i) + word * Part::kSize + k < piece.end) {
            dot = fmaf(gradient.values[k], saved.values[k], dot);
          }
          gradient.values[k] *= weight;
        }
        words[word] = gradient.pack();
      }
      memcpy(&values[i], words, sizeof(words));
      values[i].store(params.fp8.scatter.out[kReads].row(row), piece.mine(i), piece.end);
    }
    dot = warp_sum(dot);
    if (lane_id() == owner) my_dot = dot;
  }
  return my_dot;
}

// A job is a whole item, so that a dot product is summed in one fixed order.
template <Type kType, bool kPowers, bool kAligned>
__global__ void __launch_bounds__(kMaxWorkers * 32 + 32, 1)
    scatter_weighted_fp8_kernel(const __grid_constant__ Params all) {
  using Held = QuantisedPiece<kType, kPowers, kAligned>;
  extern __shared__ __align__(16) char shared[];
  __shared__ Schedule schedule;
  const auto& [params, pieces, division] = all;
  const ScatterParams& p = params.fp8.scatter;
  const Weights& dots = params.dots;
  wait_for_previous_kernel();
  Worker worker(p.mover, schedule, division, warp_id());
  if (!begin_mover(p.mover, schedule, division)) return;

  PieceStream stream(params.fp8, pieces, reinterpret_cast<Stage*>(shared) + warp_id() * kStages);
  Job job{};
  Item rest{};       // the job's item, less the rows whose pieces have all been taken
  float my_dot = 0;  // of this lane's row, over the pieces so far
  // Writes and reads share one loop, and a write is done at once, as in the unweighted kernel.
  for (int next = 0;;) {
    if (next == 0 && rest.count <= 0) {
      worker.begin(job = worker.draw());
      rest = schedule.item(p.mover, job.side, job.unit);
    }
    // A lane keeps one row's dot product, so the token is taken again for each 32 rows.
    const Item taken{rest.first, min(rest.count, 32), rest.local_rank, rest.index};
    const int number = next;
    if (++next == pieces.count) next = 0, rest.first += 32, rest.count -= 32;

    if (job.side == kReads && !stream.push(number, taken)) continue;
    const Stage* const stage = job.side == kReads ? &stream.front() : nullptr;
    const Item item = stage ? stage->item : taken;
    // A job has only one unit, so none but the end is past its table, and that is a read.
    if (item.index < 0) break;
    const int row = !stage                   ? load_entry(p.mover.tables[kWrites], item, lane_id())
                    : lane_id() < item.count ? stage->rows[lane_id()]
                                             : kNoSource;
    Held piece(pieces, stage ? stage->unit : number);
    if (stage && stream.brings(item)) {
      piece.read(*stage);
    } else {
      piece.quantise_from(p.from.of(item), params.fp8.recipe);
    }
    if (!stage) {
      piece.template scatter</*kDequantises=*/false>(p, kWrites, item, row);
      continue;
    }
    my_dot = (piece.first ? my_dot : 0) + scatter_weighted(params, piece, row);
    if (piece.end == params.fp8.hidden && dots.data && row != kNoSource) {
      store_weight(dots, row, my_dot);
    }
  }
  constexpr int kAccess = EightValues<Held::kValueBytes, kAligned>::kAccess;
  zero_padding<kAccess>(p, schedule, static_cast<char*>(dots.data), dots.bytes());
  schedule.finish();
}

template <Type kType, bool kPowers, bool kAligned>
struct Family {
  static Kernel<Params> kernel() { return scatter_weighted_fp8_kernel<kType, kPowers, kAligned>; }
};

}  // namespace

void scatter_rows_weighted_fp8(const WeightedFp8ScatterParams& params, const Launcher& launcher) {
  const Fp8ScatterParams& fp8 = params.fp8;
  const Shape shape(fp8, launcher, params.rows);
  launcher.launch_early(kernel_for<Family>(fp8.type, scales_are_powers(fp8.recipe), shape.aligned),
                        Params{params, shape.pieces, {1, 1, shape.workers}},
                        fp8.scatter.mover.most_items() + fp8.scatter.padding.count, shape.threads(),
                        shape.shared_bytes());
}

void load_scatter_weighted_fp8(const Launcher& launcher) { load_family<Family>(launcher); }

}  // namespace hybrid_ep
