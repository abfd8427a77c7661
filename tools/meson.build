ccl_info = executable(
  'ccl-info',
  ['info/main.cpp', 'info/options.cpp'],
  dependencies: [ccl_dep, cli11_dep, json_dep],
  override_options: installed_options,
  install: true,
)
installed_programs += ccl_info
