# This folder also builds by itself, against an installed copy of the library.
cmake_minimum_required(VERSION 3.20)
project(ferry_examples LANGUAGES C)

if(NOT TARGET ferry::ferry)
  find_package(ferry 0.1 REQUIRED)
endif()
find_package(Threads REQUIRED)

foreach(name server client)
  add_executable(ferry_example_${name} ${name}.c)
  target_link_libraries(ferry_example_${name} PRIVATE ferry::ferry Threads::Threads)
endforeach()
