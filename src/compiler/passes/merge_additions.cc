// Within a block, the additions to one element form a *run* until something else may touch that element. A run with
// several additions, or one in a loop, adds into a variable instead, and one atomic after its last statement adds
// that to memory. Outer blocks go first, so that a sum leaves as many loops as it can.
#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <unordered_map>

#include "compiler/analysis/accesses.h"
#include "compiler/ir/emitter.h"
#include "compiler/passes/passes.h"

namespace pullback::compiler {
namespace {

struct Run {
  std::vector<const Access*> additions;
  size_t first = 0;  // Statements of the block.
  size_t last = 0;
  Variable sum;
  // An element that no addition reached may be out of range, or another iteration's. Runs whose additions sit in the
  // same blocks, as the components of a vector do, share this flag. A run that is always reached has none.
  Variable reached;
};

class Merger {
 public:
  Merger(const Signature& signature, const Task& original, Task& task)
      : signature_(signature), accesses_(original), task_(task) {}

  // `original` is the same block in the analysed copy of the task.
  void merge(const Block& original, Block& block, size_t loop_depth) {
    for (const Value argument : original.arguments) visible_[argument] = true;
    std::vector<Run> runs = find_runs(original, loop_depth);
    std::multimap<size_t, Run*> starts;
    std::multimap<size_t, Run*> ends;
    std::map<std::tuple<size_t, size_t, std::set<const Block*>>, Variable> flags;
    for (Run& run : runs) {
      std::set<const Block*> homes;
      for (const Access* addition : run.additions) homes.insert(addition->block);
      if (!homes.contains(&original)) {
        run.reached =
            flags.try_emplace({run.first, run.last, homes}, Variable{task_.value_count++, Type::Bool}).first->second;
      }
      for (const Access* addition : run.additions) merged_[addition->instruction] = &run;
      starts.emplace(run.first, &run);
      ends.emplace(run.last, &run);
    }
    size_t statement = 0;
    rewrite_block(task_, block, [&](Emitter& emitter, Instruction& instruction) {
      const Instruction& twin = original.instructions[statement];
      for (auto [at, end] = starts.equal_range(statement); at != end; ++at) start(emitter, *at->second);
      for (size_t i = 0; i < twin.regions.size(); ++i) {
        merge(twin.regions[i], instruction.regions[i], loop_depth + (twin.op == Op::Loop ? 1 : 0));
      }
      if (const auto found = merged_.find(&twin); found != merged_.end()) {
        const Run& run = *found->second;
        emitter.set(run.sum, emitter.apply(Op::Add, emitter.get(run.sum), twin.operands.back()));
        if (run.reached.id >= 0) emitter.set(run.reached, emitter.number(Type::Bool, 1));
      } else {
        emitter.append(std::move(instruction));
      }
      for (auto [at, end] = ends.equal_range(statement); at != end; ++at) finish(emitter, *at->second);
      ++statement;
    });
  }

 private:
  static void start(Emitter& emitter, Run& run) {
    run.sum = emitter.declare(emitter.number(run.additions[0]->instruction->operands.back().type, 0));
    if (run.reached.id >= 0) emitter.set(run.reached, emitter.number(Type::Bool, 0));
  }

  static void finish(Emitter& emitter, const Run& run) {
    const Instruction& model = *run.additions[0]->instruction;
    emitter.set_position(model.position);
    emitter.when(run.reached.id >= 0 ? emitter.get(run.reached) : emitter.number(Type::Bool, 1),
                 [&] { emitter.atomic(Op::Add, model.place, model.indices(), emitter.get(run.sum)); });
  }

  bool is_half(Place place) const { return signature_.buffers[place.buffer].type_on(place.plane) == Type::F16; }

  std::vector<const Access*> accesses_in(const Instruction& statement) const {
    std::vector<const Access*> found;
    const auto collect = [&](const Instruction& instruction) {
      if (is_access(instruction.op)) found.push_back(&accesses_.of(instruction));
    };
    collect(statement);
    for (const Block& region : statement.regions) walk(region, collect);
    return found;
  }

  std::vector<Run> find_runs(const Block& block, size_t loop_depth) {
    std::vector<Run> runs;
    std::map<size_t, std::map<std::vector<int32_t>, size_t>> open;  // By bucket and indices.
    for (size_t statement = 0; statement < block.instructions.size(); ++statement) {
      const std::vector<const Access*> touched = accesses_in(block.instructions[statement]);
      std::map<size_t, std::vector<const Access*>> observers;  // By bucket.
      for (const Access* access : touched) {
        if (!access->only_adds()) observers[accesses_.bucket_of(*access)].push_back(access);
      }
      const auto interrupts = [&](const Access& addition) {
        const auto found = observers.find(accesses_.bucket_of(addition));
        const auto aliases = [&](const Access* other) { return accesses_.may_alias(addition, *other, loop_depth); };
        return found != observers.end() &&
               (found->second.size() > Accesses::kMaxComparisons || std::ranges::any_of(found->second, aliases));
      };
      for (const auto& [bucket, accesses] : observers) {
        if (open[bucket].size() > Accesses::kMaxComparisons) open[bucket].clear();
        std::erase_if(open[bucket], [&](const auto& entry) { return interrupts(*runs[entry.second].additions[0]); });
      }
      for (const Access* access : touched) {
        const std::span<const Value> indices = access->instruction->indices();
        if (!access->only_adds() || is_half(access->place()) || merged_.contains(access->instruction) ||
            interrupts(*access) || !std::ranges::all_of(indices, [&](Value index) { return visible_.at(index); })) {
          continue;
        }
        std::vector<int32_t> key;
        for (const Value index : indices) key.push_back(index.id);
        const auto [entry, is_new] = open[accesses_.bucket_of(*access)].try_emplace(std::move(key), runs.size());
        if (is_new) runs.push_back({.first = statement});
        runs[entry->second].additions.push_back(access);
        runs[entry->second].last = statement;
      }
      for (const Value result : block.instructions[statement].results) visible_[result] = true;
    }
    std::erase_if(runs, [&](const Run& run) {
      return run.additions.size() == 1 && run.additions[0]->loops.size() == loop_depth;
    });
    return runs;
  }

  const Signature& signature_;
  Accesses accesses_;
  Task& task_;
  ValueMap<bool> visible_;
  std::unordered_map<const Instruction*, const Run*> merged_;
};

}  // namespace

void merge_additions(const Signature& signature, Task& task) {
  // Other threads may look at a sum after a barrier.
  if (task.block_size != 0) return;
  const Task original = task;
  Merger(signature, original, task).merge(original.body, task.body, 0);
}

}  // namespace pullback::compiler
