// Many rows into one, with bulk loads. A block is several pipelines. In each, one warp loads terms
// into a ring of stages, and the others add them up in registers and write the sums.
#include "device/mover.cuh"
#include "device/ptx.cuh"

namespace hybrid_ep {
namespace {

constexpr int kMaxWarps = 16;
constexpr int kMaxAdders = 4;  // warps of one pipeline
constexpr int kWords = 8;      // the most 16-byte words of a chunk that one thread adds
constexpr int kWarpBytes = 32 * kWords * 16;
constexpr int kMaxStages = 128;  // of the whole block
constexpr int kStaticSharedBytes = 4096;

struct Params {
  SumParams sum;
  Chunking chunking;
  int pipelines;
  int adders;
  int stages;  // of one pipeline
};

#if HYBRID_EP_HAS_BULK_COPY

// What the loader tells the adders about a stage.
struct alignas(16) Note {
  char* out;  // where the sum goes, on its last term; else null
  float weight;
  int16_t words;   // of the chunk
  int16_t loaded;  // false if the stage only ends a sum
};

struct Stage {
  Note note;
  SharedBarrier full;
  SharedBarrier empty;
};
static_assert(sizeof(Stage) * kMaxStages <= kStaticSharedBytes);

// One warp's position in its pipeline's ring.
struct Ring {
  Stage* stages;
  char* chunks;
  int chunk_bytes;
  int size;
  int index = 0;
  uint32_t parity = 0;

  __device__ Stage& stage() const { return stages[index]; }
  __device__ char* chunk() const { return chunks + index * chunk_bytes; }
  __device__ void advance() {
    if (++index == size) index = 0, parity ^= 1;
  }
};

__device__ void load_terms(const Params& params, Ring ring, uint32_t unit, uint32_t stride) {
  const SumParams& p = params.sum;
  const Chunking& chunking = params.chunking;
  const auto item_at = [&](int ahead) {
    return load_item(p.table, chunking.item(unit + ahead * stride));
  };
  // An item leads to its terms, and a term to its weight. Each lookup runs one unit further ahead
  // than the one that needs it, so the loop never waits for a chain of them.
  Item item = item_at(0), item1 = item_at(1), item2 = item_at(2);
  int term = load_entry(p.table, item, lane_id()), term1 = load_entry(p.table, item1, lane_id());
  RawWeight raw_weight(p.weights, term);

  for (; unit < chunking.units(p.table); unit += stride) {
    const Item item3 = item_at(3);
    const int term2 = load_entry(p.table, item2, lane_id());
    const RawWeight raw_weight1(p.weights, term1);
    const int offset = chunking.offset(unit), bytes = chunking.bytes(unit);
    char* const out = p.to.of(item) + offset;

    for (int first = 0;;) {
      const bool last_batch = first + 32 >= item.count;
      const float weight = raw_weight.value(p.weights, term);
      uint32_t left = __ballot_sync(kAllLanes, term != kNoTerm);
      // With no term at all, one empty stage still goes round: it may have a sum to end.
      do {
        const int lane = left ? __ffs(left) - 1 : 0;
        left &= left - 1;
        if (lane_id() == lane) {
          Stage& stage = ring.stage();
          stage.empty.wait(ring.parity ^ 1);
          stage.note = {last_batch && !left ? out : nullptr, weight,
                        static_cast<int16_t>(bytes / 16), term != kNoTerm};
          if (term == kNoTerm) {
            stage.full.arrive();
          } else {
            bulk_load(ring.chunk(), term_address(p, term) + offset, bytes, stage.full);
          }
        }
        // No lane may get a lap ahead of another: a parity cannot tell laps apart.
        __syncwarp();
        ring.advance();
      } while (left);
      if (last_batch) break;
      first += 32;
      term = load_entry(p.table, item, first + lane_id());
      raw_weight = RawWeight(p.weights, term);
    }
    item = item1, item1 = item2, item2 = item3;
    term = term1, term1 = term2;
    raw_weight = raw_weight1;
  }
}

template <Type kType>
__device__ void add_terms(const Params& params, Ring ring, uint32_t unit, uint32_t stride,
                          Crew crew) {
  const int rounds = ceil_div(params.chunking.chunk_bytes / 16, crew.size);
  uint4 words[kWords] = {};
  for (; unit < params.chunking.units(params.sum.table); unit += stride) {
    Vector<kType, 16> sums[kWords] = {};
    Note note;
    do {
      Stage& stage = ring.stage();
      stage.full.wait(ring.parity);
      note = stage.note;
      const uint4* const chunk = reinterpret_cast<const uint4*>(ring.chunk());
      const int loaded_words = note.loaded ? note.words : 0;
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        const int at = i * crew.size + crew.member;
        if (at < loaded_words) words[i] = chunk[at];
      }
      // Orders these reads before the bulk load that will overwrite the stage.
      fence_shared_proxy();
      __syncwarp();
      if (lane_id() == 0) stage.empty.arrive();
      ring.advance();
      // A word past the chunk's end is stale, but its sum is never stored.
      const int loaded_rounds = note.loaded ? rounds : 0;
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        if (i >= loaded_rounds) break;
        sums[i].add(words[i], note.weight);
      }
    } while (!note.out);
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const int at = i * crew.size + crew.member;
      if (at < note.words) store_global(reinterpret_cast<uint4*>(note.out) + at, sums[i].pack());
    }
  }
}

