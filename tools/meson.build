ccl_info = executable(
  'ccl-info',
  ['info/main.cpp', 'info/options.cpp'],
  cpp_args: verbs_dep.found() ? '-DCCL_INFO_VERBS' : [],
  dependencies: [ccl_compiled_dep, cli11_dep, json_dep, verbs_dep.found() ? loaded_verbs_dep : []],
  override_options: installed_options,
  install: true,
)
installed_programs += ccl_info

# It only speaks to ranks, and so needs none of the runtime.
ccl_status = executable(
  'ccl-status',
  'status/main.cpp',
  dependencies: [ccl_dep, cli11_dep, json_dep],
  override_options: installed_options,
  install: true,
)
installed_programs += ccl_status
