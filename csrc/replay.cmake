# fastrl._replay: the replay buffers and the sum tree.
pybind11_add_module(_replay NO_EXTRAS
  csrc/bindings/replay/arguments.cc
  csrc/bindings/replay/buffer_binding.cc
  csrc/bindings/replay/module.cc
  csrc/bindings/replay/sum_tree_binding.cc
  csrc/replay/buffer.cc
  csrc/replay/episode_index.cc
  csrc/replay/frame_pool.cc
  csrc/replay/hindsight.cc
  csrc/replay/observation_store.cc
  csrc/replay/pages.cc
  csrc/replay/priorities.cc
  csrc/replay/sum_tree.cc
  csrc/replay/transition_ring.cc
  csrc/replay/window_gather.cc
)
# One translation unit inlines across files, and parses pybind11 once.
set_target_properties(_replay PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
install(TARGETS _replay DESTINATION fastrl)
