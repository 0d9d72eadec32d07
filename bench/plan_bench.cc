// Measures what rank 0, the busiest, does to plan a save and to make its manifest, in jobs far
// larger than this machine. Run it through bench/run.
#include <malloc.h>

#include <algorithm>
#include <cstdio>
#include <utility>

#include <fmt/core.h>

#include "bench/hardware_limits.h"
#include "bench/simulated_job.h"
#include "bench/timing.h"
#include "ckpt/base/text.h"
#include "ckpt/native/format/manifest.h"
#include "ckpt/native/state_plan.h"
#include "ckpt/plan/description.h"

namespace shardkeep::bench {
namespace {

struct Cost {
  double seconds = 0;
  int64_t memory_bytes = 0;
  int64_t gathered_bytes = 0;
  int64_t manifest_bytes = 0;
  size_t tensors = 0;
};

// Returns the encoded manifest of a save. Its objects are a step and, as real jobs have, a random
// generator's state for each rank.
std::string ManifestOf(const StatePlan& plan, const SavePlan& whole, int ranks) {
  std::vector<RankObjects> offers(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    offers[rank].offers = {{PerRankName("rng", rank, ranks), true, true, 16}, {"step", true}};
    const int64_t file = whole.file_ranks.Floor(rank);
    if (file >= 0 && whole.file_ranks[file] == rank) offers[rank].file = file;
  }
  const ObjectPlan objects = PlanObjects(offers, plan.file_count());
  Manifest manifest{.catalog = plan.catalog()};
  manifest.shards.assign(objects.file_count, {.size_bytes = kGiB, .index_bytes = kMiB});
  for (const auto& [object, rank, file, copy_of] : objects.objects) {
    manifest.objects.push_back({object.name, object.is_bytes, object.size_bytes, 0, file});
  }
  return EncodeManifest(manifest);
}

Cost MeasureOnce(const SimulatedJob& job, const Gathered& gathered) {
  const StateDict state = StateOf(job, 0);
  malloc_trim(0);
  const int64_t resident_bytes = ResetPeakMemory();
  Cost cost{.gathered_bytes = gathered.SizeBytes()};
  std::string manifest;
  cost.seconds = SecondsOf([&] {
    const PackedDescription own = Pack(state, 0, job.ranks);
    Gathered received = gathered;
    received.schema_fingerprints[0] = FingerprintOf(own.schema);
    received.pattern_fingerprints[0] = FingerprintOf(own.pattern);
    const SavePlan whole = SavePlan::Parse(PlanJob(std::move(received).Unpack()).Serialize());
    StatePlan plan(whole, state, 0, job.ranks);
    plan.Shards();  // This call lays out the HDF5 skeleton of the shard.
    manifest = ManifestOf(plan, whole, job.ranks);
  });
  cost.memory_bytes = PeakMemory() - resident_bytes;
  cost.manifest_bytes = std::ssize(manifest);
  // Decoding runs a reader's checks on the manifest, including that the shards cover each tensor.
  cost.tensors = DecodeManifest(manifest, "manifest").catalog.tensors.size();
  return cost;
}

struct Case {
  std::string name;
  SimulatedJob job;
};

// The cases take turns, so that a busy moment of the machine does not fall on one alone.
std::vector<Cost> Measure(const std::vector<Case>& cases, int rounds) {
  std::vector<Gathered> gathered;
  gathered.reserve(cases.size());
  for (const Case& each : cases) gathered.push_back(Gather(each.job));
  std::vector<Cost> costs(cases.size());
  std::vector<std::vector<double>> seconds(cases.size());
  for (int round = 0; round < rounds; ++round) {
    for (size_t i = 0; i < cases.size(); ++i) {
      const int64_t most_bytes = costs[i].memory_bytes;
      costs[i] = MeasureOnce(cases[i].job, gathered[i]);
      costs[i].memory_bytes = std::max(costs[i].memory_bytes, most_bytes);
      seconds[i].push_back(costs[i].seconds);
    }
  }
  for (size_t i = 0; i < cases.size(); ++i) {
    costs[i].seconds = Median(seconds[i]);
    fmt::print("{:<44}{:>8}{:>8}{:>9.3f} s{:>12}{:>12}{:>9.2f} MB\n", cases[i].name,
               costs[i].tensors, cases[i].job.ranks, costs[i].seconds,
               FormatBytes(costs[i].memory_bytes), FormatBytes(costs[i].gathered_bytes),
               static_cast<double>(costs[i].manifest_bytes) / 1e6);
  }
  return costs;
}

void Conclude(const std::string& line, bool is_met) {
  fmt::print("  {}: {}\n\n", line, is_met ? "met" : "missed");
  std::fflush(stdout);
}

// Measures the job `base`, one with ten times its `tensors` and one with ten times its `ranks`, and
// prints how the cost grows.
void MeasureGrowth(const std::string& name, int rounds, SimulatedJob base, SimulatedJob tensors,
                   SimulatedJob ranks) {
  const std::vector<Cost> costs = Measure({{name, std::move(base)},
                                           {"  ten times the tensors", std::move(tensors)},
                                           {"  ten times the ranks", std::move(ranks)}},
                                          rounds);
  const auto time = [&](size_t i) { return costs[i].seconds / costs[0].seconds; };
  const auto memory = [&](size_t i) {
    return static_cast<double>(costs[i].memory_bytes) / static_cast<double>(costs[0].memory_bytes);
  };
  Conclude(
      fmt::format("time grows {:.1f} x and {:.1f} x, memory {:.1f} x and {:.1f} x; at most 12 x",
                  time(1), time(2), memory(1), memory(2)),
      std::max({time(1), time(2), memory(1), memory(2)}) <= 12);
}

void Run(int rounds) {
  fmt::print("Planning on rank 0, with simulated ranks and no payload; medians of {} rounds\n\n",
             rounds);
  fmt::print("{:<44}{:>8}{:>8}{:>11}{:>12}{:>12}{:>12}\n", "", "Tensors", "Ranks", "Time", "Memory",
             "Gathered", "Manifest");
  const std::vector<Cost> square =
      Measure({{"Row shards of 8 shapes", RowShards(1024, 1024, 8)},
               {"Row shards, no two of one shape", RowShards(1024, 1024, 1024)}},
              rounds);
  Conclude("at most 1 s",
           std::ranges::all_of(square, [](auto& cost) { return cost.seconds <= 1; }));

  const std::vector<Cost> large =
      Measure({{"405B, FSDP", LlamaFsdp(126, 16384, 16384)},
               {"405B, HSDP of 128 replicas", LlamaFsdp(126, 16384, 128)},
               {"405B, HSDP of 2 replicas", LlamaFsdp(126, 16384, 8192)},
               {"405B, tp=8,pp=16,dp=128 with flat buckets", LlamaFlatBuckets(126, 8, 16, 128)},
               {"  with buckets of 100 MB that cut tensors",
                LlamaFlatBuckets(126, 8, 16, 128, 25'000'000)}},
              rounds);
  Conclude(
      "at most 10 s, 1 GiB and a manifest of 16 MB", std::ranges::all_of(large, [](auto& cost) {
        return cost.seconds <= 10 && cost.memory_bytes <= kGiB && cost.manifest_bytes <= 16'000'000;
      }));

  MeasureGrowth("Row shards of 8 shapes", rounds, RowShards(1024, 1024, 8),
                RowShards(10240, 1024, 8), RowShards(1024, 10240, 8));
  MeasureGrowth("Row shards, no two of one shape", rounds, RowShards(512, 512, 512),
                RowShards(5120, 512, 5120), RowShards(512, 5120, 512));
  MeasureGrowth("Llama, tp=8,pp=4 with flat buckets", rounds, LlamaFlatBuckets(14, 8, 4, 50),
                LlamaFlatBuckets(143, 8, 4, 50), LlamaFlatBuckets(14, 8, 4, 500));
}

}  // namespace
}  // namespace shardkeep::bench

int main(int argc, char** argv) {
  const int64_t rounds = argc == 2 ? shardkeep::ParseDecimal(argv[1]).value_or(0) : 0;
  if (rounds < 1 || rounds > 1000) {
    std::fputs("usage: plan_bench ROUNDS\n", stderr);
    return 2;
  }
  try {
    shardkeep::bench::Run(static_cast<int>(rounds));
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 2;
  }
}
