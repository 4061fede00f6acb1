// The destination's half of planning: lay out the rows, then turn records into movers' tables.
#include <cub/block/block_scan.cuh>

#include "device/ptx.cuh"
#include "device/warp.cuh"
#include "kernels/barrier.h"
#include "kernels/plan.h"

namespace hybrid_ep {
namespace {

constexpr int kCountThreads = 256;
static_assert(kCountThreads >= kMaxNodeSize);

// Sources in the order of `Source`: rotated, so that no two ranks start on the same link.
__device__ int source_rank(const PlanContext& c, int turn) { return (c.rank + 1 + turn) % c.ranks; }

// What the group's summaries add up to.
struct Totals {
  int tokens_wanted;
  int width_wanted;
  int bad_rank;
  int visits;
  int remote_visits;
};

// A thread for each source.
__device__ void read_summary(const PlanContext& c, int turn, Totals& totals) {
  const int rank = source_rank(c, turn);
  const Summary& summary = *c.at<Summary>(rank, c.region.summary);
  const int first = summary.first_record[c.rank];
  const Source source{first, summary.first_record[c.rank + 1] - first, summary.visits[c.rank],
                      summary.width};
  const Demand demand = summary.demand;
  atomicMin(&totals.bad_rank, demand.bad_rank);
  atomicMax(&totals.tokens_wanted, demand.tokens);
  atomicMax(&totals.width_wanted, demand.width);
  atomicAdd(&totals.visits, source.visits);
  if (rank != c.rank) atomicAdd(&totals.remote_visits, source.visits);
  c.at<Source>(c.rank, c.region.sources)[turn] = source;
}

// By the whole block: copies the relays' marks for this rank, and tells the host their sums.
__device__ void read_marks(const PlanContext& c, RoundStart* starts) {
  Mark* const seen = c.at<Mark>(c.rank, c.region.marks_seen);
  const int count = c.rounds + 1;
  for (int i = threadIdx.x; i < count * c.ranks; i += kCountThreads) {
    const int turn = i / count, round = i % count;
    const Mark* const theirs = c.at<Mark>(source_rank(c, turn), c.region.marks);
    seen[round * c.ranks + turn] = theirs[c.rank * count + round];
  }
  __syncthreads();
  for (int round = threadIdx.x; round < count; round += kCountThreads) {
    const Mark* const marks = seen + round * c.ranks;
    int entry = 0, pull = 0;
    for (int turn = 0; turn < c.ranks; ++turn)
      entry += marks[turn].record, pull += marks[turn].visit;
    starts[round] = {entry, pull, pull - marks[c.ranks - 1].visit};
  }
}

// One block: gives each (source, local expert) its first row, and reports the counts to the host.
__global__ void __launch_bounds__(kCountThreads) count_rows_kernel(const CountParams p) {
  using Scan = cub::BlockScan<int64_t, kCountThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  extern __shared__ int counts[];  // [source][the token's node][local expert]
  __shared__ Scan::TempStorage scan_storage;
  __shared__ Totals totals;
  const PlanContext& c = p.context;
  const Control& control = *c.at<Control>(c.rank, 0);
  // The host is watching the failure record too.
  if (control.failed) return;
  if (threadIdx.x == 0) totals = {0, 0, kNoRank, 0, 0};
  __syncthreads();

  // The last warps, so that these remote loads overlap those of the counts.
  const int turn = kCountThreads - 1 - threadIdx.x;
  if (turn < c.ranks) read_summary(c, turn, totals);
  const int local_experts = c.local_experts(), per_source = c.nodes * local_experts;
#pragma unroll 4
  for (int i = threadIdx.x; i < c.experts; i += kCountThreads) {
    const int* const theirs = c.at<int>(i / per_source, c.region.expert_counts);
    counts[i] = theirs[c.rank * per_source + i % per_source];
  }
  if (c.rounds) read_marks(c, p.round_starts);
  __syncthreads();

  int* const first_rows = c.at<int>(c.rank, c.region.first_rows);
  int64_t* const split_sizes = reinterpret_cast<int64_t*>(p.report + 1);
  int rows = 0, entries = 0;
  for (int first = 0; first < local_experts; first += kCountThreads) {
    const int expert = first + threadIdx.x;
    int real = 0;
    for (int i = expert; expert < local_experts && i < c.experts; i += local_experts)
      real += counts[i];
    const int padded = round_up(real, p.pad_multiple);
    // Two sums in one scan; neither reaches 2^31.
    int64_t before, total;
    Scan(scan_storage).ExclusiveSum(int64_t{padded} << 32 | real, before, total);
    if (expert < local_experts) {
      const int start = rows + static_cast<int>(before >> 32);
      const int real_before = entries + static_cast<int>(before & INT_MAX);
      split_sizes[expert] = padded;
      p.tokens_per_expert[expert] = real;
      p.padded_tokens_per_expert[expert] = padded;
      p.expert_offsets[expert] = start + padded;
      c.at<Gap>(c.rank, c.region.gaps)[expert] = {start + real, padded - real, start - real_before};
      // In the order of the group's ranks.
      for (int node = 0, row = start; node < c.nodes; ++node) {
        for (int i = node * local_experts + expert; i < c.experts; i += per_source) {
          first_rows[i] = row;
          row += counts[i];
        }
      }
    }
    rows += static_cast<int>(total >> 32);
    entries += static_cast<int>(total & INT_MAX);
    __syncthreads();
  }

  if (threadIdx.x != 0) return;
  *p.identity = control.epoch;
  *c.at<Sizes>(c.rank, c.region.sizes) = {rows, entries, totals.visits};
  Report& report = *p.report;
  const bool bad = totals.bad_rank != kNoRank;
  report.tokens_wanted = totals.tokens_wanted;
  report.width_wanted = totals.width_wanted;
  report.bad_rank = bad ? totals.bad_rank : -1;
  report.bad_id =
      bad ? c.at<Summary>(totals.bad_rank % c.ranks, c.region.summary)->demand.bad_id : 0;
  report.rows = rows;
  report.entries = entries;
  report.visits = totals.visits;
  report.remote_visits = totals.remote_visits;
  // Orders the report, and what the other threads wrote for the host, before the word that the host
  // polls.
  store_release(&report.ticket, p.ticket);
}

// One source's records in one round. In one node, all of them.
struct Slice {
  Mark begin;
  Mark end;

