find_package(MPI 3 REQUIRED COMPONENTS C)

add_library(ferry_mpi mpi.c)
add_library(ferry::mpi ALIAS ferry_mpi)
target_link_libraries(ferry_mpi PUBLIC ferry MPI::MPI_C)
