launch_dep = declare_dependency(
  link_with: static_library('launch', 'launch.c', 'placement.c', dependencies: internals_dep),
  include_directories: '.',
  dependencies: internals_dep,
)

# Installed tools find the library beside them, whatever the prefix.
tool_rpath = '$ORIGIN' / '..' / get_option('libdir')

parcel_run = executable('parcel-run', 'parcel-run.c', dependencies: launch_dep, install: true)
parcel_info = executable(
  'parcel-info',
  'parcel-info.c',
  dependencies: parcel_dep,
  install: true,
  install_rpath: tool_rpath,
)
