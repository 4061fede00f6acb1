// Copies one row to many through e4m3. A token is quantised where it is first read: on its way to
// the window or, if it is this rank's own, in the pull. So its rows are the same on every rank.
#include "device/fp8_pieces.cuh"

namespace hybrid_ep {
namespace {

using namespace fp8_pieces;

struct Params {
  Fp8ScatterParams fp8;
  Pieces pieces;
  Division division;
};

template <Type kType, bool kPowers, bool kDequantises, bool kAligned>
__global__ void __launch_bounds__(kMaxWorkers * 32 + 32, 1)
    scatter_fp8_kernel(const __grid_constant__ Params params) {
  using Held = QuantisedPiece<kType, kPowers, kAligned>;
  extern __shared__ __align__(16) char shared[];
  __shared__ Schedule schedule;
  const ScatterParams& p = params.fp8.scatter;
  wait_for_previous_kernel();
  Worker worker(p.mover, schedule, params.division, warp_id());
  if (!begin_mover(p.mover, schedule, params.division)) return;

  const auto item_of = [&](int side, uint32_t unit) {
    return schedule.item(p.mover, side, params.pieces.item(unit));
  };
  PieceStream stream(params.fp8, params.pieces,
                     reinterpret_cast<Stage*>(shared) + warp_id() * kStages);
  // Writes and reads share one loop: a second copy of the quantiser overflows the instruction
  // cache. A write is done at once, since the warp must not hold one while it waits for a read.
  for (Job job{};; ++job.unit) {
    if ((job.unit & (params.division.batch - 1)) == 0) worker.begin(job = worker.draw());
    const Side side = static_cast<Side>(job.side);
    if (side == kReads && !stream.push(job.unit, item_of(kReads, job.unit))) continue;
    const Stage* const stage = side == kReads ? &stream.front() : nullptr;
    const Item item = stage ? stage->item : item_of(kWrites, job.unit);
    if (item.index < 0 && stage) break;
    if (item.index < 0) continue;
    const int row = !stage                   ? load_entry(p.mover.tables[kWrites], item, lane_id())
                    : lane_id() < item.count ? stage->rows[lane_id()]
                                             : kNoSource;
    Held piece(params.pieces, stage ? stage->unit : job.unit);
    if (stage && stream.brings(item)) {
      piece.read(*stage);
    } else {
      piece.quantise_from(p.from.of(item), params.fp8.recipe);
    }
    if (kDequantises && side == kReads) {
      piece.template scatter</*kDequantises=*/true>(p, kReads, item, row);
    } else {
      piece.template scatter</*kDequantises=*/false>(p, side, item, row);
    }
  }
  zero_padding<EightValues<kDequantises ? Held::kValueBytes : 1, kAligned>::kAccess>(p, schedule);
  schedule.finish();
}

template <Type kType, bool kPowers, bool kAligned>
struct Family {
  static Kernel<Params> kernel(bool dequantises) {
    return dequantises ? scatter_fp8_kernel<kType, kPowers, true, kAligned>
                       : scatter_fp8_kernel<kType, kPowers, false, kAligned>;
  }
};

}  // namespace

void scatter_rows_fp8_vectorized(const Fp8ScatterParams& params, const Launcher& launcher) {
  const ScatterParams& p = params.scatter;
  const Shape shape(params, launcher);
  const int64_t units = p.mover.most_items() * shape.pieces.count;
  const int batch = choose_batch(units, shape.workers * launcher.sms, 4);
  const auto kernel = kernel_for<Family>(params.type, scales_are_powers(params.recipe),
                                         shape.aligned, params.dequantises);
  launcher.launch_early(kernel,
                        Params{params, shape.pieces, {shape.pieces.count, batch, shape.workers}},
                        units + p.padding.count, shape.threads(), shape.shared_bytes());
}

void load_scatter_fp8_vectorized(const Launcher& launcher) {
  for (bool dequantises : {false, true}) load_family<Family>(launcher, dequantises);
}

}  // namespace hybrid_ep
