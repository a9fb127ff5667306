// Launches of kernels and of graphs.
#include <algorithm>
#include <cstring>

#include "driver/driver.h"
#include "machine/grid.h"

using namespace pullback::simulator;

namespace {

// Checks the launch, and copies its arguments.
Launch prepare(Context& context, const CUDA_KERNEL_NODE_PARAMS_v2& request) {
  const LoadedKernel& loaded = context.kernels.at(request.func);
  const Kernel& kernel = *loaded.kernel;
  Launch launch{.program = loaded.program,
                .kernel = &kernel,
                .grid = {request.gridDimX, request.gridDimY, request.gridDimZ},
                .block = {request.blockDimX, request.blockDimY, request.blockDimZ},
                .dynamic_shared_bytes = request.sharedMemBytes};
  for (size_t axis = 0; axis < launch.grid.size(); ++axis) {
    require(launch.grid[axis] >= 1 && launch.grid[axis] <= kMaxGrid[axis]);
    require(launch.block[axis] >= 1 && launch.block[axis] <= kMaxBlock[axis]);
  }
  require(volume(launch.block) <= kernel.max_threads);
  require(volume(kernel.required_block) == 0 || launch.block == kernel.required_block);
  require(request.sharedMemBytes <= kMaxSharedBytes - kernel.shared_bytes);
  require(request.extra == nullptr, CUDA_ERROR_NOT_SUPPORTED);
  launch.parameters.assign(kernel.parameter_bytes, std::byte{kPoison});
  for (size_t index = 0; index < kernel.parameters.size(); ++index) {
    require(request.kernelParams != nullptr && request.kernelParams[index] != nullptr);
    const Extent extent = kernel.parameters[index];
    std::memcpy(launch.parameters.data() + extent.offset, request.kernelParams[index], extent.size);
  }
  return launch;
}

// Runs launches one after another. Its seed is drawn when it is queued, so how the host waits does not change the run.
class Sequence {
 public:
  Sequence(std::vector<Launch> launches, Memory& memory)
      : launches_(std::move(launches)), memory_(&memory), random_(driver().random.next()) {}

  bool operator()(int64_t& budget) {
    for (; next_ < launches_.size(); ++next_) {
      if (grid_ == nullptr) grid_ = std::make_shared<Grid>(launches_[next_], *memory_, random_.next());
      if (!grid_->run(budget)) return false;
      Counters& counters = driver().counters;
      ++counters.kernels_run;
      counters.warp_instructions += grid_->instructions();
      counters.most_threads = std::max(counters.most_threads, grid_->writers());
      grid_.reset();
    }
    return true;
  }

 private:
  std::vector<Launch> launches_;
  Memory* memory_;
  Random random_;
  size_t next_ = 0;
  std::shared_ptr<Grid> grid_;  // Shared only because a std::function must be copyable.
};

// A random order among those that the dependencies allow.
std::vector<Launch> shuffled_launches(const Graph& graph) {
  std::vector<size_t> unmet;
  std::vector<size_t> ready;
  for (const Graph::Node& node : graph.nodes) {
    if (node.dependencies == 0) ready.push_back(unmet.size());
    unmet.push_back(node.dependencies);
  }
  std::vector<Launch> launches;
  while (!ready.empty()) {
    std::swap(ready[driver().random.below(ready.size())], ready.back());
    const Graph::Node& node = graph.nodes[ready.back()];
    ready.pop_back();
    launches.push_back(node.launch);
    for (const size_t dependent : node.dependents) {
      if (--unmet[dependent] == 0) ready.push_back(dependent);
    }
  }
  return launches;
}

size_t index_of(const Graph& graph, CUgraphNode node) {
  const auto found = graph.indices.find(node);
  require(found != graph.indices.end());
  return found->second;
}

}  // namespace

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void** parameters,
                        void** extra) {
  return in_context([&](Context& context, Call&) {
    std::vector<Launch> launches;
    launches.push_back(prepare(
        context, {function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, parameters, extra}));
    context.queue.add(context.stream(stream), Sequence(std::move(launches), context.memory));
    ++driver().counters.launch_calls;
  });
}

CUresult cuGraphCreate(CUgraph* graph, unsigned flags) {
  return in_context([&](Context& context, Call&) {
    require(graph != nullptr && flags == 0);
    *graph = context.graphs.add({});
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return in_context([&](Context& context, Call&) {
    for (const auto& [node, index] : context.graphs.at(graph).indices) context.nodes.remove(node);
    context.graphs.remove(graph);
  });
}

CUresult cuGraphAddKernelNode_v2(CUgraphNode* node, CUgraph graph, const CUgraphNode* dependencies, size_t count,
                                 const CUDA_KERNEL_NODE_PARAMS_v2* parameters) {
  return in_context([&](Context& context, Call&) {
    require(node != nullptr && parameters != nullptr && (count == 0 || dependencies != nullptr));
    Graph& owner = context.graphs.at(graph);
    std::vector<size_t> earlier(count);
    for (size_t index = 0; index < count; ++index) earlier[index] = index_of(owner, dependencies[index]);
    std::ranges::sort(earlier);
    require(std::ranges::adjacent_find(earlier) == earlier.end());
    const size_t index = owner.nodes.size();
    owner.nodes.push_back({prepare(context, *parameters), count});
    for (const size_t dependency : earlier) owner.nodes[dependency].dependents.push_back(index);
    *node = context.nodes.add(graph);
    owner.indices[*node] = index;
  });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long flags) {
  return in_context([&](Context& context, Call&) {
    require(executable != nullptr);
    require(flags == 0, CUDA_ERROR_NOT_SUPPORTED);
    *executable = context.executables.add(context.graphs.at(graph));
    ++driver().counters.graph_instantiations;
  });
}

CUresult cuGraphExecKernelNodeSetParams_v2(CUgraphExec executable, CUgraphNode node,
                                           const CUDA_KERNEL_NODE_PARAMS_v2* parameters) {
  return in_context([&](Context& context, Call&) {
    require(parameters != nullptr);
    Graph& graph = context.executables.at(executable);
    context.nodes.at(node);  // A node dies with its graph, though the executable lives on.
    graph.nodes[index_of(graph, node)].launch = prepare(context, *parameters);
    ++driver().counters.node_updates;
  });
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  return in_context([&](Context& context, Call&) {
    Graph& graph = context.executables.at(executable);
    graph.last_launch = context.queue.add(context.stream(stream), Sequence(shuffled_launches(graph), context.memory),
                                          {graph.last_launch});
    ++driver().counters.launch_calls;
    ++driver().counters.graph_launches;
  });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  return in_context([&](Context& context, Call&) { context.executables.remove(executable); });
}
