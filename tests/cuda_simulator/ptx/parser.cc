// Reads directives and declarations, and hands each instruction to Statement.
#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "machine/error.h"
#include "machine/source.h"
#include "ptx/lexer.h"
#include "ptx/module.h"
#include "ptx/scope.h"
#include "ptx/statement.h"

namespace pullback::simulator {
namespace {

constexpr int kMaxNesting = 64;

enum class Linkage : uint8_t { Private, Visible, Weak, External };

struct Declaration {
  std::string_view name;
  Type type = B8;
  uint32_t alignment = 0;
  uint32_t size = 0;  // 0 for `name[]`.
};

// Puts it at the end of `used` bytes.
Extent append(uint32_t& used, const Declaration& declaration) {
  const uint32_t offset = (used + declaration.alignment - 1) / declaration.alignment * declaration.alignment;
  used = offset + declaration.size;
  return {offset, declaration.size};
}

bool same_sizes(const std::vector<Extent>& a, const std::vector<Extent>& b) {
  return std::ranges::equal(a, b, [](Extent x, Extent y) { return x.offset == y.offset && x.size == y.size; });
}

class Parser {
 public:
  Parser(Module& module, Unit& exported, size_t start, size_t end)
      : module_(module), exported_(exported), lexer_(std::string_view(module.program->text).substr(0, end), start) {}

  void parse_unit() {
    parse_header();
    while (!lexer_.peek().empty()) {
      if (skip_annotation()) continue;
      Linkage linkage = Linkage::Private;
      if (lexer_.accept(".visible")) {
        linkage = Linkage::Visible;
      } else if (lexer_.accept(".weak")) {
        linkage = Linkage::Weak;
      } else if (lexer_.accept(".extern")) {
        linkage = Linkage::External;
      }
      const std::string_view word = lexer_.next();
      if (word == ".entry" || word == ".func") {
        parse_function(word == ".entry", linkage);
      } else if (word == ".global" || word == ".const" || word == ".shared") {
        const Space space = word == ".global" ? Space::Global : word == ".const" ? Space::Constant : Space::Shared;
        const Declaration declaration = parse_declaration();
        Variable& variable = declare(declaration.name, linkage, module_.variables, &Unit::variables);
        parse_variable(variable, declaration, space, linkage);
      } else {
        lexer_.fail(fmt::format("unknown directive '{}'", word));
      }
    }
  }

 private:
  void parse_header() {
    lexer_.expect(".version");
    const std::string_view version = lexer_.next();
    if (version.size() != 3 || version[1] != '.') lexer_.fail("expected a version such as 8.0");
    const int limit = module_.target.ptx_version;
    if ((version[0] - '0') * 10 + (version[2] - '0') > limit) {
      throw Error(
          CUDA_ERROR_UNSUPPORTED_PTX_VERSION,
          fmt::format("unsupported .version {}; this driver reads up to {}.{}", version, limit / 10, limit % 10));
    }
    lexer_.expect(".target");
    const std::string_view target = lexer_.next();
    if (!target.starts_with("sm_")) lexer_.fail("expected a target such as sm_75");
    if (Lexer(target, 3).integer() > module_.target.capability) {
      lexer_.fail(fmt::format("the target is newer than the device, which is sm_{}", module_.target.capability));
    }
    lexer_.expect(".address_size");
    lexer_.expect("64");
  }

  bool skip_annotation() {
    if (lexer_.accept(".pragma")) {
      do {
        if (!lexer_.next().starts_with('"')) lexer_.fail("expected a string");
      } while (lexer_.accept(","));
      lexer_.expect(";");
      return true;
    }
    if (!lexer_.accept(".file") && !lexer_.accept(".loc")) return false;
    lexer_.skip_line();
    return true;
  }

  // Units share the one object for a name that is not private, so linking has nothing to look up.
  template <class T>
  T& declare(std::string_view name, Linkage linkage, std::deque<T>& all,
             std::unordered_map<std::string_view, T*> Unit::* table) {
    T*& known = (unit_.*table)[name];
    if (known == nullptr && linkage != Linkage::Private) known = (exported_.*table)[name];
    if (known == nullptr) known = &create(name, all);
    if (linkage != Linkage::Private) (exported_.*table)[name] = known;
    return *known;
  }

