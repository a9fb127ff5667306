#include "instance.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "runtime/sparse/sparse_kernel.h"

namespace pullback::random_programs {
namespace {

using compiler::Builder;
using compiler::Scalar;
using compiler::Type;
using compiler::Value;
using compiler::Variable;
using runtime::Plane;

Type type_of(const Program& program, Sort sort) {
  return sort != Sort::Real ? Type::I32 : program.single_precision ? Type::F32 : Type::F64;
}

std::vector<int> nesting_of(const FieldSpec& spec) {
  std::vector<int> nesting(spec.shape.size());
  std::iota(nesting.begin(), nesting.end(), 0);
  if (spec.transposed) std::ranges::reverse(nesting);
  return nesting;
}

// Operands are translated in the order in which the reference evaluates them.
class Translator {
 public:
  Translator(const Program& program, const std::vector<std::shared_ptr<runtime::Field>>& fields,
             std::span<const std::shared_ptr<runtime::SparseField>> sparse, int open_axes)
      : program_(program),
        open_axes_(open_axes),
        builder_("random", type_of(program, Sort::Real)),
        time_(builder_.add_parameter(Type::I32)),
        factor_(builder_.add_parameter(type_of(program, Sort::Real))) {
    for (size_t id = 0; id < fields.size(); ++id) {
      if (sparse[id]) {
        sparse_.declare(*sparse[id]);
      } else {
        add_field(program.fields[id], fields_.emplace_back(fields[id])->buffer());
      }
    }
    declare_locals(0, 0);
  }

  std::shared_ptr<runtime::Program> translate(const Node& body, runtime::Session& session) {
    execute(body);
    compiler::DemandMarks marks;
    compiler::Kernel kernel = sparse_.builder().finish(marks);
    return std::make_shared<runtime::Program>(session.compile(std::move(kernel), std::move(marks)), fields_);
  }

 private:
  struct Locals {
    std::array<Variable, kReals> reals;
    std::array<Variable, kWholes> wholes;
  };

  // The kernel is built for other lengths than it runs on, so that code which relies on those goes wrong.
  void add_field(const FieldSpec& spec, compiler::Buffer buffer) {
    std::vector<int64_t> shape = spec.shape;
    std::vector<int> axes;
    for (int axis = 0; axis < std::ssize(shape); ++axis) {
      if ((open_axes_ >> axis & 1) == 0) continue;
      axes.push_back(axis);
      shape[axis] = shape[axis] % 2 == 0 ? shape[axis] / 4 : shape[axis] + 9;
    }
    buffer.layout = {shape, std::vector<int64_t>(shape.size()), nesting_of(spec), spec.components};
    builder_.open_axes(builder_.add_buffer(std::move(buffer)), axes, nesting_of(spec));
  }

  Value number(Sort sort, double value) {
    const Type type = type_of(program_, sort);
    return builder_.constant(type, Scalar::of_float(type, value));
  }

  void declare_locals(int first_real, int first_whole) {
    for (int id = first_real; id < kReals; ++id)
      locals_.reals[id] = builder_.declare(number(Sort::Real, initial_real(id)));
    for (int id = first_whole; id < kWholes; ++id) locals_.wholes[id] = builder_.declare(number(Sort::Whole, id));
  }

  std::vector<Value> operands_of(const Node& node) {
    std::vector<Value> values;
    values.reserve(node.children.size());
    for (const Node& child : node.children) values.push_back(evaluate(child));
    return values;
  }

  // Calls `use` on the variable that a node names: for an entry of the vector, under a branch for each index.
  template <class Use>
  void with_variable(const Node& node, const Use& use) {
    if (node.kind == Kind::Variable)
      return use(node.sort == Sort::Real ? locals_.reals[node.id] : locals_.wholes[node.id]);
    const Value position = evaluate(node.children[0]);
    for (int id = kSharedReals; id < kReals; ++id) {
      builder_.begin_if(builder_.binary(Op::Eq, position, number(Sort::Whole, id - kSharedReals)));
      use(locals_.reals[id]);
      builder_.end_if();
    }
  }

