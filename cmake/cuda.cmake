# Compiles the CUDA kernels into fat binaries, which moiety_ops carries as data and gives to the driver at run
# time. Nothing links to CUDA, so the same files run on a machine without it.
file(GLOB kernel_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/ops/cuda/kernels/*.cu)

foreach(source ${kernel_sources})
  cmake_path(GET source STEM name)
  set(stem ${CMAKE_CURRENT_BINARY_DIR}/kernels/${name})
  # By way of an object file, which ccache can keep.
  add_custom_command(
    OUTPUT ${stem}.fatbin ${stem}.log
    COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} ${MOIETY_NVCC} ${MOIETY_NVCC_FLAGS}
            -Xptxas=-v -I${PROJECT_SOURCE_DIR}/src -MD -MF ${stem}.d -MT ${stem}.fatbin -c ${source} -o ${stem}.o
            2> ${stem}.log || ! cat ${stem}.log
    COMMAND ${CMAKE_OBJCOPY} -O binary --only-section=.nv_fatbin ${stem}.o ${stem}.fatbin
    DEPENDS ${source}
    DEPFILE ${stem}.d
    WORKING_DIRECTORY ${PROJECT_BINARY_DIR}
    COMMENT "Building CUDA kernels ${name}")
  list(APPEND images ${stem}.fatbin)
  list(APPEND reports ${stem}.log)
  string(APPEND definitions "IMAGE(${name}, \"${stem}.fatbin\")\n")
  string(APPEND names "moiety_image_${name}, ")
endforeach()
set(MOIETY_CUDA_REPORTS ${reports} PARENT_SCOPE)

set(embedder ${CMAKE_CURRENT_BINARY_DIR}/kernels/images.cpp)
file(CONFIGURE OUTPUT ${embedder} @ONLY CONTENT [=[
#include <vector>
#define IMAGE(name, file) \
  asm(".pushsection .rodata\n.balign 16\nmoiety_image_" #name ":\n.incbin \"" file "\"\n.popsection"); \
  extern "C" [[gnu::visibility("hidden")]] const char moiety_image_##name[];
@definitions@
namespace moiety::cuda {
std::vector<const void*> KernelImages() { return {@names@}; }
}
]=])
set_source_files_properties(${embedder} PROPERTIES OBJECT_DEPENDS "${images}" SKIP_UNITY_BUILD_INCLUSION ON)

file(GLOB host_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/ops/cuda/*.cpp)
target_sources(moiety_ops PRIVATE ${host_sources} ${embedder})
target_include_directories(moiety_ops SYSTEM PRIVATE ${MOIETY_CUDA_HEADERS})
target_link_libraries(moiety_ops PRIVATE ${CMAKE_DL_LIBS})
set_source_files_properties(ops/gpus.cpp PROPERTIES COMPILE_DEFINITIONS MOIETY_HAS_CUDA)
