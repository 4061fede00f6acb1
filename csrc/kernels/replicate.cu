#include "device/mover.cuh"
#include "kernels/replicate.h"

namespace hybrid_ep {
namespace {

constexpr int kWorkers = 15;
constexpr int kCopyWords = 12;
constexpr int kSumWords = 4;
static_assert(Piece<16, kCopyWords>::kMaxBytes == kReplicaPieceBytes);

__device__ char* in_window(const ReplicateParams& p, int local_rank, int slot) {
  return p.windows.row(slot) + local_rank * kWindowStride;
}

// The replicas of the pass's experts, in `Replicas::list`.
__device__ Range lent_replicas(const ReplicateParams& p) {
  const int* const first =
      p.replicas.first + p.mover.barrier.local_rank * p.local_experts + p.first_expert;
  return {first[0], first[p.count]};
}

__device__ bool is_in_pass(const ReplicateParams& p, int expert) {
  return p.first_expert <= expert && expert < p.first_expert + p.count;
}

// Calls `visit(offset, bytes)` for each part of a job's piece that a warp can hold.
template <int kPartBytes, typename Visit>
__device__ void for_each_part(const ReplicateParams& p, const Job& job, Visit visit) {
  const int64_t start = int64_t{job.unit} * kReplicaPieceBytes;
  const int bytes = min(p.bytes - start, int64_t{kReplicaPieceBytes});
#pragma unroll 1
  for (int at = 0; at < bytes; at += kPartBytes) visit(start + at, min(kPartBytes, bytes - at));
}

// Runs a warp's jobs. `write` and `read` are given each, and the range of `lent_replicas`.
template <typename Write, typename Read>
__device__ void run_jobs(const ReplicateParams& p, Schedule& schedule, Write write, Read read) {
  const Division division{1, 1, kWorkers};
  wait_for_previous_kernel();
  Worker worker(p.mover, schedule, division, warp_id());
  if (!begin_mover(p.mover, schedule, division)) return;
  const Range lent = lent_replicas(p);
  for (Job job = worker.draw(); worker.begin(job); job = worker.draw()) {
    job.side == kWrites ? write(job, lent) : read(job, lent);
  }
  schedule.finish();
}

template <int kBytes>
__global__ void __launch_bounds__(kWorkers * 32 + 32, 1)
    copy_replicas_kernel(const __grid_constant__ ReplicateParams p) {
  __shared__ Schedule schedule;
  using Part = Piece<kBytes, kCopyWords>;
  const auto push = [&](const Job& job, Range lent) {
    for_each_part<Part::kMaxBytes>(p, job, [&](int64_t at, int bytes) {
#pragma unroll 1
      for (int i = lent.begin; i < lent.end;) {
        const int expert = p.replicas.list[i].expert;
        Part part;
        part.load(p.experts[expert - p.first_expert] + at, bytes);
#pragma unroll 1
        for (; i < lent.end && p.replicas.list[i].expert == expert; ++i) {
          const Replica replica = p.replicas.list[i];
          part.store(in_window(p, replica.local_rank, replica.slot) + at, bytes);
        }
      }
    });
  };
  const auto fill_slots = [&](const Job& job, Range) {
    for_each_part<Part::kMaxBytes>(p, job, [&](int64_t at, int bytes) {
#pragma unroll 1
      for (int slot = 0; slot < p.replicas.spare_experts; ++slot) {
        const int expert = p.replicas.borrowed[slot];
        if (!is_in_pass(p, max(expert, 0))) continue;
        Part part;
        part.load(in_window(p, p.mover.barrier.local_rank, slot) + at, expert < 0 ? 0 : bytes);
        part.store(p.slots.row(slot) + at, bytes);
      }
    });
  };
  run_jobs(p, schedule, push, fill_slots);
}

template <Type kType, int kBytes>
__global__ void __launch_bounds__(kWorkers * 32 + 32, 1)
    sum_replicas_kernel(const __grid_constant__ ReplicateParams p) {
  __shared__ Schedule schedule;
  const auto stage = [&](const Job& job, Range) {
    using Part = Piece<kBytes, kCopyWords>;
    for_each_part<Part::kMaxBytes>(p, job, [&](int64_t at, int bytes) {
#pragma unroll 1
      for (int slot = 0; slot < p.replicas.spare_experts; ++slot) {
        if (!is_in_pass(p, p.replicas.borrowed[slot])) continue;
        Part part;
        part.load(p.slots.row(slot) + at, bytes);
        part.store(in_window(p, p.mover.barrier.local_rank, slot) + at, bytes);
      }
    });
  };
  const auto pull_and_add = [&](const Job& job, Range lent) {
    using Part = Piece<kBytes, kSumWords>;
    for_each_part<Part::kMaxBytes>(p, job, [&](int64_t at, int bytes) {
#pragma unroll 1
      for (int i = lent.begin; i < lent.end;) {
        const int expert = p.replicas.list[i].expert;
        char* const gradient = p.experts[expert - p.first_expert] + at;
        Vector<kType, kBytes> sums[kSumWords] = {};
        Part own, theirs;
        own.load(gradient, bytes);
#pragma unroll 1
        for (; i < lent.end && p.replicas.list[i].expert == expert; ++i) {
          const Replica replica = p.replicas.list[i];
          theirs.load(in_window(p, replica.local_rank, replica.slot) + at, bytes);
#pragma unroll
          for (int word = 0; word < kSumWords; ++word) sums[word].add(theirs.words[word], 1.0f);
        }
#pragma unroll
        for (int word = 0; word < kSumWords; ++word) {
          sums[word].add(own.words[word], 1.0f);
          own.words[word] = sums[word].pack();
        }
        own.store(gradient, bytes);
      }
    });
  };
  run_jobs(p, schedule, stage, pull_and_add);
}

template <Type kType, int kBytes>
struct Family {
  static Kernel<ReplicateParams> kernel() { return sum_replicas_kernel<kType, kBytes>; }
};

Kernel<ReplicateParams> copy_kernel_for(int alignment) {
  if (alignment == 16) return copy_replicas_kernel<16>;
  if (alignment >= 4) return copy_replicas_kernel<4>;
  return alignment == 2 ? copy_replicas_kernel<2> : copy_replicas_kernel<1>;
}

int alignment_of(const ReplicateParams& p) {
  int alignment = common_alignment(p.bytes % 16, {p.slots, p.windows});
  for (int i = 0; i < p.count; ++i) {
    alignment = std::min(alignment, common_alignment(0, {Matrix{p.experts[i], 0}}));
  }
  return alignment;
}

void launch(Kernel<ReplicateParams> kernel, const ReplicateParams& p, const Launcher& launcher) {
  launcher.launch_early(kernel, p, p.mover.most_items(), kWorkers * 32 + 32);
}

}  // namespace

void copy_replicas(const ReplicateParams& p, const Launcher& launcher) {
  launch(copy_kernel_for(alignment_of(p)), p, launcher);
}

void sum_replicas(const ReplicateParams& p, Type type, const Launcher& launcher) {
  launch(select_kernel<Family>(type, alignment_of(p)), p, launcher);
}

void load_replicate(const Launcher& launcher) {
  for (int alignment : {1, 2, 4, 16}) launcher.load(copy_kernel_for(alignment));
  load_kernels<Family>(launcher);
}

}  // namespace hybrid_ep
