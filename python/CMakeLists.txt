find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NB_SUPPRESS_WARNINGS bindings/module.cpp bindings/engine.cpp bindings/ep.cpp
                    bindings/gpu_ep.cpp bindings/moe.cpp)
target_link_libraries(_core PRIVATE moiety::engine moiety::moe moiety::ep)
install(TARGETS _core moiety-worker DESTINATION moiety)
