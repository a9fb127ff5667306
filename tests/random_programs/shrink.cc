// Greedy: tries each deletion and each replacement by something smaller, and keeps those under which the program still
// fails. None of them can make an index out of range or a reference to a loop that is gone.
#include <utility>

#include "check.h"
#include "nodes.h"

namespace pullback::random_programs {
namespace {

class Shrinker {
 public:
  Shrinker(Program& program, const std::function<bool(const Program&)>& fails) : program_(program), fails_(fails) {}

  bool pass() {
    progress_ = false;
    delete_from(program_.actions);
    for (Node& kernel : program_.kernels) shrink(kernel);
    return progress_;
  }

 private:
  template <class T>
  bool attempt(T& part, T smaller) {
    std::swap(part, smaller);
    const bool kept = fails_(program_);
    if (!kept) std::swap(part, smaller);
    progress_ = progress_ || kept;
    return kept;
  }

  template <class T>
  void delete_from(std::vector<T>& list) {
    for (auto i = std::ssize(list) - 1; i >= 0; --i) {
      std::vector<T> shorter = list;
      shorter.erase(shorter.begin() + i);
      attempt(list, std::move(shorter));
    }
  }

  void shrink(Node& node) {
    if (node.kind == Kind::Fixed || node.kind == Kind::Number) return;
    if (node.kind == Kind::Block) delete_from(node.children);
    if (node.sort == Sort::Real && attempt(node, real(0.75))) return;
    if (node.sort == Sort::Whole && attempt(node, whole(0))) return;
    if (node.kind == Kind::Apply || node.kind == Kind::Select || node.kind == Kind::If) {
      for (size_t i = 0; i < node.children.size(); ++i) {
        if (node.children[i].sort == node.sort && attempt(node, node.children[i])) return shrink(node);
      }
    }
    const bool has_target = node.kind == Kind::Assign || node.kind == Kind::Update || node.kind == Kind::Exchange;
    for (size_t i = has_target ? 1 : 0; i < node.children.size(); ++i) shrink(node.children[i]);
    for (size_t i = 0; has_target && i < node.children[0].children.size(); ++i) shrink(node.children[0].children[i]);
  }

  Program& program_;
  const std::function<bool(const Program&)>& fails_;
  bool progress_ = false;
};

}  // namespace

Program shrink(Program program, const std::function<bool(const Program&)>& fails) {
  for (Shrinker shrinker(program, fails); shrinker.pass();) {
  }
  return program;
}

}  // namespace pullback::random_programs
