# The parcelport, for an HPX and a libparcel that are already installed. See README.md.
cmake_minimum_required(VERSION 3.18)
project(hpx-parcelport-libparcel C CXX)

find_package(HPX 1.11 REQUIRED)
find_package(parcel REQUIRED)

add_library(hpx_parcelport_libparcel SHARED parcelport.cpp transport.cpp)
target_link_libraries(hpx_parcelport_libparcel PRIVATE HPX::hpx parcel::parcel)
set_target_properties(hpx_parcelport_libparcel PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS hpx_parcelport_libparcel)
