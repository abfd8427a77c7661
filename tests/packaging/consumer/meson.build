project('consumer', 'cpp', default_options: ['cpp_std=c++20', 'buildtype=plain'])
if get_option('with_cuda')
  add_languages('cuda', native: false)
  # Meson 1.0 has no cuda_std=c++20.
  add_project_arguments('-std=c++20', language: 'cuda')
endif

ccl_dep = dependency('ccl', version: '>=0.1')
executable('host', 'host.cpp', dependencies: ccl_dep)
executable('switches', 'switches.cpp', dependencies: ccl_dep)

if get_option('with_compiled')
  executable('compiled', 'host.cpp', dependencies: dependency('ccl-compiled'))
endif

if get_option('with_verbs')
  executable('verbs', 'verbs.cpp', dependencies: dependency('ccl-verbs'))
endif

if get_option('with_cuda')
  foreach name : ['light', 'mixed']
    executable(name, name + '.cpp', name + '.cu', dependencies: dependency('ccl-cuda'))
  endforeach
endif
