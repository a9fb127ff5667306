#include "runtime/solvers/formulas.h"

#include <algorithm>

namespace pullback::runtime {
namespace {

using Term = Formula::Term;

bool has_open_length(const Field& field) { return field.layout().rank() == 1; }

// Views of one field share the buffer of the first.
size_t first_alike(std::span<const View> views, size_t which) {
  return std::ranges::find(views, views[which].field, &View::field) - views.begin();
}

std::vector<SharedField> fields_of(std::span<const View> views) {
  std::vector<SharedField> fields;
  for (size_t i = 0; i < views.size(); ++i) {
    if (first_alike(views, i) == i) fields.push_back(views[i].field);
  }
  return fields;
}

std::vector<Scalar> arguments_of(const Formulas::Call& call) {
  std::vector<Scalar> arguments;
  arguments.push_back(Scalar::of_int(Type::I32, call.count < 0 ? call.views[0].field->layout().cells() : call.count));
  for (const double number : call.numbers) arguments.push_back(Scalar::of_float(Type::F64, number));
  return arguments;
}

template <class... Parts>
void append(std::string& key, const Parts&... parts) {
  (key.append(reinterpret_cast<const char*>(&parts), sizeof(parts)), ...);
}

}  // namespace

Term Term::like(double number) const {
  const Type type = value.type;
  return {builder, builder->constant(type, is_float(type) ? Scalar::of_float(type, number)
                                                          : Scalar::of_int(type, static_cast<int64_t>(number)))};
}

compiler::Place Formula::Array::place(const Index& index) const {
  return {buffer_, view_->component < 0 ? index.component : view_->component, view_->plane};
}

std::vector<compiler::Value> Formula::Array::address(const Index& index) const {
  std::vector<compiler::Value> indices;
  for (const compiler::Layout::Axis& axis : view_->field->layout().axes())
    indices.push_back((index.axes.at(indices.size()) + axis.first).value);
  return indices;
}

Term Formula::Array::operator[](const Index& index) const {
  return {builder_, builder_->load(place(index), address(index))};
}

void Formula::Array::store(const Index& index, Term term) const {
  builder_->store(place(index), address(index), term.value);
}

void Formula::Array::add(const Index& index, Term term) const {
  builder_->atomic(compiler::Op::Add, place(index), address(index), term.value);
}

Formula::Formula(compiler::Builder& builder, std::span<const View> views, size_t numbers)
    : builder_(builder), count_(builder.add_parameter(Type::I32)), arrays_(views.size()) {
  while (numbers_.size() < numbers) numbers_.push_back(builder.add_parameter(Type::F64));
  for (size_t i = 0; i < views.size(); ++i) {
    const size_t first = first_alike(views, i);
    Array& array = arrays_[i];
    array.builder_ = &builder;
    array.view_ = &views[i];
    array.buffer_ = first == i ? builder.add_buffer(views[i].field->buffer()) : arrays_[first].buffer_;
    if (first == i && has_open_length(*views[i].field)) builder.open_axes(array.buffer_, std::array{0}, std::array{0});
  }
}

Term Formula::integer(int64_t value) const {
  return {&builder_, builder_.constant(Type::I32, Scalar::of_int(Type::I32, value))};
}

void Formula::for_each(const std::function<void(const Index&)>& body) {
  const View& model = *arrays_.front().view_;
  const compiler::Layout& layout = model.field->layout();
  std::vector<compiler::Builder::Range> ranges;
  for (const compiler::Layout::Axis& axis : layout.axes())
    ranges.emplace_back(integer(0).value, has_open_length(*model.field) ? count_ : integer(axis.extent).value);
  std::vector<Term> indices;
  for (const compiler::Value index : builder_.begin_for(ranges)) indices.push_back({&builder_, index});
  for (int component = 0; component < (model.component < 0 ? layout.components() : 1); ++component)
    body({indices, component});
  builder_.end_loop();
}

void Formula::loop(Term begin, Term end, const std::function<void(Term)>& body) {
  body({&builder_, builder_.begin_for(std::array{compiler::Builder::Range(begin.value, end.value)}).front()});
  builder_.end_loop();
}

void Formula::when(Term condition, const std::function<void()>& body) {
  builder_.begin_if(condition.value);
  body();
  builder_.end_if();
}

const std::shared_ptr<KernelCode>& Formulas::compile(const Site& site, const Call& call, Body body) {
  key_.clear();
  append(key_, body, site.position.line, site.name.size(), site.position.file.size());
  key_.append(site.name).append(site.position.file);
  for (size_t i = 0; i < call.views.size(); ++i) {
    const auto& [field, plane, component] = call.views[i];
    const compiler::Layout& layout = field->layout();
    append(key_, first_alike(call.views, i), plane, component, field->type(), field->has_gradient(),
           field->buffer().is_borrowed, layout.components(), layout.rank());
    for (const compiler::Layout::Axis& axis : layout.axes())
      append(key_, axis.first, axis.stride, has_open_length(*field) ? 0 : axis.extent);
  }
  std::shared_ptr<KernelCode>& code = codes_[key_];
  if (!code) {
    compiler::Builder builder(site.name, Type::F64);
    builder.set_position(site.position);
    Formula formula(builder, call.views, call.numbers.size());
    body(formula);
    code = session_.compile(builder.finish());
  }
  return code;
}

void Formulas::launch(const Site& site, const Call& call, Body body) {
  CallNumbers numbers;
  if (call.tracked) numbers.arguments.push_back({1, call.tracked});
  session_.launch(std::make_shared<Program>(compile(site, call, body), fields_of(call.views)), arguments_of(call),
                  call.tracked ? &numbers : nullptr);
}

void Formulas::run(Backstage& backstage, const Call& call, Body body) {
  static const Site kSite{"solver"};
  const Program program(compile(kSite, call, body), fields_of(call.views));
  std::vector<Scalar> parameters;
  program.bind(arguments_of(call), 0, parameters);
  KernelCode& code = program.code();
  Launch launch = backstage.begin(code, program.fields(), parameters);
  for (size_t task = 0; task < code.task_count(); ++task) {
    launch.range = code.range_of(task, parameters, backstage.space(), launch.locals);
    backstage.run(code.plain(task), launch);
  }
}

void Formulas::assign(const Site& site, const View& target, const View& source) {
  launch(site, {{target, source}}, [](Formula& f) {
    const auto [to, from] = f.arrays<2>();
    f.for_each([&](const Formula::Index& i) { to.store(i, from[i]); });
  });
}

}  // namespace pullback::runtime
