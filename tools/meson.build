tool_library = static_library(
  'tool',
  'attach.c',
  'command_line.c',
  'descendants.c',
  'launch.c',
  'placement.c',
  'relay.c',
  'service.c',
  'supervisor.c',
  support_sources,
  shm_files_source,
  include_directories: private_includes,
  dependencies: [hwloc, support_dependencies],
)
tool_dep = declare_dependency(
  link_with: tool_library,
  include_directories: ['.', private_includes],
  dependencies: [hwloc, threads, dl],
)

# Installed tools find the libraries beside them, whatever the prefix.
tool_rpath = '$ORIGIN' / '..' / get_option('libdir')

tools = {}
foreach name : ['parcel-flow', 'parcel-gateway', 'parcel-info', 'parcel-run', 'parcel-store']
  tools += {
    name: executable(
      name,
      name + '.c',
      name == 'parcel-info' ? ['check.c', 'check_traffic.c'] : [],
      include_directories: '../bench',
      dependencies: [tool_dep, flow_dep],
      install: true,
      install_rpath: tool_rpath,
    ),
  }
endforeach