  template <class T>
  T& create(std::string_view name, std::deque<T>& all) {
    T& symbol = all.emplace_back();
    symbol.name = name;
    symbol.address = module_.new_constant();
    return symbol;
  }

  // Returns where the definition goes. One that loses to an earlier one is read into `discarded`.
  template <class T>
  T& define(T& symbol, Linkage linkage, T& discarded) {
    const bool weak = linkage == Linkage::Weak;
    if (symbol.defined && !weak && !symbol.weak) lexer_.fail(fmt::format("'{}' is defined twice", symbol.name));
    T& winner = symbol.defined && weak ? discarded : symbol;
    T fresh;
    static_cast<Symbol&>(fresh) = symbol;
    fresh.defined = true;
    fresh.weak = weak;
    return winner = std::move(fresh);
  }

  Type parse_type() {
    const std::string_view word = lexer_.next();
    const std::optional<Type> type = word.starts_with('.') ? type_named(word.substr(1)) : std::nullopt;
    if (!type) lexer_.fail(fmt::format("unknown type '{}'", word));
    return *type;
  }

  Declaration parse_declaration() {
    Declaration declaration;
    if (lexer_.accept(".align")) declaration.alignment = lexer_.count();
    declaration.type = parse_type();
    if (declaration.type == Pred) lexer_.fail("only a register can be a predicate");
    if (lexer_.accept(".ptr")) {  // This describes what a parameter points at, which changes nothing here.
      if (!lexer_.accept(".global") && !lexer_.accept(".shared")) lexer_.accept(".const");
      if (lexer_.accept(".align")) lexer_.count();
    }
    declaration.name = lexer_.identifier();
    uint64_t size = size_of(declaration.type);
    if (declaration.alignment == 0) declaration.alignment = size_of(declaration.type);
    if (!std::has_single_bit(declaration.alignment)) lexer_.fail("an alignment must be a power of two");
    while (lexer_.accept("[")) {
      size *= lexer_.peek() == "]" ? 0 : lexer_.count();
      if (size >= 1 << 28) lexer_.fail("the array is too large");
      lexer_.expect("]");
    }
    declaration.size = static_cast<uint32_t>(size);
    return declaration;
  }

  void parse_variable(Variable& symbol, const Declaration& declaration, Space space, Linkage linkage) {
    Variable discarded;
    Variable& variable = linkage == Linkage::External ? symbol : define(symbol, linkage, discarded);
    variable.space = space;
    if (linkage == Linkage::External) {
      variable.dynamic = space == Space::Shared && declaration.size == 0;
    } else {
      if (space != Space::Shared && lexer_.accept("=")) parse_initialiser(variable, declaration.type);
      variable.size = declaration.size != 0 ? declaration.size : static_cast<uint32_t>(variable.initial.size());
      if (variable.size == 0 || variable.initial.size() > variable.size) lexer_.fail("the array has the wrong size");
    }
    lexer_.expect(";");
  }

  void parse_initialiser(Variable& variable, Type type) {
    const bool list = lexer_.accept("{");
    do {
      const size_t offset = variable.initial.size();
      variable.initial.resize(offset + size_of(type));
      if (lexer_.at_number()) {
        const uint64_t bits = lexer_.literal(type);
        std::memcpy(&variable.initial[offset], &bits, size_of(type));
        continue;
      }
      const bool generic = lexer_.accept("generic");
      if (generic) lexer_.expect("(");
      const auto target = unit_.variables.find(lexer_.identifier());
      if (target == unit_.variables.end() || target->second->space == Space::Shared || size_of(type) != 8) {
        lexer_.fail("expected a number, or the 64-bit address of a global or constant variable");
      }
      if (generic) lexer_.expect(")");
      target->second->used = true;
      variable.pointers.push_back({offset, target->second, lexer_.accept("+") ? lexer_.integer() : 0});
    } while (list && lexer_.accept(","));
    if (list) lexer_.expect("}");
  }

