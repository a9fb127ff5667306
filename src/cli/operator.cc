#include "cli/operator.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "cli/text.h"
#include "core/fail.h"

namespace pullback::cli {
namespace {

template <class Named>
std::vector<std::string> names_of(const std::vector<Named>& all) {
  std::vector<std::string> names(all.size());
  std::ranges::transform(all, names.begin(), &Named::name);
  return names;
}

}  // namespace

Operator::Operator(std::string operator_name, Description description, Prepare preparation)
    : Description(std::move(description)),
      name(std::move(operator_name)),
      parameters(parse_signature(signature)),
      prepare(std::move(preparation)) {}

const Parameter& Operator::parameter(std::string_view parameter_name) const {
  const auto found = std::ranges::find(parameters, parameter_name, &Parameter::name);
  if (found != parameters.end()) return *found;
  const std::vector<std::string> names = names_of(parameters);
  fail("{} has no argument '{}'; it has {}.{}", name, parameter_name, fmt::join(names, ", "),
       suggest(parameter_name, names));
}

const std::vector<Operator>& all_operators() {
  static const std::vector<Operator> all = [] {
    std::vector<Operator> operators = own_operators();
    std::ranges::move(entry_points(), std::back_inserter(operators));
    return operators;
  }();
  return all;
}

bool is_operator(std::string_view name) { return std::ranges::count(all_operators(), name, &Operator::name) != 0; }

const Operator& find_operator(std::string_view name) {
  const auto found = std::ranges::find(all_operators(), name, &Operator::name);
  if (found != all_operators().end()) return *found;
  fail("there is no operator '{}'; `pullback list` names them all.{}", name, suggest(name, names_of(all_operators())));
}

}  // namespace pullback::cli
