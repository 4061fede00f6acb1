// Sums many rows to one with TMA loads. A block has several pipelines. In each, a producer warp
// loads the sources into a ring of stages, and consumer warps add them up in registers and write
// the sums.
#include "device/mover.cuh"

namespace hybrid_ep {
namespace {

constexpr int kMaxWorkers = 15;
constexpr int kMaxConsumers = 4;  // consumer warps of one pipeline
constexpr int kMaxWords = 8;      // of 16 bytes, that one thread adds of a piece
constexpr int kWarpWordBytes = 32 * 16;
constexpr int kMaxStages = 128;  // of the whole block
constexpr int kStagesBytes = 4096;

struct Params {
  SumParams sum;
  Pieces pieces;
  Division division;  // a queue for each pipeline; a sub-warp for each unit of a job
  int consumers;
  int words;
  int stages;       // of one pipeline
  int stage_bytes;  // what the consumers read, which may be more than a piece
};

#if HYBRID_EP_HAS_TMA

// What the producer tells the consumers about a stage.
struct StageHeader {
  char* out;  // where the sum goes, on its last source, or anything to end a phase; else null
  float weight;
  int16_t words;  // the piece's size, in words of 16 bytes
  int8_t loaded;  // false if the stage only ends a sum, or a phase
  int8_t phase;   // if it ends a phase, the next one; else 0
};

struct alignas(16) Stage {
  StageHeader header;
  uint64_t full;
  uint64_t empty;
};
static_assert(sizeof(StageHeader) == 16 && sizeof(Stage) * kMaxStages <= kStagesBytes);

// One warp's current stage in its pipeline's ring, as addresses in shared memory.
struct Ring {
  uint32_t stages;
  uint32_t pieces;
  int stage_bytes;
  int size;
  int index = 0;
  uint32_t parity = 0;

  __device__ uint32_t stage() const { return stages + index * sizeof(Stage); }
  __device__ uint32_t piece() const { return pieces + index * stage_bytes; }
  __device__ SharedBarrier full() const { return {stage() + uint32_t{offsetof(Stage, full)}}; }
  __device__ SharedBarrier empty() const { return {stage() + uint32_t{offsetof(Stage, empty)}}; }

  __device__ void write(StageHeader header) const {
    uint4 word;
    memcpy(&word, &header, sizeof(header));
    store_shared(stage(), word);
  }

  __device__ StageHeader read() const {
    const uint4 word = load_shared(stage());
    StageHeader header;
    memcpy(&header, &word, sizeof(header));
    return header;
  }