  std::vector<Declaration> parse_parameters() {
    std::vector<Declaration> list;
    if (!lexer_.accept("(") || lexer_.accept(")")) return list;
    do {
      lexer_.expect(".param");
      list.push_back(parse_declaration());
    } while (lexer_.accept(","));
    lexer_.expect(")");
    return list;
  }

  Dimensions parse_dimensions() {
    Dimensions size{lexer_.count(), 1, 1};
    for (size_t axis = 1; axis < size.size() && lexer_.accept(","); ++axis) size[axis] = lexer_.count();
    return size;
  }

  Kernel parse_tuning() {
    Kernel kernel;
    while (true) {
      if (lexer_.accept(".maxntid")) {
        kernel.max_threads = std::min(kernel.max_threads, volume(parse_dimensions()));
      } else if (lexer_.accept(".reqntid")) {
        kernel.required_block = parse_dimensions();
      } else if (lexer_.accept(".minnctapersm") || lexer_.accept(".maxnreg")) {
        lexer_.count();
      } else if (!lexer_.accept(".noreturn") && !skip_annotation()) {
        return kernel;
      }
    }
  }

  void parse_function(bool is_kernel, Linkage linkage) {
    const std::vector<Declaration> results = is_kernel ? std::vector<Declaration>{} : parse_parameters();
    const std::string_view name = lexer_.identifier();
    const bool known = unit_.functions.contains(name) || (linkage != Linkage::Private && exported_.functions[name]);
    Function& symbol = declare(name, linkage, module_.functions, &Unit::functions);

    std::vector<Scope::Place> places;
    uint32_t bytes = 0;
    const auto lay_out = [&](const std::vector<Declaration>& list) {
      std::vector<Extent> extents;
      for (const Declaration& declaration : list) {
        extents.push_back(append(bytes, declaration));
        places.push_back({declaration.name, is_kernel ? Space::Parameter : Space::Local,
                          is_kernel ? module_.constant(0) : symbol.address, extents.back()});
        if (is_kernel && bytes > kMaxParameterBytes) {
          lexer_.fail(fmt::format("'{}' has more than {} bytes of parameters", name, kMaxParameterBytes));
        }
      }
      return extents;
    };
    const std::vector<Extent> result_extents = lay_out(results);
    const std::vector<Extent> parameter_extents = lay_out(parse_parameters());
    if (known && (symbol.is_kernel != is_kernel || !same_sizes(symbol.results, result_extents) ||
                  !same_sizes(symbol.parameters, parameter_extents))) {
      lexer_.fail(fmt::format("'{}' does not match its earlier declaration", name));
    }
    const Kernel kernel = parse_tuning();

    const bool has_body = !lexer_.accept(";");
    Function discarded;
    Function& function = has_body ? define(symbol, linkage, discarded) : symbol;
    function.is_kernel = is_kernel;
    function.results = result_extents;
    function.parameters = parameter_extents;
    if (!has_body) return;
    if (is_kernel) {
      function.kernel = kernel;
      function.kernel.parameters = parameter_extents;
      function.kernel.parameter_bytes = bytes;
    }
    function.size = {.registers = kReturnAddress.index + 1, .local_bytes = is_kernel ? 0 : bytes};
    Scope scope{.module = module_, .unit = unit_, .function = function, .places = std::move(places)};
    labels_.clear();
    lexer_.expect("{");
    const uint32_t start = lexer_.offset();
    parse_block(scope, function.size.local_bytes, 0);
    if (!scope.branches.empty()) lexer_.fail(fmt::format("unknown label '{}'", scope.branches[0].label));
    function.code.push_back(
        {.slots = {kReturnAddress}, .source = start, .flow = is_kernel ? Flow::Exit : Flow::Return});
    pack_registers(function, labels_);
  }

