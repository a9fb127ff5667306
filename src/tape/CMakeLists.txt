add_library(pullback_tape STATIC
  box.cc
  field.cc
  launcher.cc
  program.cc
  runnable.cc
  runtime.cc
  tape.cc
  undo_log.cc)
pullback_configure(pullback_tape)
target_link_libraries(pullback_tape PUBLIC pullback_compiler pullback_core)
