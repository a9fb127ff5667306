#include "device/graphs.h"

#include <algorithm>
#include <bit>

namespace pullback::device {
namespace {

constexpr size_t kMaxGraphs = 128;
constexpr size_t kMaxHashes = size_t{1} << 14;
// A loop of more batches than there are graphs must not push out those that it is about to use.
constexpr uint64_t kIdleBatches = 8 * kMaxGraphs;

uint64_t mix(uint64_t hash, uint64_t word) { return (std::rotl(hash, 23) ^ word) * 0x9E3779B97F4A7C15; }

}  // namespace

class Graphs::Graph {
 public:
  Graph(const Context& context, uint64_t hash) : kernels(hash), context_(context) {}
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph() {
    context_.clean_up([&](const Driver& cuda) {
      if (executable_ != nullptr) cuda.cuGraphExecDestroy(executable_);
      if (graph_ != nullptr) cuda.cuGraphDestroy(graph_);
    });
  }

  // Node by node, since the default stream cannot be captured. False if the driver has no room for it.
  bool build(const Context::Scope& cuda, std::span<const KernelCall> batch) {
    calls_.assign(batch.begin(), batch.end());
    nodes_.resize(batch.size());
    if (cuda->cuGraphCreate(&graph_, 0) != kSuccess) return false;
    for (size_t i = 0; i < batch.size(); ++i) {
      void* words = calls_[i].words.data();
      const KernelNode node = node_of(calls_[i], &words);
      const Handle* before = i == 0 ? nullptr : &nodes_[i - 1];
      if (cuda->cuGraphAddKernelNode_v2(&nodes_[i], graph_, before, i == 0 ? 0 : 1, &node) != kSuccess) return false;
    }
    return cuda->cuGraphInstantiateWithFlags(&executable_, graph_, 0) == kSuccess;
  }

  bool has_kernels_of(std::span<const KernelCall> batch) const {
    return std::ranges::equal(calls_, batch, {}, &KernelCall::module, &KernelCall::module);
  }

  void launch(const Context::Scope& cuda, std::span<const KernelCall> batch) {
    for (size_t i = 0; i < batch.size(); ++i) {
      if (calls_[i] == batch[i]) continue;
      void* words = const_cast<uint64_t*>(batch[i].words.data());
      const KernelNode node = node_of(batch[i], &words);
      cuda.check(cuda->cuGraphExecKernelNodeSetParams_v2(executable_, nodes_[i], &node), "update a graph");
      calls_[i] = batch[i];
    }
    cuda.check(cuda->cuGraphLaunch(executable_, nullptr), "launch a graph");
  }

  const uint64_t kernels;  // Hashes of its kernels, and of all that it launched last.
  uint64_t contents = 0;
  uint64_t last_use = 0;
  bool is_settled = false;  // It was wanted twice with the same arguments, so others are not patched into it.

 private:
  static KernelNode node_of(const KernelCall& call, void** words) {
    return {.function = call.module->function(),
            .grid = {call.blocks, 1, 1},
            .block = {call.threads, 1, 1},
            .parameters = words};
  }

  const Context& context_;
  Handle graph_ = nullptr;
  Handle executable_ = nullptr;
  std::vector<Handle> nodes_;
  std::vector<KernelCall> calls_;
};

Graphs::Graphs(const Context& context) : context_(context) {}

Graphs::~Graphs() = default;

bool Graphs::has_seen(uint64_t hash) {
  if (seen_.size() == kMaxHashes) seen_.clear();
  return !seen_.insert(hash).second;
}

bool Graphs::make_room() {
  if (graphs_.size() == kMaxGraphs && graphs_.back().last_use + kIdleBatches < batches_) graphs_.pop_back();
  return graphs_.size() < kMaxGraphs;
}

bool Graphs::launch(const Context::Scope& cuda, std::span<const KernelCall> batch) {
  uint64_t kernels = 1;
  uint64_t contents = 2;
  for (const KernelCall& call : batch) {
    kernels = mix(kernels, reinterpret_cast<uintptr_t>(call.module.get()));
    contents = mix(contents, kernels + call.blocks);
    for (const uint64_t word : call.words) contents = mix(contents, word);
  }
  ++batches_;
  const bool repeats_exactly = has_seen(contents);
  if (!has_seen(kernels)) return false;

  const auto find = [&](const auto& suits) {
    return std::ranges::find_if(graphs_, [&](const Graph& graph) {
      return graph.kernels == kernels && suits(graph) && graph.has_kernels_of(batch);
    });
  };
  auto graph = find([&](const Graph& each) { return each.contents == contents; });
  if (graph == graphs_.end()) graph = find([](const Graph& each) { return !each.is_settled; });
  if (graph == graphs_.end() && make_room()) {
    graph = graphs_.emplace(graphs_.begin(), context_, kernels);
    if (!graph->build(cuda, batch)) {
      graphs_.pop_front();
      return false;
    }
  }
  if (graph == graphs_.end()) graph = find([](const Graph&) { return true; });
  if (graph == graphs_.end()) return false;
  graphs_.splice(graphs_.begin(), graphs_, graph);
  graph->launch(cuda, batch);
  graph->contents = contents;
  graph->last_use = batches_;
  graph->is_settled = repeats_exactly && graphs_.size() < kMaxGraphs;
  return true;
}

}  // namespace pullback::device