  Value call(const Node& node) {
    const Builder::Scope scope = builder_.begin_scope();
    calls_.emplace_back(scope, builder_.declare_before(scope, type_of(program_, Sort::Real)));
    const Variable result = calls_.back().second;
    execute(node.children[0]);
    builder_.set(result, evaluate(node.children[1]));
    calls_.pop_back();
    builder_.end_scope();
    return builder_.get(result);
  }

  Value write(const Node& node) {
    const Node& target = node.children[0];
    const Value value = evaluate(node.children[1]);
    if (target.kind != Kind::Element) {
      with_variable(target, [&](Variable variable) {
        if (node.kind == Kind::Assign) return builder_.set(variable, value);
        builder_.atomic(node.op, variable, value);
      });
    } else if (node.kind == Kind::Assign) {
      builder_.store({target.id, target.component}, operands_of(target), value);
    } else {
      return builder_.atomic(node.op, {target.id, target.component}, operands_of(target), value);
    }
    return {};
  }

  Value evaluate(const Node& node) {
    if (node.kind == Kind::Exchange) return write(node);
    if (node.kind == Kind::Call) return call(node);
    if (node.kind == Kind::Variable || node.kind == Kind::Entry) {
      const Variable found = builder_.declare(number(node.sort, 0));
      with_variable(node, [&](Variable variable) { builder_.set(found, builder_.get(variable)); });
      return builder_.get(found);
    }
    const std::vector<Value> operands = operands_of(node);
    switch (node.kind) {
      case Kind::Number: return number(node.sort, node.number);
      case Kind::Parameter: return node.sort == Sort::Real ? factor_ : time_;
      case Kind::Index: return indices_[node.id];
      case Kind::Element: return builder_.load({node.id, node.component}, operands);
      case Kind::Random: return builder_.random(type_of(program_, Sort::Real));
      case Kind::Apply:
        if (node.sort == Sort::Whole && (node.op == Op::FloorDiv || node.op == Op::Mod))
          return divide(node.op, operands[0], operands[1]);
        return operands.size() == 1 ? builder_.unary(node.op, operands[0])
                                    : builder_.binary(node.op, operands[0], operands[1]);
      case Kind::Convert: return builder_.cast(operands[0], type_of(program_, node.sort));
      case Kind::Select: return builder_.select(operands[0], operands[1], operands[2]);
      case Kind::Wrap: return builder_.binary(Op::Mod, operands[0], number(Sort::Whole, node.id));
      default: return operands[0];
    }
  }

  // What a divisor of zero gives is thrown away, so it is no fault.
  Value divide(Op op, Value a, Value b) {
    return builder_.select(b, builder_.binary(op, a, b), op == Op::Mod ? a : number(Sort::Whole, 0));
  }

  void counted_loop(const Node& node) {
    std::vector<Builder::Range> ranges;
    if (node.kind == Kind::For) {
      const Value begin = evaluate(node.children[0]);
      ranges.emplace_back(begin, evaluate(node.children[1]));
    }
    for (size_t axis = 0; node.kind == Kind::Parallel && axis + 1 < node.children.size(); ++axis) {
      Value end = evaluate(node.children[axis]);
      // The same bound, but one that the host works out at the launch.
      if ((open_axes_ >> axis & 1) != 0) end = builder_.binary(Op::Sub, builder_.binary(Op::Add, end, time_), time_);
      ranges.emplace_back(number(Sort::Whole, 0), end);
    }
    const Locals outer = locals_;
    for (const Value index : builder_.begin_for(ranges, node.kind == Kind::For)) indices_.push_back(index);
    if (node.kind == Kind::Parallel) declare_locals(kSharedReals, kSharedWholes);
    execute(node.children.back());
    builder_.end_loop();
    indices_.resize(indices_.size() - ranges.size());
    locals_ = outer;
  }

