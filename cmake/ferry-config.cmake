# find_package(ferry) gives ferry::ferry, the shared library, and ferry::static.
# With COMPONENTS mpi it also gives ferry::mpi, which goes before either on the link line.
include(CMakeFindDependencyMacro)
find_dependency(Threads)
find_dependency(OpenSSL 3)
include(${CMAKE_CURRENT_LIST_DIR}/ferry-targets.cmake)

foreach(component ${ferry_FIND_COMPONENTS})
  if(component STREQUAL "mpi" AND EXISTS ${CMAKE_CURRENT_LIST_DIR}/ferry-mpi.cmake)
    find_dependency(MPI 3 COMPONENTS C)
    include(${CMAKE_CURRENT_LIST_DIR}/ferry-mpi.cmake)
    set(ferry_mpi_FOUND TRUE)
  elseif(ferry_FIND_REQUIRED_${component})
    set(ferry_FOUND FALSE)
    set(ferry_NOT_FOUND_MESSAGE
        "It has no component \"${component}\". The only one is \"mpi\", built with -DFERRY_MPI=ON.")
  endif()
endforeach()
