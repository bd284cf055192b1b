# fastrl._core: returns, running statistics and the executor of planned steps.

# NO_EXTRAS leaves out link-time optimisation, which would mix code built for different CPUs.
pybind11_add_module(_core NO_EXTRAS
  csrc/bindings/core/actions.cpp
  csrc/bindings/core/arrays.cpp
  csrc/bindings/core/exchange.cpp
  csrc/bindings/core/module.cpp
  csrc/bindings/core/program.cpp
  csrc/bindings/core/returns.cpp
  csrc/bindings/core/stats.cpp
  csrc/executor/moves.cpp
  csrc/executor/program.cpp
  csrc/executor/team.cpp
  csrc/simd/dispatch.cpp
  csrc/stats/episode_tracker.cpp
  csrc/stats/guards.cpp
  csrc/stats/moments.cpp
)

# A fused multiply-add would round actions differently from NumPy.
set_source_files_properties(csrc/bindings/core/actions.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)

find_package(Threads REQUIRED)
target_link_libraries(_core PRIVATE Threads::Threads)

# Builds the vector kernels once more, `lanes` floats wide, with the remaining arguments as flags.
function(add_simd_variant name lanes)
  add_library(simd_${name} OBJECT csrc/simd/variant.cpp)
  target_compile_definitions(simd_${name} PRIVATE
    FASTRL_VARIANT=${name} FASTRL_VARIANT_NAME="${name}" FASTRL_LANES=${lanes})
  # Integers wrap, as torch's do, and a square root is one instruction only if it sets no errno.
  target_compile_options(simd_${name} PRIVATE -ffp-contract=fast -fwrapv -fno-math-errno ${ARGN})
  target_link_libraries(_core PRIVATE simd_${name})
endfunction()

# Ask the compiler, as dispatch.cpp does: CMAKE_SYSTEM_PROCESSOR can name the host instead.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" FASTRL_X86_64)
check_cxx_symbol_exists(__aarch64__ "" FASTRL_AARCH64)
if(FASTRL_AARCH64)
  add_simd_variant(neon 4)
else()
  add_simd_variant(baseline 4)
endif()
if(FASTRL_X86_64)
  add_simd_variant(avx2 8 -mavx2 -mfma)
  set(avx512_flags -mavx512f -mavx512vl -mavx512bw -mavx512dq -mfma)
  add_simd_variant(avx512 16 ${avx512_flags})
  add_simd_variant(avx512bf16 16 ${avx512_flags} -mavx512bf16)
endif()

install(TARGETS _core DESTINATION fastrl)
