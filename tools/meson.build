cli11_dep = dependency('CLI11', version: '>=2.1', required: false, include_type: 'system')
json_dep = dependency('nlohmann_json', version: '>=3.9', required: false, include_type: 'system')
have_program_libraries = cli11_dep.found() and json_dep.found()

ccl_info = []
if have_program_libraries
  ccl_info = executable(
    'ccl-info',
    ['info/main.cpp', 'info/options.cpp'],
    dependencies: [whole_ccl_dep, cli11_dep, json_dep],
    override_options: installed_options,
    install: true,
  )
else
  warning(
    'ccl-info and the benchmarks are left out, since they need CLI11 and nlohmann-json',
    '(Debian and Ubuntu: libcli11-dev nlohmann-json3-dev).',
  )
endif
