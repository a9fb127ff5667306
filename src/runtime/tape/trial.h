#pragma once

#include <optional>
#include <vector>

#include "runtime/launch/device.h"
#include "runtime/tape/steps.h"

namespace pullback::runtime {

/// A device saves cells as a task writes them, but no outer mode could differentiate that. So a tape inside one runs
/// the task on trial, to learn which cells to copy beforehand. The fields end as they were.
///
/// Gives the boxes to save in place of the step's overwrites that are `on_demand`, or nothing if they are no better.
std::optional<std::vector<Overwrite>> find_written_cells(Device& device, const Step& step, std::byte* locals);

}  // namespace pullback::runtime
