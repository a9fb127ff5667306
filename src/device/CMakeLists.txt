add_library(pullback_device STATIC context.cc graphs.cc memory_pool.cc module.cc stream.cc)
pullback_configure(pullback_device)
target_link_libraries(pullback_device PUBLIC pullback_core PRIVATE ${CMAKE_DL_LIBS})
