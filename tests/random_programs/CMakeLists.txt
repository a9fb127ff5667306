add_library(pullback_random_checks STATIC check.cc generate.cc instance.cc neutral.cc print.cc reference.cc
            second_order.cc shrink.cc sparse.cc)
pullback_configure(pullback_random_checks)
target_link_libraries(pullback_random_checks PUBLIC pullback_runtime)

add_executable(pullback_random_programs main.cc)
pullback_configure(pullback_random_programs)
target_link_libraries(pullback_random_programs PRIVATE pullback_random_checks)

pullback_add_test(random_programs_test SOURCES random_programs_test.cc
                  LIBRARIES pullback_random_checks pullback_simulated_gpu)
