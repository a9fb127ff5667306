// What the writer of traces and dumps shares with the pullback command, which reads them.
#pragma once

#include <string_view>

namespace pullback::acl {

/// Opens each line, and holds the version of the format.
inline constexpr std::string_view kTraceMark = "pullback-trace/1";

/// Comes before the time in a line's comment.
inline constexpr std::string_view kTraceTime = "microseconds=";

/// The file that holds a call's line in the folder of its tensors.
inline constexpr std::string_view kCallFile = "call.txt";

}  // namespace pullback::acl
