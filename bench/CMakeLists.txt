if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64")
  add_executable(roofline roofline.cpp)
  target_compile_options(roofline PRIVATE -mavx2 -mfma)
  target_link_libraries(roofline PRIVATE pthread)
endif()

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI COMPONENTS CXX)
if(MPI_FOUND)
  add_executable(exchange exchange.cpp)
  target_link_libraries(exchange PRIVATE moiety_ep MPI::MPI_CXX)
endif()

add_executable(kernels kernels.cpp)
target_link_libraries(kernels PRIVATE moiety_checkpoint)

add_executable(attention attention.cpp)
target_link_libraries(attention PRIVATE moiety_ops)
