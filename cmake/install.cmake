# What `cmake --install` gives: both libraries, the headers, and files for CMake and pkg-config.
include(CMakePackageConfigHelpers)

set_target_properties(ferry PROPERTIES EXPORT_NAME static)
set_target_properties(ferry_shared PROPERTIES EXPORT_NAME ferry)
install(TARGETS ferry ferry_shared EXPORT ferry)
if(FERRY_MPI)
  set_target_properties(ferry_mpi PROPERTIES EXPORT_NAME mpi)
  install(TARGETS ferry_mpi EXPORT ferry-mpi)
  set(archives libferry.a libferry_mpi.a)
else()
  set(archives libferry.a)
endif()
install(DIRECTORY include/ferry TYPE INCLUDE)

# Another version of GCC refuses an archive that still has this one's link-time bytecode.
cmake_path(ABSOLUTE_PATH CMAKE_INSTALL_LIBDIR BASE_DIRECTORY "\${CMAKE_INSTALL_PREFIX}"
           OUTPUT_VARIABLE libraries)
foreach(archive ${archives})
  install(CODE "execute_process(COMMAND \"${CMAKE_OBJCOPY}\" -R .gnu.lto_* -R .gnu.debuglto_*
                \"\$ENV{DESTDIR}${libraries}/${archive}\" COMMAND_ERROR_IS_FATAL ANY)")
endforeach()

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/ferry)
install(EXPORT ferry NAMESPACE ferry:: FILE ferry-targets.cmake DESTINATION ${package})
if(FERRY_MPI)
  install(EXPORT ferry-mpi NAMESPACE ferry:: DESTINATION ${package})
endif()
write_basic_package_version_file(ferry-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/ferry-config.cmake ${PROJECT_BINARY_DIR}/ferry-config-version.cmake
        DESTINATION ${package})

# Its paths start from its own folder, so that they hold under any `--prefix`.
file(RELATIVE_PATH headers_from_pc ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
     ${CMAKE_INSTALL_FULL_INCLUDEDIR})
get_target_property(definitions ferry COMPILE_DEFINITIONS)
if("FERRY_HAS_NGHTTP2" IN_LIST definitions)
  set(optional_requirements libnghttp2)
endif()
if(ZSTD_INCLUDE_DIR AND ZSTD_LIBRARY)
  string(APPEND optional_requirements " libzstd")
endif()
configure_file(cmake/ferry.pc.in ferry.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/ferry.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
