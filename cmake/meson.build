# Installs the package files for CMake and pkg-config. ../CMakeLists.txt fills the same templates.

datadir = get_option('datadir')
values = {
  'ccl_VERSION': meson.project_version(),
  'ccl_flags': ' '.join(ccl_flags),
  'ccl_requires': get_option('logging') ? 'fmt >= 9' : '',
  'ccl_cuda_root': toolkit,
}
foreach folder : ['includedir', 'libdir']
  relative = run_command(
    ['realpath', '--canonicalize-missing', '--no-symlinks'],
    ['--relative-to', get_option('prefix') / datadir, get_option('prefix') / get_option(folder)],
    check: true,
  )
  values += {f'ccl_@folder@_from_datadir': relative.stdout().strip()}
endforeach
foreach folder, names : {
  'cmake/ccl': ['ccl-config.cmake', 'ccl-config-version.cmake'],
  'pkgconfig': ['ccl.pc', 'ccl-cuda.pc', 'ccl-verbs.pc'] + (installs_runtime ? ['ccl-compiled.pc'] : []),
}
  foreach name : names
    configure_file(
      input: name + '.in',
      output: name,
      configuration: values,
      install_dir: datadir / folder,
      install_tag: 'devel',
    )
  endforeach
endforeach
install_data('ccl-targets.cmake', install_dir: datadir / 'cmake/ccl', install_tag: 'devel')
