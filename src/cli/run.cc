#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>

#include "acl/operators/trace_format.h"
#include "cli/commands.h"
#include "cli/problem.h"
#include "cli/saved_call.h"
#include "core/fail.h"
#include "npy/write.h"

namespace pullback::cli {
namespace {

namespace fs = std::filesystem;

struct Destination {
  std::string name;
  std::string path;
};

// A name that the user did not choose must not cost them an input.
void refuse_to_replace_inputs(const Problem& problem, const Destination& destination) {
  for (const Parameter* input : problem.given(Kind::Input)) {
    const TensorText* file = problem.file(input->name);
    if (std::error_code ignored; file != nullptr && fs::equivalent(file->path, destination.path, ignored)) {
      fail("{0} would replace {1}, which holds {2}; choose a folder with -o, or a file with {0}=FILE", destination.name,
           destination.path, input->name);
    }
  }
}

}  // namespace

int run(const Options& options) {
  Problem problem(options.words, {.seed = options.seed});
  const std::vector<const Parameter*> outputs = problem.given(Kind::Output);
  const bool has_random_inputs = !problem.random_inputs().empty();
  const bool names_files = std::ranges::any_of(outputs, [&](const Parameter* it) { return problem.file(it->name); });
  if (has_random_inputs && options.folder.empty()) {
    fail("{} is random, so the inputs are saved too; choose a folder for them with -o",
         problem.random_inputs().front()->name);
  }

  // A call that is saved there already would otherwise no longer describe the files beside it.
  const bool saves_call = has_random_inputs || (!options.folder.empty() && is_saved_call(options.folder));
  std::vector<Destination> destinations;
  const auto add_to_folder = [&](const std::string& name) {
    destinations.push_back({name, fs::path(options.folder) / fmt::format("{}.{}", name, options.format)});
  };
  if (saves_call) {
    for (const Parameter* input : problem.given(Kind::Input)) {
      if (input->is_unread) continue;
      add_to_folder(input->name);
      const TensorText* own = problem.file(input->name);
      if (std::error_code ignored; own != nullptr && fs::equivalent(own->path, destinations.back().path, ignored)) {
        destinations.pop_back();
      }
    }
  }
  for (const Parameter* output : outputs) {
    if (const TensorText* file = problem.file(output->name)) {
      destinations.push_back({output->name, file->path});
    } else if (!names_files || !options.folder.empty()) {
      add_to_folder(output->name);
    }
  }
  for (const Destination& destination : destinations) {
    const TensorText* own = problem.file(destination.name);
    if (own == nullptr || own->path != destination.path) refuse_to_replace_inputs(problem, destination);
  }

  const std::unique_ptr<Runner> runner = problem.callee().prepare(problem);
  runner->run();
  runner->fetch();

  if (std::error_code error; !options.folder.empty() && !fs::create_directories(options.folder, error) && error) {
    fail("cannot make the folder {}: {}", options.folder, error.message());
  }
  npy::Batch files;
  for (const auto& [name, path] : destinations) files.add(path, problem.tensor(name));
  if (saves_call) {
    files.add_text(fs::path(options.folder) / acl::kCallFile,
                   fmt::format("{} {} # seed={}\n", acl::kTraceMark, fmt::join(problem.words(), " "), options.seed));
  }
  files.commit();
  // An output may have gone to the standard output.
  for (const auto& [name, path] : destinations) {
    const Tensor tensor = problem.tensor(name);
    fmt::print(stderr, "{}: {} {} in {}\n", name, name_of(tensor.dtype), tensor.shape, path);
  }
  return kSuccess;
}

}  // namespace pullback::cli
