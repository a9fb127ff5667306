#include "acl/runtime/chip.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <optional>
#include <vector>

#include "acl/base/environment.h"
#include "core/fail.h"

namespace pullback::acl {
namespace {

struct Family {
  std::string_view prefix;
  std::string_view product;
};

// A name belongs to the first family whose prefix it has.
constexpr auto kFamilies = std::to_array<Family>({
    {"Ascend950", "Ascend 950"},
    {"Ascend910_93", "Atlas A3"},
    {"Ascend910B", "Atlas A2"},
    {"Ascend310B", "Atlas 200I/500 A2"},
    {"Ascend310P", "Atlas inference series"},
    {"Ascend910", "Atlas training series"},
});

enum Support : char { Yes, No };

struct Row {
  std::string_view operator_name;
  std::array<Support, kFamilies.size()> support;
};

// Only operators whose documents rule some chip out.
constexpr auto kRows = std::to_array<Row>({
    {"aclnnMhcPostBackward", {Yes, Yes, Yes, No, No, No}},
    {"aclnnStridedSliceGrad", {Yes, No, No, No, No, No}},
});

// An index into kFamilies.
std::optional<size_t> chosen_family() {
  const std::string_view name = variable("PULLBACK_SOC");
  if (name.empty()) return std::nullopt;
  const auto* found = std::ranges::find_if(kFamilies, [&](const Family& it) { return name.starts_with(it.prefix); });
  if (found != kFamilies.end()) return found - kFamilies.begin();
  std::array<std::string_view, kFamilies.size()> prefixes;
  std::ranges::transform(kFamilies, prefixes.begin(), &Family::prefix);
  fail("PULLBACK_SOC is \"{}\" but must start with one of {}", name, fmt::join(prefixes, ", "));
}

}  // namespace

// Programs look for "Ascend950" before using the operators and dtypes that only the newest chip has.
const char* chip_name() { return chosen_family() ? std::getenv("PULLBACK_SOC") : "Ascend950_Pullback"; }

void require_on_chip(std::string_view operator_name) {
  const auto* row = std::ranges::find(kRows, operator_name, &Row::operator_name);
  if (row == kRows.end()) return;
  const std::optional<size_t> family = chosen_family();
  if (!family || row->support[*family] != No) return;
  std::vector<std::string_view> products;
  for (size_t other = 0; other < kFamilies.size(); ++other) {
    if (row->support[other] == Yes) products.push_back(kFamilies[other].product);
  }
  fail<Unsupported>("PULLBACK_SOC is {} ({}), which lacks this operator; it runs on {}", chip_name(),
                    kFamilies[*family].product, fmt::join(products, ", "));
}

}  // namespace pullback::acl
