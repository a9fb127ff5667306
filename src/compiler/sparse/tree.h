// What a kernel knows of the sparse trees that it uses.
#pragma once

#include <map>
#include <set>
#include <vector>

#include "compiler/ir/emitter.h"
#include "compiler/sparse/node.h"

namespace pullback::compiler {

/// Declares the fields behind the nodes as buffers of the kernel, and gives their numbers.
class Directory {
 public:
  enum class Part : uint8_t {
    /// A flag for each cell, on the node itself. For a dynamic node, the length of each list, on its parent.
    Activity,
    // Of a pager.
    Table,
    Keys,
  };

  virtual int declare(const Node& node, Part part) = 0;
  /// The user's fields on the node.
  virtual std::vector<int> declare_placed(const Node& node) = 0;
  /// Makes a field like the node's flags, for a buffer that the caller adds after all the others.
  virtual void add_copy(const Node& node) = 0;
  virtual std::vector<const Node*> children(const Node& node) = 0;

 protected:
  ~Directory() = default;
};

/// The `immediate` of a write to a sparse field that is not an ordinary one.
enum SparseWrite : uint16_t {
  kActivates = 0x1000,    ///< To a node's flag.
  kDeactivates = 0x2000,  ///< A zero. It activates nothing, and needs no memory.
  kAppends = 0x4000,      ///< Its list has just been lengthened for it.
};

/// A loop over the active cells of a node.
struct SparseLoop {
  const Node* node;
  std::vector<Value> coordinates;
  Value first_index;  ///< Of the loop in the IR.
  Value flag;         ///< What tells it whether the cell is active. None for a list.
  // If it runs over a pool.
  Value slot;
  Value cell;
};

struct SparseUses {
  struct Pager {
    int table;  ///< A buffer.
    int slots;  ///< A parameter.
  };

  std::map<int, const Node*> nodes;  ///< Of the buffers, which are still as users index them.
  std::map<const Node*, int> activity;
  std::map<const Node*, Pager> pagers;
  std::vector<SparseLoop> loops;
  std::set<const Node*> never_activated;
  /// Whether the kernel asks if cells are active, and whether it deactivates any.
  bool asks = false;
  bool deactivates = false;
};

/// The coordinates in `ancestor` of a cell of `node`.
inline std::vector<Value> coarsen(Emitter& e, const Node& node, std::span<const Value> cell, const Node& ancestor) {
  std::vector<Value> coarse;
  for (const auto& [axis, scale] : node.scales_to(ancestor))
    coarse.push_back(e.apply(Op::FloorDiv, cell[axis], e.number(Type::I32, scale)));
  return coarse;
}

}  // namespace pullback::compiler
