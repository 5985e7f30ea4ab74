find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NB_SUPPRESS_WARNINGS bindings/module.cpp bindings/engine.cpp bindings/ep.cpp
                    bindings/gguf.cpp bindings/gpu_ep.cpp bindings/moe.cpp)
target_link_libraries(_core PRIVATE moiety::engine moiety::moe moiety::ep moiety_checkpoint)
install(TARGETS _core moiety-worker DESTINATION moiety)

# The module is imported on its own, since the package around it needs libraries that a build does not have.
set(stub ${CMAKE_CURRENT_BINARY_DIR}/_core.pyi)
nanobind_add_stub(_core_stub MODULE _core OUTPUT ${stub} PYTHON_PATH $<TARGET_FILE_DIR:_core> DEPENDS _core
                  PATTERN_FILE ${CMAKE_CURRENT_SOURCE_DIR}/bindings/stub_patterns.txt)
if(SKBUILD_STATE STREQUAL editable)
  # Type checkers find an editable package in the source tree.
  add_custom_command(TARGET _core_stub POST_BUILD
                     COMMAND ${CMAKE_COMMAND} -E copy_if_different ${stub} ${CMAKE_CURRENT_SOURCE_DIR}/moiety)
else()
  install(FILES ${stub} DESTINATION moiety)
endif()
