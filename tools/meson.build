ccl_info = executable(
  'ccl-info',
  ['info/main.cpp', '../bench/common/flags.cpp'],
  dependencies: whole_ccl_dep,
  override_options: installed_options,
  install: true,
)
