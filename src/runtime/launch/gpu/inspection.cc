#include "runtime/launch/gpu/inspection.h"

#include "compiler/ir/faults.h"
#include "runtime/launch/cpu/cpu_device.h"
#include "runtime/launch/faults.h"

namespace pullback::runtime::gpu {

Inspection::Inspection(const Options& options) : cpu_(make_cpu_device(options, unheard_)) {}

std::unique_ptr<Runnable> Inspection::make_twin(const Runnable& runnable) {
  return std::make_unique<Runnable>(*cpu_->backend(), runnable.analysed().signature, runnable.analysed().task);
}

void Inspection::inspect(Runnable& twin, const Launch& launch, MemorySpace& space, KeptStore* keep_in,
                         KeptValues* kept) {
  std::vector<std::unique_ptr<Field>> owned;
  std::vector<Field*> fields(launch.fields.size());
  // The locals, and then their derivatives.
  std::vector<Scalar> locals(2 * fields.size());
  const std::span<const Box> boxes = twin.find_boxes(launch.parameters, launch.range);
  for (size_t i = 0; i < boxes.size(); ++i) {
    const auto [buffer, component, plane] = twin.footprints()[i].example->place;
    Field* original = launch.fields[buffer];
    if (original == nullptr) {
      std::byte* start = plane == Plane::Primal ? launch.locals : launch.local_derivatives;
      Scalar& local = locals[buffer + (plane == Plane::Primal ? 0 : fields.size())];
      space.download({start + buffer * sizeof(Scalar), Type::U64, 1}, reinterpret_cast<std::byte*>(&local));
      continue;
    }
    const compiler::Layout& layout = original->layout();
    if (fields[buffer] == nullptr)
      fields[buffer] =
          owned.emplace_back(std::make_unique<Field>(original->name(), original->type(), layout, cpu_->space())).get();
    if (plane != Plane::Primal) fields[buffer]->add_gradient();
    const Field& copy = fields[buffer]->require(plane);
    const auto [first, end] = boxes[i].span_in(layout);
    for (int each = 0; each < layout.components(); ++each) {
      const int64_t element = each * layout.plane() + first;
      original->space().download(original->find(plane)->run_at(element, end - first), copy.run_at(element, 0).start);
    }
  }
  auto* const image = reinterpret_cast<std::byte*>(locals.data());
  // The GPU finds the other faults for itself, after it has printed what comes before them.
  try {
    cpu_->run(twin, {.fields = fields,
                     .parameters = launch.parameters,
                     .locals = image,
                     .local_derivatives = image + fields.size() * sizeof(Scalar),
                     .range = launch.range,
                     .muted = true,
                     .keep_in = keep_in,
                     .kept = kept});
  } catch (const FailedAssertion&) {
    return;
  } catch (const compiler::DivisionByZero&) {
    return;
  } catch (const InvalidArgument&) {
    return;
  }
}

}  // namespace pullback::runtime::gpu