  __device__ void advance() {
    if (++index == size) index = 0, parity ^= 1;
  }
};

// A job, with what has been looked up of it so far.
struct Lookup {
  Job job;
  Item item;
};

__device__ void load_sources(const Params& params, const Schedule& schedule, Worker& worker,
                             Ring ring) {
  const SumParams& p = params.sum;
  const Pieces& pieces = params.pieces;
  const int subwarp_size = 32 >> (__ffs(params.division.batch) - 1);
  const int subwarp = lane_id() / subwarp_size, subwarp_lane = lane_id() % subwarp_size;
  const uint32_t subwarp_lanes = kAllLanes >> (32 - subwarp_size) << (lane_id() - subwarp_lane);
  const auto draw = [&] {
    const Job job = worker.draw();
    return Lookup{job, schedule.item(p.mover, job.side, pieces.item(job.unit + subwarp))};
  };
  const auto source_of = [&](const Lookup& of, int first = 0) {
    return load_entry(p.mover.tables[of.job.side], of.item, first + subwarp_lane);
  };
  // An item leads to its sources, and a source to its weight. Each lookup runs one job further
  // ahead than the one that needs it, so the loop never waits for a chain of dependent loads. For a
  // short list, that would only delay the first job.
  const bool looks_ahead = !schedule.is_short(params.division);
  Lookup now = draw(), next{}, next2{}, next3{};
  int source = source_of(now), source1 = kNoSource, source2 = kNoSource;
  if (looks_ahead) next = draw(), next2 = draw(), source1 = source_of(next);
  RawWeight raw_weight(p.weights, source);

  // The consumers make the stores, so they too must pass the phase, before the producer may wait.
  const auto end_phase = [&](bool) {
    if (lane_id() == 0) {
      ring.empty().wait(ring.parity ^ 1);
      ring.write({reinterpret_cast<char*>(1), 0, 0, false, static_cast<int8_t>(now.job.phase)});
      ring.full().arrive();
    }
    __syncwarp();
    ring.advance();
  };
  while (worker.begin(now.job, end_phase)) {
    const Item& item = now.item;
    if (looks_ahead) next3 = draw(), source2 = source_of(next2);
    const RawWeight raw_weight1(p.weights, source1);
    const uint32_t unit = now.job.unit + subwarp;
    const int offset = pieces.offset(unit), bytes = pieces.bytes(unit);
    char* const out = p.to.of(item) + offset;

    // An item that may have more sources than a sub-warp has lanes is a job of its own.
    for (int first = 0;;) {
      const bool last_batch = first + 32 >= item.count;
      const float weight = raw_weight.value(p.weights, source);
      const char* const from = source_address(p, source) + offset;
      const bool live = source != kNoSource;
      // With no source at all, one empty stage is still sent, since it may have a sum to end.
      const bool is_empty = !(__ballot_sync(kAllLanes, live) & subwarp_lanes);
      const bool issues = live || (is_empty && subwarp_lane == 0 && item.index >= 0);
      const uint32_t issuing_lanes = __ballot_sync(kAllLanes, issues);
      const int turns = __popc(issuing_lanes);
      const int my_turn = issues ? __popc(issuing_lanes & lanes_below()) : -1;
      const bool ends_sum = last_batch && (issuing_lanes & subwarp_lanes) >> lane_id() == 1;
      const StageHeader header{ends_sum ? out : nullptr, weight, static_cast<int16_t>(bytes / 16),
                               live, 0};
      for (int turn = 0; turn < turns; ++turn, ring.advance()) {
        if (turn == my_turn) {
          ring.empty().wait(ring.parity ^ 1);
          ring.write(header);
          if (live) {
            tma_load(ring.piece(), from, bytes, ring.full());
          } else {
            ring.full().arrive();
          }
        }
        // No lane may get a whole pass of the ring ahead: a parity cannot tell passes apart.
        __syncwarp();
      }
      if (last_batch) break;
      first += 32;
      source = source_of(now, first);
      raw_weight = RawWeight(p.weights, source);
    }
    if (looks_ahead) {
      now = next, next = next2, next2 = next3;
      source = source1, source1 = source2;
      raw_weight = raw_weight1;
    } else {
      now = draw(), source = source_of(now);
      raw_weight = RawWeight(p.weights, source);
    }
  }
}

// The count of words is a constant because tests and branches in this loop, not memory, would
// otherwise set the speed of an SM.
template <Type kType, int kWords>
__device__ void add_sources(Schedule& schedule, Ring ring, int consumer) {
  const int first_word = consumer * kWords * 32 + lane_id();
  ring.pieces += first_word * 16;
  for (int phase = 0; phase < kEndPhase;) {
    Vector<kType, 16> sums[kWords] = {};
    StageHeader header;
    do {
      ring.full().wait(ring.parity);
      header = ring.read();
      // A word past the piece's end holds anything, but its sum is never stored.
      uint4 words[kWords];
#pragma unroll
      for (int i = 0; i < kWords; ++i) words[i] = load_shared(ring.piece() + i * kWarpWordBytes);
      // Orders these reads before the TMA load that will overwrite the stage.
      fence_shared_proxy();
      // Every lane arrives, because racecheck does not accept one lane's arrival for its warp.
      ring.empty().arrive();
      // Adds only after releasing the stage: with few SMs, the stages' turnover sets the speed.
      if (header.loaded) {
#pragma unroll
        for (int i = 0; i < kWords; ++i) sums[i].add(words[i], header.weight);
      }
      ring.advance();
    } while (!header.out);
    if (header.phase) {
      schedule.pass(phase, header.phase);
      phase = header.phase;
      continue;
    }
    uint4* const out = reinterpret_cast<uint4*>(header.out) + first_word;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if (first_word + i * 32 < header.words) store_global(out + i * 32, sums[i].pack());
    }
  }
}

#endif

template <Type kType>
__global__ void __launch_bounds__(kMaxWorkers * 32 + 32, 1)
    sum_tma_kernel(const __grid_constant__ Params params) {
#if HYBRID_EP_HAS_TMA
  extern __shared__ __align__(128) char pieces[];
  __shared__ Stage stages[kMaxStages];
  __shared__ Schedule schedule;
  const Mover& m = params.sum.mover;
  const int pipelines = params.division.queues;
  Ring all{shared_address(stages), shared_address(pieces), params.stage_bytes,
           pipelines * params.stages};
#pragma unroll 1
  for (all.index = warp_id(); lane_id() == 0 && all.index < all.size;
       all.index += blockDim.x / 32) {
    all.full().init(1);
    all.empty().init(params.consumers * 32);
  }
  // Orders the mbarriers' set-up before the TMA copies.
  fence_shared_proxy();
  wait_for_previous_kernel();
  // Orders the ordinary writes of earlier kernels before the TMA copies.
  fence_global_proxy();

  // The consumer warps come first, so that they fall evenly on the SM's four schedulers.
  const int producer = warp_id() - pipelines * params.consumers;
  Worker worker(m, schedule, params.division, producer);
  if (!begin_mover(m, schedule, params.division)) return;
  all.index = (producer < 0 ? warp_id() / params.consumers : producer) * params.stages;
  const Ring ring{all.stage(), all.piece(), params.stage_bytes, params.stages};
  const int consumer = warp_id() % params.consumers;
  if (producer >= 0) {
    load_sources(params, schedule, worker, ring);
  } else if (params.words == 2) {
    add_sources<kType, 2>(schedule, ring, consumer);
  } else if (params.words == 4) {
    add_sources<kType, 4>(schedule, ring, consumer);
  } else if (params.words == 6) {
    add_sources<kType, 6>(schedule, ring, consumer);
  } else if (params.words == 7) {
    add_sources<kType, 7>(schedule, ring, consumer);
  } else {
    add_sources<kType, kMaxWords>(schedule, ring, consumer);
  }
  schedule.finish();
#endif
}

Kernel<Params> kernel_for(Type type) {
  if (type == kFloat32) return sum_tma_kernel<kFloat32>;
  return type == kFloat16 ? sum_tma_kernel<kFloat16> : sum_tma_kernel<kBfloat16>;
}

}  // namespace