  void while_loop(const Node& node) {
    const auto break_unless = [&](Value condition) {
      builder_.begin_if(condition);
      builder_.begin_else();
      builder_.break_loop();
      builder_.end_if();
    };
    const Variable trips = builder_.declare(number(Sort::Whole, 0));
    builder_.begin_while();
    break_unless(
        builder_.binary(Op::Lt, builder_.atomic(Op::Add, trips, number(Sort::Whole, 1)), number(Sort::Whole, node.id)));
    break_unless(evaluate(node.children[0]));
    execute(node.children[1]);
    builder_.end_loop();
  }

  void execute(const Node& node) {
    switch (node.kind) {
      case Kind::Assign:
      case Kind::Update: write(node); return;
      case Kind::If:
        builder_.begin_if(evaluate(node.children[0]));
        execute(node.children[1]);
        builder_.begin_else();
        execute(node.children[2]);
        builder_.end_if();
        return;
      case Kind::For:
      case Kind::Parallel: return counted_loop(node);
      case Kind::While: return while_loop(node);
      case Kind::Break: return builder_.break_loop();
      case Kind::Continue: return builder_.continue_loop();
      case Kind::Return: {
        const Value value = evaluate(node.children[0]);
        builder_.set(calls_.back().second, value);
        return builder_.leave(calls_.back().first);
      }
      default:
        for (const Node& child : node.children) execute(child);
    }
  }

