// Sums many rows to one with TMA loads. A block has several pipelines. In each, a producer warp
// loads the sources into a ring of stages, and consumer warps add them up in registers and write
// the sums.
#include "device/mover.cuh"
#include "device/ptx.cuh"

namespace hybrid_ep {
namespace {

constexpr int kMaxWarps = 16;
constexpr int kMaxConsumers = 4;  // consumer warps of one pipeline
constexpr int kMaxWords = 8;      // of 16 bytes, that one thread adds of a chunk
constexpr int kWarpWordBytes = 32 * 16;
constexpr int kMaxStages = 128;  // of the whole block
constexpr int kStaticSharedBytes = 4096;

struct Params {
  SumParams sum;
  Chunking chunking;
  int pipelines;
  int consumers;
  int words;
  int stages;       // of one pipeline
  int stage_bytes;  // what the consumers read, which may be more than a chunk
};

#if HYBRID_EP_HAS_TMA

// What the producer tells the consumers about a stage.
struct StageHeader {
  char* out;  // where the sum goes, on its last source; else null
  float weight;
  int16_t words;   // the chunk's size, in words of 16 bytes
  int16_t loaded;  // false if the stage only ends a sum
};

struct alignas(16) Stage {
  StageHeader header;
  uint64_t full;
  uint64_t empty;
};
static_assert(sizeof(StageHeader) == 16 && sizeof(Stage) * kMaxStages <= kStaticSharedBytes);

// One warp's current stage in its pipeline's ring, as addresses in shared memory.
struct Ring {
  uint32_t stages;
  uint32_t chunks;
  int stage_bytes;
  int size;
  int index = 0;
  uint32_t parity = 0;

