file(GLOB sources CONFIGURE_DEPENDS operators/*.cc)
add_executable(pullback_bench_operators ${sources})
pullback_configure(pullback_bench_operators)
target_include_directories(pullback_bench_operators PRIVATE operators)
target_link_libraries(pullback_bench_operators PRIVATE pullback_arrays pullback_speed_limit)

if(PULLBACK_BUILD_TESTS)
  # The benchmark fails if a result differs from the reference.
  add_test(NAME bench_operators_agree COMMAND pullback_bench_operators --filter tiny --filter bfloat16)
endif()