void sum_rows_tma(const SumParams& p, const Launcher& launcher) {
  const Pieces pieces(p.row_bytes, kMaxConsumers * kMaxWords * kWarpWordBytes, 128);
  const int fewest = ceil_div(pieces.piece_bytes, kMaxWords * kWarpWordBytes);
  const int pipelines = kMaxWorkers / (fewest + 1), consumers = kMaxWorkers / pipelines - 1;
  const int needed = ceil_div(pieces.piece_bytes, consumers * kWarpWordBytes);
  const int words = needed == 7 ? 7 : round_up(needed, 2);
  const int stage_bytes = consumers * words * kWarpWordBytes;
  // The rings take all of the shared memory, to hide a peer's latency: see scatter_rows_tma.
  const int fitting = (launcher.shared_bytes - kStagesBytes - kScheduleBytes) / stage_bytes;
  const int stages = std::min(fitting, kMaxStages) / pipelines;
  // A producer's lookups take as long as a few loads, so it makes several items' at once.
  const int64_t units = p.mover.most_items() * pieces.count;
  const int batch = choose_batch(units, pipelines * launcher.sms, 32 / std::max(1, p.most_sources));
  launcher.launch_early(
      kernel_for(p.type),
      Params{p, pieces, {pieces.count, batch, pipelines}, consumers, words, stages, stage_bytes},
      units, pipelines * (consumers + 1) * 32 + 32, pipelines * stages * stage_bytes);
}

void load_sum_tma(const Launcher& launcher) {
  for (Type type : {kBfloat16, kFloat16, kFloat32}) launcher.load(kernel_for(type));
}

}  // namespace hybrid_ep