  __device__ uint32_t stage() const { return stages + index * sizeof(Stage); }
  __device__ uint32_t chunk() const { return chunks + index * stage_bytes; }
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

__device__ void load_sources(const Params& params, const Table& table, Ring ring, uint32_t unit,
                             uint32_t stride) {
  const SumParams& p = params.sum;
  const Chunking& chunking = params.chunking;
  const auto item_at = [&](int ahead) {
    return load_item(table, chunking.item(unit + ahead * stride));
  };
  // An item leads to its sources, and a source to its weight. Each lookup runs one unit further
  // ahead than the one that needs it, so the loop never waits for a chain of dependent loads.
  Item item = item_at(0), item1 = item_at(1), item2 = item_at(2);
  int source = load_entry(table, item, lane_id()), source1 = load_entry(table, item1, lane_id());
  RawWeight raw_weight(p.weights, source);

  for (; unit < chunking.units(table); unit += stride) {
    const Item item3 = item_at(3);
    const int source2 = load_entry(table, item2, lane_id());
    const RawWeight raw_weight1(p.weights, source1);
    const int offset = chunking.offset(unit), bytes = chunking.bytes(unit);
    char* const out = p.to.of(item) + offset;

    for (int first = 0;;) {
      const bool last_batch = first + 32 >= item.count;
      const float weight = raw_weight.value(p.weights, source);
      const char* const from = source_address(p, source) + offset;
      const uint32_t live = __ballot_sync(kAllLanes, source != kNoSource);
      // With no source at all, one empty stage is still sent, since it may have a sum to end.
      const uint32_t issuing_lanes = live ? live : 1;
      const int turns = __popc(issuing_lanes);
      const int my_turn =
          issuing_lanes >> lane_id() & 1 ? __popc(issuing_lanes & lanes_below()) : -1;
      const StageHeader header{last_batch && my_turn == turns - 1 ? out : nullptr, weight,
                               static_cast<int16_t>(bytes / 16), live != 0};
      for (int turn = 0; turn < turns; ++turn, ring.advance()) {
        if (turn == my_turn) {
          ring.empty().wait(ring.parity ^ 1);
          ring.write(header);
          if (live) {
            tma_load(ring.chunk(), from, bytes, ring.full());
          } else {
            ring.full().arrive();
          }
        }
        // No lane may get a whole pass of the ring ahead: a parity cannot tell passes apart.
        __syncwarp();
      }
      if (last_batch) break;
      first += 32;
      source = load_entry(table, item, first + lane_id());
      raw_weight = RawWeight(p.weights, source);
    }
    item = item1, item1 = item2, item2 = item3;
    source = source1, source1 = source2;
    raw_weight = raw_weight1;
  }
}

// The count of words is a constant because tests and branches in this loop, not memory, would
// otherwise set the speed of an SM.
template <Type kType, int kWords>
__device__ void add_sources(uint32_t units, Ring ring, uint32_t unit, uint32_t stride,
                            int consumer) {
  const int first_word = consumer * kWords * 32 + lane_id();
  ring.chunks += first_word * 16;
  for (; unit < units; unit += stride) {
    Vector<kType, 16> sums[kWords] = {};
    StageHeader header;
    do {
      ring.full().wait(ring.parity);
      header = ring.read();
      // A word past the chunk's end holds anything, but its sum is never stored.
      uint4 words[kWords];
#pragma unroll
      for (int i = 0; i < kWords; ++i) words[i] = load_shared(ring.chunk() + i * kWarpWordBytes);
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
    uint4* const out = reinterpret_cast<uint4*>(header.out) + first_word;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if (first_word + i * 32 < header.words) store_global(out + i * 32, sums[i].pack());
    }
  }
}

#endif

template <Type kType>
__global__ void __launch_bounds__(kMaxWarps * 32, 1) sum_tma_kernel(const Params params) {
#if HYBRID_EP_HAS_TMA
  extern __shared__ __align__(128) char chunks[];
  __shared__ Stage stages[kMaxStages];
  const SumParams& p = params.sum;
  const Ring all{shared_address(stages), shared_address(chunks), params.stage_bytes,
                 params.pipelines * params.stages, static_cast<int>(threadIdx.x)};
  if (all.index < all.size) {
    all.full().init(1);
    all.empty().init(params.consumers * 32);
  }
  // Orders the mbarriers' set-up before the TMA copies.
  fence_shared_proxy();
  wait_for_previous_kernel();
  // Orders the ordinary writes of earlier kernels before the TMA copies.
  fence_global_proxy();
  const Stopwatch stopwatch(p.check.update);
  const Table table = resolve(p.table);
  if (poison_if_failed(p.check)) return;
  clear_probs(p.probs);
  __syncthreads();

  // The consumer warps come first, so that they fall evenly on the SM's four schedulers.
  const int consumer_warps = params.pipelines * params.consumers;
  const bool is_consumer = warp_id() < consumer_warps;
  const int pipeline = is_consumer ? warp_id() / params.consumers : warp_id() - consumer_warps;
  Ring start = all;
  start.index = pipeline * params.stages;
  const Ring ring{start.stage(), start.chunk(), params.stage_bytes, params.stages};
  const uint32_t unit = pipeline * gridDim.x + blockIdx.x, stride = params.pipelines * gridDim.x;
  if (!is_consumer) return load_sources(params, table, ring, unit, stride);

  // The consumers move the probs, since they would be idle until the first sources arrive.
  sum_probs(p.probs, {static_cast<int>(threadIdx.x), consumer_warps * 32});
  const int consumer = warp_id() % params.consumers;
  const uint32_t units = params.chunking.units(table);
  switch (params.words) {
    case 2:
      return add_sources<kType, 2>(units, ring, unit, stride, consumer);
    case 4:
      return add_sources<kType, 4>(units, ring, unit, stride, consumer);
    case 6:
      return add_sources<kType, 6>(units, ring, unit, stride, consumer);
    case 7:
      return add_sources<kType, 7>(units, ring, unit, stride, consumer);
    default:
      return add_sources<kType, kMaxWords>(units, ring, unit, stride, consumer);
  }
#endif
}

Kernel<Params> kernel_for(Type type) {
  if (type == kFloat32) return sum_tma_kernel<kFloat32>;
  return type == kFloat16 ? sum_tma_kernel<kFloat16> : sum_tma_kernel<kBfloat16>;
}

}  // namespace

void sum_rows_tma(const SumParams& p, const Launcher& launcher) {
  const Chunking chunking(p.row_bytes, kMaxConsumers * kMaxWords * kWarpWordBytes, 128);
  const int consumers = ceil_div(chunking.chunk_bytes, kMaxWords * kWarpWordBytes);
  const int needed = ceil_div(chunking.chunk_bytes, consumers * kWarpWordBytes);
  const int words = needed == 7 ? 7 : round_up(needed, 2);
  const int stage_bytes = consumers * words * kWarpWordBytes;
  const int pipelines = kMaxWarps / (consumers + 1);
  // The rings take all of the shared memory, to hide a peer's latency: see scatter_rows_tma.
  const int fitting = (launcher.shared_bytes - kStaticSharedBytes) / stage_bytes;
  const int stages = std::min(fitting, kMaxStages) / pipelines;
  launcher.launch(kernel_for(p.type),
                  Params{p, chunking, pipelines, consumers, words, stages, stage_bytes},
                  chunking.most_units(p.table), pipelines * (consumers + 1) * 32,
                  pipelines * stages * stage_bytes, launcher.pdl);
}

void load_sum_tma(const Launcher& launcher) {
  for (Type type : {kBfloat16, kFloat16, kFloat32}) launcher.load(kernel_for(type));
}

}  // namespace hybrid_ep
