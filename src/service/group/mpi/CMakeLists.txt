find_package(MPI 3 REQUIRED COMPONENTS C)

# It names neither form of libferry, so that a program can link it with either.
add_library(ferry_mpi STATIC mpi.c)
add_library(ferry::mpi ALIAS ferry_mpi)
target_include_directories(ferry_mpi PUBLIC ${headers})
target_link_libraries(ferry_mpi PUBLIC MPI::MPI_C)