#endif

template <Type kType>
__global__ void __launch_bounds__(kMaxWarps * 32, 1) sum_bulk_kernel(const Params params) {
#if HYBRID_EP_HAS_BULK_COPY
  extern __shared__ __align__(128) char chunks[];
  __shared__ Stage stages[kMaxStages];
  const SumParams& p = params.sum;
  if (poison_if_failed(p.guard)) return;
  if (threadIdx.x < params.pipelines * params.stages) {
    stages[threadIdx.x].full.init(1);
    stages[threadIdx.x].empty.init(params.adders);
  }
  // Orders the barriers' set-up, and the ordinary writes of earlier kernels, before bulk copies.
  fence_all_proxies();
  clear_probs(p.probs);
  __syncthreads();

  // The adders come first, so that they fall evenly on the SM's four schedulers.
  const int adder_warps = params.pipelines * params.adders;
  const bool adds = warp_id() < adder_warps;
  const int pipeline = adds ? warp_id() / params.adders : warp_id() - adder_warps;
  const int first_stage = pipeline * params.stages, chunk_bytes = params.chunking.chunk_bytes;
  const Ring ring{stages + first_stage, chunks + first_stage * chunk_bytes, chunk_bytes,
                  params.stages};
  const uint32_t unit = pipeline * gridDim.x + blockIdx.x, stride = params.pipelines * gridDim.x;
  if (adds) {
    // The adders would be idle until the first terms arrive.
    const int thread = threadIdx.x, crew_size = params.adders * 32;
    sum_probs(p.probs, {thread, adder_warps * 32});
    add_terms<kType>(params, ring, unit, stride, {thread % crew_size, crew_size});
  } else {
    load_terms(params, ring, unit, stride);
  }
#endif
}

Kernel<Params> kernel_for(Type type) {
  if (type == kFloat32) return sum_bulk_kernel<kFloat32>;
  return type == kFloat16 ? sum_bulk_kernel<kFloat16> : sum_bulk_kernel<kBfloat16>;
}

}  // namespace

void sum_rows_bulk(const SumParams& p, const Launcher& launcher) {
  const Chunking chunking(p.row_bytes, kMaxAdders * kWarpBytes, 128);
  const int adders = ceil_div(chunking.chunk_bytes, kWarpBytes);
  const int pipelines = kMaxWarps / (adders + 1);
  // The rings take all the shared memory there is: see scatter_rows_bulk.
  const int fitting = (launcher.shared_bytes - kStaticSharedBytes) / chunking.chunk_bytes;
  const int stages = std::min(fitting, kMaxStages) / pipelines;
  launcher.launch(kernel_for(p.type), Params{p, chunking, pipelines, adders, stages},
                  chunking.units(p.table), pipelines * (adders + 1) * 32,
                  pipelines * stages * chunking.chunk_bytes);
}

void load_sum_bulk(const Launcher& launcher) {
  for (Type type : {kBfloat16, kFloat16, kFloat32}) launcher.load(kernel_for(type));
}

}  // namespace hybrid_ep
