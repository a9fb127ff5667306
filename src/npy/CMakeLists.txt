add_library(pullback_npy STATIC array.cc element.cc header.cc read.cc write.cc)
pullback_configure(pullback_npy)
target_link_libraries(pullback_npy PUBLIC pullback_core)

pullback_add_test(pullback_npy_test SOURCES npy_test.cc LIBRARIES pullback_npy)
