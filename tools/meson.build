launch_dep = declare_dependency(
  link_with: static_library(
    'launch',
    'launch.c',
    'placement.c',
    support_sources,
    shm_files_source,
    include_directories: private_includes,
    dependencies: hwloc,
  ),
  include_directories: ['.', private_includes],
  dependencies: [hwloc, threads],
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
