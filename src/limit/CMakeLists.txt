add_library(pullback_limit STATIC limit.cc peaks.cc)
pullback_configure(pullback_limit)
target_link_libraries(pullback_limit PUBLIC pullback_core PRIVATE pullback_vectors)
