checked_programs += executable(
  'ccl-info',
  'info/main.cpp',
  link_with: bench_common,
  dependencies: whole_ccl_dep,
)