  __device__ int visits() const { return end.visit - begin.visit; }
};

// A thread for each record that the node has for this rank. The tables go round by round.
template <bool kRounds>
__global__ void __launch_bounds__(kPlanThreads) fill_tables_kernel(const FillParams p) {
  __shared__ Source sources[kMaxNodeSize];
  __shared__ int first_entry[kMaxNodeSize];
  const PlanContext& c = p.context;
  const Sizes sizes = *c.at<Sizes>(c.rank, c.region.sizes);
  if (threadIdx.x < c.ranks) {
    sources[threadIdx.x] = c.at<Source>(c.rank, c.region.sources)[threadIdx.x];
  }
  if (c.at<Control>(c.rank, 0)->failed) return;
  if (sizes.rows > p.room_for_rows || sizes.visits > p.room_for_visits) return;
  __syncthreads();
  if (threadIdx.x < c.ranks) {
    int before = 0;
    for (int turn = 0; turn < threadIdx.x; ++turn) before += sources[turn].records;
    first_entry[threadIdx.x] = before;
  }
  __syncthreads();

  const int* const first_rows = c.at<int>(c.rank, c.region.first_rows);
  const Mark* const marks = c.at<Mark>(c.rank, c.region.marks_seen);
  const int per_source = c.experts / c.ranks;
  for (int i = grid_thread_id(); i < sizes.entries; i += grid_threads()) {
    int turn = 0;
    for (int step = kMaxNodeSize / 2; step > 0; step /= 2) {
      if (turn + step < c.ranks && first_entry[turn + step] <= i) turn += step;
    }
    const int rank = source_rank(c, turn), index = i - first_entry[turn];
    const bool own = rank == c.rank;
    const Record record = c.at<Record>(rank, c.region.records)[sources[turn].first_record + index];
    const int token = record.route / sources[turn].width;
    const int round = kRounds ? token / c.span() : 0;
    const auto slice = [&](int of) -> Slice {
      if (kRounds) return {marks[round * c.ranks + of], marks[(round + 1) * c.ranks + of]};
      return {{0, 0}, {sources[of].records, sources[of].visits}};
    };

    int entry = kRounds ? index : i;
    for (int other = 0; kRounds && other < c.ranks; ++other) {
      if (other != turn)
        entry += other < turn ? slice(other).end.record : slice(other).begin.record;
    }
    const int row = first_rows[rank * per_source + record.expert] + record.place;
    p.rows[entry] = row;
    // A relay's own probs lie in its bank, like everyone's.
    p.origins[entry] =
        own && !kRounds ? Origin{kLocal, p.cells[record.route]} : Origin{rank, record.route};
    if (own) p.terms[record.route] = row;
    if (!record.fanout) continue;

    // Deal the sources' visits out in turn. In plain order one link at a time would carry it all.
    const int visit = record.visit - slice(turn).begin.visit;
    const auto dealt_before = [&](int other) {
      return slice(other).begin.visit + min(slice(other).visits(), visit + (other < turn));
    };
    int position = 0;
    for (int other = 0; other < c.ranks; ++other) position += dealt_before(other);
    p.pulls[position] = {entry, record.fanout, own ? kLocal : rank, token};
    if (!own) {
      const int slot = token * c.slots_per_token + static_cast<int>(record.slot);
      const int own_before = dealt_before(c.ranks - 1);
      p.pushes[position - own_before] = Item{entry, record.fanout, rank, slot};
    }
  }

  for (int expert = grid_warp_id(); expert < c.local_experts(); expert += grid_warps()) {
    const Gap gap = c.at<Gap>(c.rank, c.region.gaps)[expert];
    for (int i = lane_id(); i < gap.rows; i += 32) {
      p.rows[sizes.entries + gap.before + i] = gap.first_row + i;
    }
  }
}

}  // namespace

void count_rows(const CountParams& params, const Launcher& launcher) {
  launcher.launch(count_rows_kernel, params, 1, kCountThreads,
                  params.context.experts * sizeof(int));
}

void fill_tables(const FillParams& params, const Launcher& launcher) {
  const auto kernel = params.context.rounds ? fill_tables_kernel<true> : fill_tables_kernel<false>;
  launcher.launch(kernel, params, ceil_div(params.room_for_rows, kPlanThreads), kPlanThreads);
}

void load_plan_destination(const Launcher& launcher) {
  launcher.load(count_rows_kernel);
  launcher.load(fill_tables_kernel<false>);
  launcher.load(fill_tables_kernel<true>);
}

}  // namespace hybrid_ep