  void parse_registers(Scope& scope) {
    const Type type = parse_type();
    do {
      const std::string_view name = lexer_.identifier();
      uint32_t count = 0;
      if (lexer_.accept("<")) {
        count = lexer_.count();
        if (count > 1 << 22) lexer_.fail("there are too many registers");
        lexer_.expect(">");
      }
      scope.registers.push_back({name, count, type, scope.new_registers(type, std::max(count, 1U))});
    } while (lexer_.accept(","));
    lexer_.expect(";");
  }

  void parse_branch_table(std::vector<std::string_view>& table) {
    do {
      table.push_back(lexer_.identifier());
    } while (lexer_.accept(","));
    lexer_.expect(";");
  }

  // From after a `{` to after its `}`.
  void parse_block(Scope& scope, uint32_t local_bytes, int depth) {
    if (depth > kMaxNesting) lexer_.fail("blocks are nested too deeply");
    Function& function = scope.function;
    const size_t outer_registers = scope.registers.size();
    const size_t outer_places = scope.places.size();
    const size_t outer_branches = scope.branches.size();
    std::unordered_map<std::string_view, uint32_t> labels;
    while (!lexer_.accept("}")) {
      if (lexer_.peek().empty()) lexer_.fail("the text ends inside a function");
      if (lexer_.accept("{")) {
        parse_block(scope, local_bytes, depth + 1);
      } else if (!lexer_.peek().starts_with('.')) {
        parse_statement(scope, labels);
      } else if (lexer_.accept(".reg")) {
        parse_registers(scope);
      } else if (lexer_.accept(".local") || lexer_.accept(".param")) {
        const Declaration declaration = parse_declaration();
        scope.places.push_back({declaration.name, Space::Local, function.address, append(local_bytes, declaration)});
        if (local_bytes >= 1 << 28) lexer_.fail("there is too much local memory");
        function.size.local_bytes = std::max(function.size.local_bytes, local_bytes);
        lexer_.expect(";");
      } else if (lexer_.accept(".shared")) {
        const Declaration declaration = parse_declaration();
        Variable& variable = create(declaration.name, module_.variables);
        parse_variable(variable, declaration, Space::Shared, Linkage::Private);
        scope.places.push_back({declaration.name, Space::Shared, variable.address, {}, &variable});
      } else if (!skip_annotation()) {
        lexer_.fail(fmt::format("unknown directive '{}'", lexer_.next()));
      }
    }
    const auto resolve = [&](const Scope::Branch& branch) {
      const auto label = labels.find(branch.label);
      if (label != labels.end()) function.code[branch.position].offset = label->second;
      return label != labels.end();
    };
    const auto inner = scope.branches.begin() + static_cast<ptrdiff_t>(outer_branches);
    scope.branches.erase(std::remove_if(inner, scope.branches.end(), resolve), scope.branches.end());
    scope.registers.resize(outer_registers);
    scope.places.resize(outer_places);
  }

  void parse_statement(Scope& scope, std::unordered_map<std::string_view, uint32_t>& labels) {
    Statement statement(lexer_, scope);
    if (lexer_.accept("@")) statement.read_guard();
    const std::string_view word = lexer_.next();
    if (!lexer_.accept(":")) {
      statement.decode(word);
    } else if (lexer_.accept(".branchtargets")) {
      parse_branch_table(scope.branch_tables[word]);
    } else {
      labels_.push_back(static_cast<uint32_t>(scope.function.code.size()));
      if (!labels.emplace(word, labels_.back()).second) lexer_.fail(fmt::format("label '{}' is defined twice", word));
    }
  }

  Module& module_;
  Unit& exported_;
  Unit unit_;
  Lexer lexer_;
  std::vector<uint32_t> labels_;  // Of the function that is being read.
};

}  // namespace

Module parse(std::string text, const Target& target) {
  Module module{.target = target};
  const std::string& kept = module.program->text = std::move(text);
  Unit exported;
  for (size_t start = 0; start <= kept.size();) {
    const size_t end = std::min(kept.size(), kept.find(kUnitSeparator, start));
    Parser(module, exported, start, end).parse_unit();
    start = end + 1;
  }
  return module;
}

}  // namespace pullback::simulator
