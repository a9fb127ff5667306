#include "compiler/ir/faults.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/fail.h"

namespace pullback::compiler {
namespace {

constexpr size_t kMaxSites = (Token::kFatal >> Token::kSiteShift) - 1;

// As users write it.
std::string describe_index(Token token, int64_t first, int64_t extent) {
  const int64_t distance = static_cast<int16_t>(token.bits);
  const int64_t index = first + distance + (distance < 0 ? 0 : extent);
  return fmt::format("{}{}", index, distance == Token::kFar ? " or more" : distance == -Token::kFar ? " or less" : "");
}

}  // namespace

int add_fault_site(Signature& signature, const FaultSite& site) {
  std::vector<FaultSite>& sites = signature.fault_sites;
  const auto number = static_cast<size_t>(std::ranges::find(sites, site) - sites.begin());
  if (number == kMaxSites) {
    fail<Unsupported>("kernel {} has more than {} indices and divisions to check, the limit; split it", signature.name,
                      kMaxSites);
  }
  if (number == sites.size()) sites.push_back(site);
  return static_cast<int>(number);
}

int require_fault_message(Signature& signature) {
  if (signature.fault_message < 0) {
    signature.fault_message = static_cast<int>(signature.messages.size());
    signature.messages.push_back({.format = "fault {}", .types = {Type::I32}, .fatal = true});
  }
  return signature.fault_message;
}

Value wraps(Emitter& e, Op op, Value a, Value b, Value result) {
  const Value zero = e.number(result.type, 0);
  if (op == Op::Add || op == Op::Sub) {
    const Value fell = op == Op::Add ? e.apply(Op::Lt, result, a) : e.apply(Op::Lt, a, result);
    return e.apply(Op::Xor, fell, e.apply(Op::Lt, b, zero));
  }
  if (size_of(result.type) < 8) {
    const Type wide = is_signed(result.type) ? Type::I64 : Type::U64;
    return e.apply(Op::Ne, e.apply(op, e.cast(a, wide), e.cast(b, wide)), e.cast(result, wide));
  }
  if (op == Op::Shl) return e.apply(Op::Ne, e.apply(Op::Shr, result, b), a);
  // The division wraps too for -1 times the lowest integer, which only the signs show.
  const Value differs = e.apply(Op::Ne, e.apply(Op::FloorDiv, result, a), b);
  const Value all_negative = e.apply(Op::Lt, e.apply(Op::And, e.apply(Op::And, a, b), result), zero);
  return e.apply(Op::Or, e.apply(Op::And, e.apply(Op::Ne, a, zero), differs), all_negative);
}

bool answers_for_indices(const Task& task, const Instruction& access) {
  if (access.place.plane == Plane::Shadow || task.is_from_reverse) return false;
  return access.op == Op::Load ? access.immediate != Instruction::kTentative : !task.is_reverse;
}

std::string describe_fault(const Signature& signature, Token token, std::span<const Scalar> parameters) {
  const FaultSite& site = signature.fault_sites.at(token.site());
  switch (site.kind) {
    case FaultSite::Kind::Division: return "an integer is divided by zero";
    case FaultSite::Kind::Bound: return "a bound of a loop does not fit in i32";
    case FaultSite::Kind::Overflow: return fmt::format("integer arithmetic overflows {} and wraps around", site.shape);
    case FaultSite::Kind::Entry:
      return fmt::format("index {} is out of range for {}", describe_index(token, site.first, site.extent), site.shape);
    default: {
      const Buffer& buffer = signature.buffers[site.buffer];
      const int64_t first = buffer.layout.axes()[site.axis].first;
      const int64_t extent = buffer.extent(site.axis).in(parameters);
      std::vector<std::string> indices(buffer.layout.rank(), "_");
      indices[site.axis] = describe_index(token, first, extent);
      return fmt::format("{}[{}] is out of range: axis {} runs from {} to {}", buffer.name, fmt::join(indices, ", "),
                         site.axis, first, first + extent - 1);
    }
  }
}

void refuse_index(const Signature& signature, int32_t position, std::string_view what) {
  fail<OutOfRange>(
      "in kernel {}, {}. Test or clamp the index; with check_out_of_bound=False, a load from outside gives zero and a "
      "store is dropped.\n{}",
      signature.name, what, signature.positions[position].to_string());
}

void raise_fault(const Signature& signature, Token token, std::span<const Scalar> parameters) {
  const FaultSite& site = signature.fault_sites.at(token.site());
  const std::string what = describe_fault(signature, token, parameters);
  const std::string where = signature.positions[site.position].to_string();
  if (site.kind == FaultSite::Kind::Division)
    fail<DivisionByZero>("in kernel {}, {}; test the divisor first.\n{}", signature.name, what, where);
  if (site.kind == FaultSite::Kind::Bound) {
    fail("in kernel {}, {}. Count from zero and add an i64 offset, or loop over several axes.\n{}", signature.name,
         what, where);
  }
  refuse_index(signature, site.position, what);
}

}  // namespace pullback::compiler