  const Program& program_;
  int open_axes_;
  Builder builder_;
  std::vector<std::shared_ptr<runtime::Field>> fields_;
  runtime::SparseKernel sparse_{builder_, [this](const auto& field, int /*buffer*/) { fields_.push_back(field); }};
  Value time_;
  Value factor_;
  Locals locals_;
  std::vector<Value> indices_;
  std::vector<std::pair<Builder::Scope, Variable>> calls_;
};

}  // namespace

Instance::Instance(const Program& program, const runtime::Options& options, int open_axes)
    : program_(program), runtime_(options) {
  for (const FieldSpec& spec : program.fields) {
    const std::string name = fmt::format("f{}", fields_.size());
    const compiler::Layout layout(spec.shape, std::vector<int64_t>(spec.shape.size()), nesting_of(spec),
                                  spec.components);
    sparse_.push_back(spec.tree.empty() ? nullptr : place(spec, name));
    fields_.push_back(sparse_.back() ? sparse_.back()->memory
                                     : runtime_.make_field(name, type_of(program, spec.sort), layout));
    if (spec.has_gradient) fields_.back()->add_gradient();
  }
  for (const Node& kernel : program.kernels)
    kernels_.push_back(Translator(program, fields_, sparse_, open_axes).translate(kernel, runtime_));
}

std::shared_ptr<runtime::SparseField> Instance::place(const FieldSpec& spec, std::string name) {
  auto node = std::make_shared<runtime::SparseNode>();
  for (const LevelSpec& level : spec.tree) {
    std::vector<int> letters;
    std::vector<int64_t> lengths;
    for (int axis = 0; axis < std::ssize(level.lengths); ++axis) {
      if (level.lengths[axis] == 0) continue;
      letters.push_back(axis);
      lengths.push_back(level.lengths[axis]);
    }
    node = node->add_child(runtime_, level.kind, letters, lengths, /*chunk=*/1);
  }
  return node->place(runtime_, std::move(name), type_of(program_, spec.sort), {}, spec.components);
}

std::pair<int64_t, int> Instance::locate(size_t id, int64_t entry, bool wanted) {
  const FieldSpec& spec = program_.fields[id];
  const auto component = static_cast<int>(entry % spec.components);
  std::vector<int32_t> cell(spec.shape.size());
  entry /= spec.components;
  for (size_t axis = cell.size(); axis-- > 0; entry /= spec.shape[axis])
    cell[axis] = static_cast<int32_t>(entry % spec.shape[axis]);
  if (!fields_[id]->pages) return {fields_[id]->layout().cell(cell).value_or(0), component};
  if (wanted) sparse_[id]->reserve(runtime_, cell, 1);
  return {sparse_[id]->locate(runtime_, cell, /*wanted=*/false) + component, 0};
}

// Zeros get no memory in a sparse field.
void Instance::upload(size_t id, runtime::Field& array, const std::vector<double>& numbers) {
  std::vector<std::pair<int64_t, int>> places;
  places.reserve(numbers.size());
  for (int64_t entry = 0; entry < std::ssize(numbers); ++entry)
    places.push_back(locate(id, entry, numbers[entry] != 0));
  std::vector<std::byte> image(array.bytes());
  for (size_t entry = 0; entry < numbers.size(); ++entry) {
    const int64_t element = places[entry].second * array.layout().plane() + places[entry].first;
    Scalar::of_float(array.type(), numbers[entry]).write(array.type(), &image[element * size_of(array.type())]);
  }
  array.space().upload(array.whole(), image.data());
}

void Instance::set(Plane plane, const Arrays& arrays) {
  runtime_.set_repetition({.deterministic = runtime_.repetition().deterministic});
  for (size_t id = 0; id < fields_.size(); ++id) {
    if (plane == Plane::Primal || fields_[id]->has_gradient()) upload(id, fields_[id]->require(plane), arrays[id]);
  }
}

Arrays Instance::get(Plane plane, Plane of_that) {
  Arrays arrays;
  for (size_t id = 0; id < fields_.size(); ++id) {
    runtime::Field& field = *fields_[id];
    std::vector<double>& numbers = arrays.emplace_back(program_.fields[id].initial.size());
    if (field.find(plane) == nullptr || field.find(plane)->find(of_that) == nullptr) continue;
    const std::vector<double> elements = field.find(plane)->find(of_that)->numbers();
    for (int64_t entry = 0; entry < std::ssize(numbers); ++entry) {
      const auto [cell, component] = locate(id, entry, /*wanted=*/false);
      numbers[entry] = elements[component * field.layout().plane() + cell];
    }
  }
  return arrays;
}

void Instance::for_each_entry(const VisitEntry& visit) {
  for (size_t id = 0; id < fields_.size(); ++id) {
    for (size_t entry = 0; entry < program_.fields[id].initial.size(); ++entry) {
      const auto [cell, component] = locate(id, static_cast<int64_t>(entry), /*wanted=*/true);
      visit(id, entry, fields_[id], cell, component);
    }
  }
}

void Instance::seed_duals(const Arrays& arrays) {
  for (size_t id = 0; id < fields_.size(); ++id) {
    if (fields_[id]->has_gradient()) upload(id, runtime_.shown(*fields_[id], Plane::Dual), arrays[id]);
  }
}

void Instance::run_actions() {
  for (const Action& action : program_.actions) {
    if (action.kind == Action::Kind::Launch) {
      const Scalar arguments[] = {Scalar::of_int(Type::I32, action.time),
                                  Scalar::of_float(type_of(program_, Sort::Real), action.value)};
      runtime_.launch(kernels_[action.id], arguments);
      continue;
    }
    const std::shared_ptr<runtime::Field>& field = fields_[action.id];
    const Scalar value = Scalar::of_float(field->type(), action.value);
    const auto write = [&](int64_t entry) {
      const auto [cell, component] = locate(action.id, entry, /*wanted=*/true);
      runtime_.write(field, Plane::Primal, cell, component, value);
    };
    if (action.kind == Action::Kind::Write) {
      write(action.element);
    } else if (field->pages) {
      for (int64_t entry = 0; entry < std::ssize(program_.fields[action.id].initial); ++entry) write(entry);
    } else {
      runtime_.fill(field, Plane::Primal, std::vector(field->layout().components(), value));
    }
  }
}

}  // namespace pullback::random_programs
