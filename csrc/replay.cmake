# fastrl._replay: the replay buffers and the sum tree.
pybind11_add_module(_replay NO_EXTRAS
  csrc/bindings/replay/arguments.cpp
  csrc/bindings/replay/buffer_binding.cpp
  csrc/bindings/replay/module.cpp
  csrc/bindings/replay/sum_tree_binding.cpp
  csrc/replay/buffer.cpp
  csrc/replay/episode_index.cpp
  csrc/replay/frame_pool.cpp
  csrc/replay/hindsight.cpp
  csrc/replay/mirror.cpp
  csrc/replay/observation_store.cpp
  csrc/replay/pages.cpp
  csrc/replay/power.cpp
  csrc/replay/priorities.cpp
  csrc/replay/sequence_gather.cpp
  csrc/replay/sum_tree.cpp
  csrc/replay/transition_ring.cpp
  csrc/replay/window_gather.cpp
)
# One translation unit inlines across files, and parses pybind11 once.
set_target_properties(_replay PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
install(TARGETS _replay DESTINATION fastrl)
