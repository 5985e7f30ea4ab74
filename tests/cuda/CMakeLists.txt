# The emulator: a stand-in for libcuda, in which the kernels' own source runs on the CPU.
set(kernel_folder ${PROJECT_SOURCE_DIR}/src/ops/cuda/kernels)
file(GLOB kernels CONFIGURE_DEPENDS ${kernel_folder}/*.cu)
file(GLOB runtime CONFIGURE_DEPENDS emulator/*.cpp)
list(REMOVE_ITEM kernels ${kernel_folder}/rows.cu)

add_library(emulation INTERFACE)
target_include_directories(emulation INTERFACE emulator ${PROJECT_SOURCE_DIR}/src)
target_include_directories(emulation SYSTEM INTERFACE ${MOIETY_CUDA_HEADERS})
target_compile_options(emulation INTERFACE -fno-strict-aliasing)
target_link_libraries(emulation INTERFACE moiety_base ${CMAKE_DL_LIBS})

function(as_cxx)
  set_source_files_properties(${ARGN} PROPERTIES LANGUAGE CXX SKIP_UNITY_BUILD_INCLUSION ON)
  set_source_files_properties(${ARGN} PROPERTIES COMPILE_OPTIONS $<IF:$<CONFIG:Release>,-O2,-O1>)
endfunction()

as_cxx(${kernels})
# The sanitizers are for the kernels. In the switch between fibers they would take most of the time.
set_source_files_properties(emulator/threads.cpp PROPERTIES COMPILE_OPTIONS "-O3;-fno-sanitize=all"
                            SKIP_UNITY_BUILD_INCLUSION ON)
add_library(emulator-parts OBJECT ${runtime} ${kernels})
target_link_libraries(emulator-parts PUBLIC emulation)

function(add_emulator name rows)
  as_cxx(${rows})
  add_library(${name} MODULE ${rows})
  target_link_libraries(${name} PRIVATE emulator-parts)
  add_dependencies(moiety-tests ${name})
  set_target_properties(${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
endfunction()

add_emulator(cuda-emulator ${kernel_folder}/rows.cu)

# The suite must fail when `good` in the row kernels, or in the headers that they include, becomes `bad`.
function(expect_failure name file good bad test symptom)
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/${name})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${kernel_folder}/${file})
  file(READ ${kernel_folder}/${file} text)
  string(REPLACE "${good}" "${bad}" broken "${text}")
  if(broken STREQUAL text)
    message(FATAL_ERROR "${file} no longer has the line that the test ${name} breaks")
  endif()
  file(CONFIGURE OUTPUT ${folder}/ops/cuda/kernels/${file} CONTENT "${broken}" @ONLY)
  file(CONFIGURE OUTPUT ${folder}/broken.cpp CONTENT "#include \"ops/cuda/kernels/rows.cu\"\n")
  add_emulator(${name} ${folder}/broken.cpp)
  target_include_directories(${name} BEFORE PRIVATE ${folder})
  set_target_properties(${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  add_test(NAME Emulator.Finds-${name} COMMAND moiety-tests --gtest_filter=*.${test}/cuda_auto)
  set_tests_properties(Emulator.Finds-${name} PROPERTIES PASS_REGULAR_EXPRESSION "${symptom}"
                       ENVIRONMENT MOIETY_CUDA_DRIVER=$<TARGET_FILE:${name}>)
endfunction()

expect_failure(a-missing-barrier block.cuh "= value;\n  __syncthreads();" "= value;"
               AddAndNormalizeMatchesAPlainLoop "the relative error is")
expect_failure(an-overrun rows.cu "col < cols; col += Threads())\n    out[col]" "col <= cols; col += Threads())\n    out[col]"
               AddAndNormalizeMatchesAPlainLoop "a buffer has been overrun|AddressSanitizer")

if(MOIETY_CUDA_REPORTS)
  add_test(NAME Kernels.CompileForEveryTargetWithoutSpills
           COMMAND ${CMAKE_COMMAND} "-DREPORTS=${MOIETY_CUDA_REPORTS}" "-DARCHITECTURES=${MOIETY_CUDA_ARCHITECTURES}"
                   -DSOURCES=${kernel_folder} -P ${CMAKE_CURRENT_SOURCE_DIR}/check_spills.cmake)
endif()
