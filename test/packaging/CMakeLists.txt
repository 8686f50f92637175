cmake_minimum_required(VERSION 3.18)
project(consumer CXX)

find_package(parcel 0.1 REQUIRED)

add_executable(consumer consumer.cpp)
target_compile_features(consumer PRIVATE cxx_std_20)
target_compile_options(consumer PRIVATE -Wall -Wextra -pedantic -Werror)
target_link_libraries(consumer parcel::flow)
