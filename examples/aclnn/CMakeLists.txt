# Builds inside Pullback's tree, or alone against an installed Pullback.
cmake_minimum_required(VERSION 3.22)
project(ModulateGradient LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(Pullback REQUIRED)
endif()

add_executable(modulate_gradient modulate_gradient.cc)
target_compile_features(modulate_gradient PRIVATE cxx_std_17)
target_link_libraries(modulate_gradient PRIVATE Pullback::ascendcl)
