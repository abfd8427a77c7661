# Planning takes milliseconds even so, and it compiles in half the time.
checked_programs += executable(
  'ccl-info',
  'info/main.cpp',
  link_with: bench_common,
  dependencies: ccl_dep,
  override_options: ['optimization=1'],
)
